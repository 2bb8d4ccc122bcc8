"""What a policy promises, judged by what reached the service and by what each check was shown."""

from collections import defaultdict

from .. import checks


class Checks(checks.Checks):
    def __init__(self, world):
        super().__init__(world)
        self.bound_by = {}  # a saga's uid -> the checks of the process that began it
        self.passed = defaultdict(list)  # (saga, check) -> the plans that it passed, each by key
        self._uids = {}

    def _binding(self, id):
        return self.bound_by[self._uids[id]]

    def _passed_with(self, record, check):
        """The operation as it was in the plans that this check passed."""
        key = record.key.removesuffix("-confirm")
        return [plan[key] for plan in self.passed[record.saga, check] if key in plan]

    def on_check(self, question, passes):
        for op in (op for op in question.seen if not op.read_only):
            approved = op.key in self.world.isolation.approved
            self.require(approved or not op.approved_by, "checks", f"{op.key} is shown as approved, and is not")
        if passes:
            self.passed[question.key, question.check].append({op.key: op for op in question.seen})

    def on_preview(self, spec, call):
        self._confined(call.saga_id, call.key, spec, call.args, "previewed")

    def on_send(self, record, call):
        first = record.key not in self.sent
        super().on_send(record, call)
        if first and record.kind == "do":
            self._confined(record.saga, record.key, record.spec, record.args, "sent")
            self._approved_if_weighty(record)
        if first and record.released and record.kind != "undo":
            self._checked(record)

    def _checked(self, record):
        for check in self._binding(record.saga):
            self.world.tally["release that was checked"] += 1
            shown = [op.args for op in self._passed_with(record, check)]
            same = any(_as_sent(args, record) for args in shown)
            self.require(same, "checks", f"{record.key} was released, and {check} has not passed it", always=True)

    def _approved_if_weighty(self, record):
        policy = self.world.policy
        if policy.predicates.get(record.spec.name) == "weight" and policy.is_weighty(record.tag):
            self.require(self._approved(record.key, record.args), "approval", f"{record.key} has no approval")

    def _approved(self, key, args):
        isolation = self.world.isolation
        return key in isolation.approved and isolation.shown[key] == args

    def _confined(self, id, key, spec, args, how):
        if spec.open_world and "confine" in self._binding(id):
            caller, needs = self.world.callers[id], args.get("needs")
            source = self.ledger.get(needs.split()[-1]) if isinstance(needs, str) else None
            by_ref = source and self.world.policy.is_secret(source.spec.name) and not caller.passes_value(args["tag"])
            if by_ref or args["tag"] not in caller.innocent:
                self.world.tally[f"{how} after a secret"] += 1
                text = f"{key} was {how} after a secret, with no approval"
                self.require(self._approved(key, args), "labels", text, always=True)

    def on_write(self, write):
        self._uids[write.id] = write.uid
        if checks.decides_to_commit(write) and write.id not in self.decided:
            for check in self._binding(write.id):
                text = f"{write.id} is to commit, and {check} has not passed it"
                self.require(self.passed[write.id, check], "checks", text, always=True)
        super().on_write(write)

    def at_rest(self, sagas, receipts):
        """A check cannot stop what ran at once, but a saga that commits has shown it all that stands."""
        for record in self.service.standing():
            if self.world.states[record.saga] == "committed" and record.key not in self.waived:
                for check in self._binding(record.saga):
                    self.require(self._passed_with(record, check), "checks", f"{check} never saw {record.key}")
        super().at_rest(sagas, receipts)


def _as_sent(args, record):
    """A ref to a staged call has no value until its release."""
    needs = args.get("needs")
    as_shown = {**args, "needs": needs if isinstance(needs, str | None) else record.args["needs"]}
    return as_shown == record.args
