"""What is asked of workflows: no needless abort, nothing early, nothing from a run that diverged, and no spinning."""

from collections import Counter

from saga import Conflict, InvalidCall, Unresolved
from saga._rules.transitions import OPEN
from saga.effects.outcomes import Failure

from .. import checks
from ..plans import side_by_side

_MOST_IDLE = 8  # runs or parkings of one saga while nothing else happens
_CONTENTION = ("youngest in a deadlock", "and then backed out", "would overwrite", "write skew")
_EXPIRY = ("too near its expiry", "by manager has expired")


class Checks(checks.Checks):
    def __init__(self, world):
        super().__init__(world)
        self.may_abort = set()  # sagas that a service, a person or their own function gave a reason to
        self.runs = {}  # (saga, epoch) -> its latest run, and the tags that had landed before that began
        self.raced = set()  # sagas with a task that raised: ahead of the others, that can pass for a divergence
        self.idle, self.parked = Counter(), {}

    def _standing(self, id):
        return {it.tag for it in self.service.standing() if it.saga == id and it.tag not in self.waived}

    # As a function runs.

    def on_run(self, function):
        caller, world = function.caller, self.world
        world.log("%s begins a run of %s", function.process.name, caller.id)
        world.isolation.on_entry(caller.id, caller.options.get("touches", ()))
        self.runs[caller.id, function.run.execution.saga.epoch] = function, self._standing(caller.id)

    def on_raise(self, function, item):
        """A changed function may raise, but that must not undo what the other version went on to do."""
        id = function.caller.id
        if item.in_a_task:
            self.raced.add(id)
        in_both = item.in_a_task or item is function.caller.plan.items[-1]
        if in_both or self._standing(id) <= function.asked:
            self.may_abort.add(id)

    def on_error(self, function, step, error):
        id, operation = function.caller.id, getattr(error, "operation", None)
        if isinstance(error, Unresolved):
            is_open = operation.state in OPEN and not operation.op.do.waived
            self.require(not is_open, "stopped", f"the function of {id} was told that {operation.key} is open")
        elif isinstance(error, Failure) and operation and operation.args["tag"] == step.tag:
            self.on_failure(operation.key)
            if step.spec.read_only and "no reply" in str(error):
                self.may_abort.add(id)
        elif isinstance(error, Conflict | InvalidCall) and "not registered" not in str(error):
            self.may_abort.add(id)
            if "cannot be staged" in str(error):  # that can depend on how far another task has come
                self.raced.add(id)

    # As the service sees things happen.

    def on_request_to_service(self, call):
        early = self.world.clock.now < self.world.callers[call.saga_id].not_before
        self.require(not early, "not before", f"{call.key} went out before its time", always=True)

    def on_send(self, record, call):
        run = self.runs.get((record.saga, int(record.key.split("-")[1])))
        if run and record.kind == "do" and record.key not in self.sent and not record.released:
            function, landed = run
            paths = {step.tag: path for path, step in function.caller.plan.placed()}
            for tag in sorted(landed - function.asked):
                apart = side_by_side(paths[tag], paths[record.tag])
                self.require(apart, "diverged", f"{record.key} was sent by a run that left out {tag}")
        super().on_send(record, call)

    # As the journal says things.

    def on_write(self, write):
        super().on_write(write)
        events = write.events or ""
        is_passed_on = write.needs and '"e":"parked","needs":null' not in events and self.parked.get(write.id)
        self.parked[write.id] = write.needs
        if is_passed_on or ('"e":"stopped"' in events and '"later"' not in events):
            self.idle[write.id] += 1
            spins = self.idle[write.id] > _MOST_IDLE
            self.require(not spins, "spinning", f"{write.id} is taken again and again, for nothing", always=True)

    # Once nothing moves any more.

    def at_rest(self, sagas, receipts):
        super().at_rest(sagas, receipts)
        for saga in sagas:
            if saga.backing_out and not self.service.bound_broken:
                needed = self._had_to_abort(saga)
                self.require(needed, "needless abort", f"{saga.id} could have committed, but {saga.reason}")
        for id, *_ in self.world.store.lock_rows():
            early = id and self.world.clock.now < self.world.callers[id].not_before
            self.require(not early, "not before", f"{id} has a lock before its time")

    def _had_to_abort(self, saga):
        refused = any(it.saga == saga.id and it.fate not in (None, "done") for it in self.ledger.values())
        if refused or saga.id in self.may_abort or any(words in saga.reason for words in _CONTENTION + _EXPIRY):
            return True
        return any(op.joined and op.do.state != "confirmed" for op in saga.ops) or any(map(self._spent, saga.ops))

    def _spent(self, op):
        """An attempt that died with its process counts against the limit that its effect declares."""
        actions = ((leg, self.world.contracts[op.effect].action(leg.kind)) for leg in op.legs)
        return any(leg.state == "failed" and len(leg.attempts) >= it.retry.attempts for leg, it in actions)

    def _flagged(self, saga):
        return saga.needs_attention

    def _rightly_stuck(self, saga, sagas):
        if not saga.needs:
            return super()._rightly_stuck(saga, sagas)
        lacking = saga.id in self.raced or self.world.lacks_code(saga.id) or self.world.is_awaited(saga.id)
        self.require(lacking, "progress", f"{saga.id} stays parked, with its code running: {saga.unfit}", always=True)

    def _waits(self, saga, other):
        """A run that was put off has let go of the call that it could not make."""
        held = {name for op in other.ops for name in op.writes} | other.isolation.touches
        put_off = (op for op in saga.ops if op.discarded and not saga.decided)
        wants = any({*op.writes, *op.reads} & held or op.business_key in other.business_keys for op in put_off)
        return wants or super()._waits(saga, other)
