"""The plain world, with a policy: its processes have checks, and its service answers for them."""

from .. import people, process, service, world
from ..contracts import READERS, SHARERS, VARIANTS, draw_spec
from .callers import Caller
from .checks import Checks
from .policy import CHECKS, Policy


class Process(process.Process):
    lacks = None  # the name of a check

    def __init__(self, world, name, *, reliable=False):
        super().__init__(world, name, reliable=reliable)
        if world.lacking and not reliable and not any(it.lacks and not it.dead for it in world.started):
            self.lacks = world.lacking
        self.has = [check for check in world.policy.checks if check != self.lacks]
        self.add_checks(CHECKS[check] for check in self.has)
        world.started.append(self)
        world.log("%s has the checks %s", name, self.has)

    def new_uid(self):
        uid = super().new_uid()
        self.world.checks.bound_by[uid] = self.has
        return uid

    def sweep(self):
        """The other worker looks too, as it would: this one may have to leave a saga to it."""
        yield from super().sweep()
        if self.lacks:
            (other,) = (it for it in self.world.processes if not it.lacks)
            other.start(other.sweep())


class Service(service.Service):
    def take(self, request, process, answer):
        if request.asks == "check":
            return self._answer_slowly(answer, self._check, request.call)
        if request.asks == "predicate":
            return self._answer_slowly(answer, self.world.policy.needs_approval, request.spec.name, request.call)
        if request.asks == "preview":
            self.world.checks.on_preview(request.spec, request.call)
        return super().take(request, process, answer)

    def _answer_slowly(self, answer, decide, *args):
        slow = self.rng.random() < 0.15
        self.world.tally["slow check or predicate"] += slow
        if self.faults.strikes("probe error"):
            self.world.tally["check or predicate that raised"] += 1
            reply = ConnectionError("reset")
        else:
            reply = decide(*args)
        self.clock.after(self.rng.uniform(0.5, 8) if slow else 0.002, answer, reply)

    def _check(self, question):
        passes, reply = self.world.policy.verdict(question)
        self.world.stir("check: %s %s %s", question.check, "passes" if passes else "refuses", question.key)
        self.world.tally[f"{question.check} {'passed' if passes else 'refused'}"] += 1
        self.world.checks.on_check(question, passes)
        return reply


class World(world.World):
    process_type, service_type, checks_type = Process, Service, Checks

    def draw_specs(self, sharing):
        rng = self.rng
        specs = [draw_spec(rng.choice(SHARERS if sharing else range(VARIANTS))) for _ in range(rng.randint(1, 3))]
        seen_by_outsiders = (it for it in iter(lambda: draw_spec(rng.choice(SHARERS)), None) if it.open_world)
        specs = list(dict.fromkeys([*specs, next(seen_by_outsiders), draw_spec(rng.choice(READERS))]))
        self.adopt(Policy(self, specs), lacking=rng.random() < 0.4)
        return specs

    def adopt(self, policy, *, lacking):
        """With `lacking`, one of the two processes lacks one of the checks."""
        self.policy, self.started = policy, []
        self.lacking = self.rng.choice(policy.checks) if lacking else None

    def declare(self, spec):
        return self.policy.declare(spec)

    def draw_callers(self, ids, specs, resources, branching):
        return {id: Caller(self, id, specs, resources, branching and self.rng.random() < 0.8) for id in ids[:2]}

    def written(self, write):
        super().written(write)
        events = write.events or ""
        self.tally["left to a worker that has the check"] += '"e":"parked","needs":"check' in events
        asks = any(f'"e":"{kind}"' in events for kind in ("admitted", "filled", "expired"))
        if asks and self.policy.predicates and not any(spec.approval for spec in self.specs.values()):
            self.clock.after(self.rng.choice(self.manager_delays), self.desk.start, people.answer_approvals(self))
