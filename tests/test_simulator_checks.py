"""The simulator's checks, on scripted events. Each passes what is promised, and catches the fault next to it."""

import json
from types import SimpleNamespace

import pytest

from saga import Call
from saga._rules import fold, planner
from tests.simulator.callers import Notes
from tests.simulator.chats import checks as chat_checks
from tests.simulator.chats.model import Ask
from tests.simulator.contracts import Spec, Terms, declare
from tests.simulator.service import Record
from tests.simulator.transactions import checks as transaction_checks
from tests.simulator.world import World, scratch_store

KEYED = Terms(float("inf"), None)
WRITE = Spec("write", KEYED, KEYED, None, True, *[False] * 5)
MAIL = WRITE._replace(name="mail", open_world=True)
DECISION = [{"e": "commit_requested", "deadline": 600}, {"e": "moved", "to": "committing"}]
ABORT = {"e": "moved", "to": "aborting", "reason": "its caller was interrupted"}


def intent(n):
    return {"e": "sent", "op": n, "key_life": True}


class Script(World):
    """One saga with no engine. Its operation n has the key `u-1-n`, and the tag `n`."""

    def draw_callers(self, ids, specs, resources, branching):
        plan = SimpleNamespace(steps=[SimpleNamespace(tag="1", spec=MAIL, resources="")])
        return {"s": SimpleNamespace(plan=plan, given_up=set())}

    def begin(self):
        notes = Notes()
        notes.calls = {((), tag): SimpleNamespace(spec=WRITE) for tag in "01"}
        self.isolation.on_arrival("s")
        self.checks.on_request("s", 1, notes)

    def journal(self, state, *events):
        text = json.dumps(events, separators=(",", ":"))
        self.written(SimpleNamespace(id="s", epoch=1, state=state, events=text))

    def send(self, n, spec, attempt=1):
        key, args = f"u-1-{n}", {"tag": str(n), "resources": ""}
        record = self.service.ledger[key] = Record(key, "s", spec, "do", args, "s" in self.checks.decided)
        self.checks.on_send(record, Call(key, args, attempt, "s"))
        return record

    @property
    def broken(self):
        return [rule for rule, _ in self.violations]


@pytest.fixture
def script():
    with scratch_store() as store:
        script = Script(store, 0, None, None)
        script.begin()
        yield script


def test_an_abort_resolves_a_release_whose_intent_was_written_with_the_decision():
    args = {"tag": "t", "resources": "x"}
    called = {"e": "called", "effect": "write", "args": args, "traits": "u", "after": [], "staged": True}
    events = [called, *DECISION, intent(0), ABORT, {"e": "claimed", "epoch": 2}]
    saga = fold.replay("s", "u", [{**event, "t": 1.0} for event in events])
    ((leg, _, advice),) = planner.plan(saga, {"write": declare(WRITE)}, 10.0).open
    assert (leg.state, advice.move.kind) == ("unknown", "send")


@pytest.mark.parametrize(("decision", "broken"), [(DECISION, []), (DECISION[:1], ["staging"])])
def test_a_staged_call_needs_a_decision_though_an_abort_may_share_its_write(script, decision, broken):
    script.journal("aborting", *decision, intent(0), ABORT)
    script.send(0, WRITE, attempt=2)
    assert script.broken == broken


@pytest.mark.parametrize(
    ("intent_first", "attempt", "broken"), [(True, 2, []), (True, 1, ["release"]), (False, 2, ["release"])]
)
def test_an_open_world_call_may_pass_an_open_write_only_if_it_was_in_doubt_before(
    script, intent_first, attempt, broken
):
    script.journal("committing", *DECISION, *[intent(0)] * intent_first, intent(1))
    script.send(1, WRITE)
    script.journal("committing", intent(0))
    script.send(0, MAIL, attempt)
    assert script.broken == broken


@pytest.mark.parametrize(
    ("state", "landings", "undos", "flagged", "overdue", "excused"),
    [
        ("aborted", 2, 1, True, True, True),
        ("aborted", 2, 1, False, True, False),
        ("aborted", 2, 1, True, False, False),
        ("aborted", 2, 0, True, True, False),
        ("aborted", 1, 0, True, True, False),
        ("committed", 1, 0, True, True, True),
        ("committed", 1, None, True, True, False),
    ],
)
def test_what_has_an_undo_may_be_residue_only_after_an_overdue_arrival_and_a_try_at_that_undo(
    script, state, landings, undos, flagged, overdue, excused
):
    record = Record("k", "s", WRITE, "do", {}, False, landings=landings)
    if undos is not None:
        script.service.ledger["k-undo"] = Record("k-undo", "s", WRITE, "undo", {}, False, landings=undos)
    script.service.bound_broken = overdue
    assert script.ledger.may_be_left(record, SimpleNamespace(state=state, needs_attention=flagged)) == excused


@pytest.mark.parametrize(("intended_after", "broken"), [(1, []), (3, ["approval"])])
def test_a_second_attempt_needs_an_approval_that_was_good_at_the_first_intent(script, intended_after, broken):
    script.isolation.approved["u-1-0"] = script.clock.now + 2
    script.isolation.shown["u-1-0"] = {"tag": "0", "resources": ""}
    script.clock.now += intended_after
    script.journal("committing", *DECISION, intent(0))
    script.clock.now += 5
    script.send(0, WRITE._replace(approval=True), attempt=2)
    assert script.broken == broken


@pytest.mark.parametrize(("began_while", "broken"), [("open", []), ("aborting", ["order"])])
def test_an_irreversible_row_may_commit_after_an_abort_only_if_its_attempt_began_before(script, began_while, broken):
    script.journal("aborting", intent(0), ABORT)
    script.checks = transaction_checks.Checks(script)
    script.service.results, script.service.began_while = {}, {"u-1-0": began_while}
    script.send(0, WRITE._replace(undo=None, stageable=False))
    assert script.broken == broken


@pytest.mark.parametrize(("waived", "broken"), [({"second"}, []), (set(), ["half a plan"])])
def test_a_turn_commits_over_a_call_that_failed_twice_only_if_a_person_waived_the_second(script, waived, broken):
    checks = script.checks = chat_checks.Checks(script)
    ask = Ask(SimpleNamespace(name="write", keyed=False, writes=True), "0", "x")
    checks.refused, checks.waived, checks._lost_for_good = {"first": ask}, waived, lambda receipt: set()
    entries = [
        SimpleNamespace(key=key, effect=effect, state=state, read_only=False, args=ask.arguments)
        for key, effect, state in [
            ("first", "write", "failed"),
            ("second", "write", "failed"),
            ("rest", "mail", "confirmed"),
        ]
    ]
    checks._not_half_a_plan(SimpleNamespace(id="s", operations=entries))
    assert script.broken == broken
