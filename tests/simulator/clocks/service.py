"""The plain service, with more faults where a wrong time does harm."""

from inspect import unwrap

from .. import service
from ..contracts import KEY_LIFE


class Service(service.Service):
    def __init__(self, world):
        super().__init__(world)
        self._left = 3  # of these faults
        self._slow = {}  # by its `answer`: the process of a tool that works for longer than a lease before its request

    def _send(self, request, process, answer, hop):
        world, terms = self.world, getattr(request.spec, request.kind)
        by_probe = terms.probe == "bounded" and not terms.key_life
        rests_on_time = by_probe or terms.key_life == KEY_LIFE
        if not (rests_on_time and self._left) or self.faults.stopped or self.rng.random() < 0.3:
            return super()._send(request, process, answer, hop)
        self._left -= 1
        world.step_soon()
        has_timeout = world.contracts[request.spec.name].action(request.kind).timeout is not None
        if by_probe and world.has_slow_tools and not has_timeout:
            world.tally["slow tool"] += 1
            self._slow[answer] = process
            return self._send_with({}, request, process, answer, self.rng.uniform(3, 12))
        if world.crash_at is None and self.rng.random() < 0.3:
            self.faults.crash_at = self.faults.points + 1
        return self._send_with({"late arrival": 1}, request, process, answer, hop)

    def _send_with(self, only, *args):
        faults = self.faults
        level, left = faults.level, faults.left
        faults.level, faults.left = 1.0, dict.fromkeys(left, 0) | only
        super()._send(*args)
        faults.level, faults.left = level, left

    def _exchange(self, record, answer):
        process = self._slow.get(unwrap(answer))
        if not (process and process.dead):
            super()._exchange(record, answer)
