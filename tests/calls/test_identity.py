"""Which calls are one operation: joins, business keys and scopes. And what a tool is told of its saga."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from pydantic import SecretStr

from saga import Aborted, Conflict, Coordinator, InvalidCall, Pending, Rejected, Unresolved, Unsettled, effect
from tests.settling.world import until

from .service import BRIEF, LONG, QUICK, ChangeOfPlan, Later, both_stores, raises, settle, states


class TestWithoutABusinessKey:
    @pytest.mark.parametrize("stageable", [False, True])
    def test_two_identical_calls_are_two_operations(self, make, service, stageable):
        book = service.effect(idempotent=True, stageable=stageable)
        with make([book]).saga():
            first, second = book("a"), book("a")
        assert first.key != second.key
        assert service.ledger == ["book a", "book a"]

    def test_an_identical_call_joins_an_unresolved_one_until_its_outcome_is_told(self, make, service):
        book = service.effect(probe={}, wait=BRIEF)
        service.next("book", job := Later(Pending()))
        with make([book]).saga() as s:
            keys = set()
            for _ in range(3):
                with pytest.raises(Unresolved) as caught:
                    book(item="a")
                keys.add(caught.value.operation.key)
            job.land()
            assert {insist(book, "a").key} == keys
            assert book("a").key not in keys
        assert (len(service.requests), states(s.receipt)) == (2, ["confirmed"] * 2)

    @both_stores
    def test_it_joins_after_a_resume_although_a_worker_found_the_outcome(self, make, service):
        book = service.effect(wait=BRIEF)
        service.next("book", job := Later(TimeoutError()))
        with make([book]).saga("s") as s:
            with pytest.raises(Unresolved) as caught:
                book("a")
            s.suspend(3600)
        coordinator = make([book])
        coordinator.report(caught.value.operation.key, job.land())
        coordinator.recover()
        with coordinator.resume("s"):
            assert book("a").value == "book-1"
        assert len(service.requests) == 1

    def test_it_gets_an_outcome_that_was_reported_meanwhile(self, make, service):
        book = service.effect(wait=BRIEF)
        service.next("book", job := Later(TimeoutError()))
        coordinator = make([book], lease=3)
        with coordinator.saga():
            with pytest.raises(Unresolved) as caught:
                book("a")
            coordinator.report(caught.value.operation.key, job.land())
            assert insist(book, "a").value == "book-1"
        assert len(service.requests) == 1

    def test_keys_are_short_ascii_and_differ_between_databases(self, tmp_path, service):
        book = service.effect("réserver" * 20)
        for database in "ab":
            with Coordinator(f"sqlite:///{tmp_path / database}", [book]) as one, one.saga("注文" * 100):
                book("a")
        keys = {call.key for _, call in service.requests}
        assert len(keys) == 2 and all(key.isascii() and len(key) <= 64 for key in keys)


def insist(effect, *args):
    """Repeat a call until it gives its outcome."""
    told = []

    def repeat():
        with suppress(Unresolved):
            told.append(effect(*args))

    until(lambda: told, step=repeat)
    return told[0]


def order(item):
    return item.split()[0]


def held(coordinator, book, id="owner", item="a"):
    with coordinator.saga(id) as s:
        operation = book(item)
        s.suspend(3600)
    return operation


class TestBusinessKeys:
    @both_stores
    @pytest.mark.parametrize("stageable", [False, True])
    def test_a_repeat_in_any_saga_gets_the_first_result(self, make, service, stageable):
        book = service.effect(key="order:{item}", stageable=stageable)
        with make([book]).saga():
            calls = [book("a"), book("a")]
        with make([book]).saga():
            calls += [book("a")]
        assert ([call.value for call in calls], len(service.requests)) == (["book-1"] * 3, 1)

    @both_stores
    def test_other_arguments_or_another_effect_conflict(self, make, service):
        book, pay = service.effect(key=order), service.effect("pay", key=order)
        coordinator = make([book, pay])
        for _ in range(2):  # in the owner's saga, then in another
            with coordinator.saga():
                book("a small")
                with pytest.raises(Conflict, match="business key"):
                    book("a large")
                with pytest.raises(Conflict, match="business key"):
                    pay("a small")
        with coordinator.saga(), pytest.raises(Conflict):
            book("a large")
        assert service.ledger == ["book a small"]

    @both_stores
    def test_racing_sagas_send_once(self, make, service):
        book, line = service.effect(key="{item}"), threading.Barrier(4)

        def race(coordinator):
            with coordinator.saga():
                line.wait(LONG)
                return book("a").value

        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(race, [make([book]), make([book])] * 2)) == ["book-1"] * 4
        assert len(service.requests) == 1

    def test_a_joiner_never_undoes_it(self, make, service):
        book = service.effect(key="{item}")
        coordinator = make([book])
        held(coordinator, book)
        with pytest.raises(ChangeOfPlan), coordinator.saga() as s:
            book("a")
            raise ChangeOfPlan
        assert (s.receipt.state, s.receipt.residue) == ("aborted", [])
        assert (coordinator.commit("owner").state, service.ledger) == ("committed", ["book a"])

    @pytest.mark.parametrize("stageable", [False, True])
    @pytest.mark.parametrize("fate", ["committed", "aborted"])
    def test_a_joiner_waits_for_its_owner_and_shares_its_fate(self, make, service, stageable, fate):
        book = service.effect(key="{item}", stageable=stageable, wait=BRIEF)
        mail = service.effect("mail", undo=False, wait=BRIEF)
        coordinator = make([book, mail])
        held(coordinator, book)
        with pytest.raises(Unsettled), coordinator.saga("joiner"):
            book("a")
            mail("m")
        assert service.calls("mail") == []
        (coordinator.commit if fate == "committed" else coordinator.abort)("owner")
        assert settle(coordinator, "joiner").state == settle(coordinator, "owner").state == fate
        undone = [] if stageable else ["book a", "unbook a"]
        assert service.ledger == (["book a", "mail m"] if fate == "committed" else undone)

    def test_a_joiner_in_its_block_is_told_that_the_owner_was_undone(self, make, service):
        book = service.effect(key="{item}")
        coordinator = make([book])
        held(coordinator, book)
        with pytest.raises(Aborted, match="owner"), coordinator.saga():
            book("a")
            coordinator.abort("owner")
        assert service.ledger == ["book a", "unbook a"]

    @both_stores
    @pytest.mark.parametrize("end", ["failed", "discarded", "compensated"])
    def test_an_operation_that_left_nothing_frees_the_key(self, make, service, end):
        book = service.effect(key=order, idempotent=True, stageable=end == "discarded")
        service.next("book", *[raises(Rejected("no"))] * (end == "failed"))
        coordinator = make([book])
        with pytest.raises((ChangeOfPlan, Rejected)), coordinator.saga() as s:
            book("a small")
            raise ChangeOfPlan
        (first,) = s.receipt.operations
        with coordinator.saga():
            successor = book("a large")
        assert (first.state, service.ledger[-1]) == (end, "book a large")
        assert successor.key != first.key

    def test_an_unknown_operation_keeps_the_key(self, make, service):
        book = service.effect(key="{item}", wait=BRIEF)
        service.next("book", Later(TimeoutError()))
        coordinator = make([book])
        with coordinator.saga() as s, pytest.raises(Unresolved):
            s.suspend(3600)
            book("a")
        with pytest.raises(Unresolved), coordinator.saga():
            book("a")
        assert len(service.requests) == 1

    def test_a_function_may_give_no_key_and_one_that_breaks_sends_nothing(self, make, service):
        book = service.effect(key=lambda item: {"gift": None}[item])
        with make([book]).saga():
            book("gift")
            book("gift")
            with pytest.raises(InvalidCall, match="KeyError"):
                book("a")
        assert service.ledger == ["book gift"] * 2

    def test_a_function_may_give_a_number(self, make, service):
        book = service.effect(key=lambda item: int(item))
        with make([book]).saga():
            assert book("7").key == book("7").key
        assert service.ledger == ["book 7"]

    def test_a_function_that_gives_several_keys_is_refused(self, make, service):
        book = service.effect(key=lambda item: ("order", item))
        with make([book]).saga(), pytest.raises(InvalidCall, match="one key"):
            book("z")
        assert service.requests == []

    @both_stores
    def test_scopes_keep_keys_apart(self, make, service):
        book = service.effect(key="{item}")
        coordinator = make([book])
        calls = [(None, "a:b"), ("t", "a:b"), ("t:a", "b"), ("u", "a:b"), ("t", "\0\ud800" * 5000)]
        for scope, item in calls * 2:
            with coordinator.saga(scope=scope):
                book(item)
        assert service.ledger == [f"book {item}" for _, item in calls]


class TestDeps:
    @both_stores
    def test_a_worker_rebuilds_them_from_the_journal(self, make, service):
        book = service.effect()
        with make([book], deps=lambda scope: f"first {scope}").saga(
            "s", scope="acme", actor="u-7", context={"region": ("eu", 1)}
        ) as s:
            book("a")
            s.suspend(0)
        settle(make([book], deps=lambda scope, actor, context: (scope, actor, context)), "s")
        (done,), (undone,) = service.calls("book"), service.calls("unbook")
        assert (done.deps, undone.deps) == ("first acme", ("acme", "u-7", {"region": ("eu", 1)}))
        assert (undone.saga_id, undone.context, undone.args) == ("s", {"region": ("eu", 1)}, {"item": "a"})

    def test_each_saga_has_its_own_and_they_are_not_journaled_or_shown(self, make, service, tmp_path):
        book = service.effect()
        coordinator = make([book], deps=lambda scope: f"hunter-{scope}")
        for scope in "ab":
            with coordinator.saga(scope=scope):
                book("a")
        assert [call.deps for call in service.calls("book")] == ["hunter-a", "hunter-b"]
        journal = b"".join(file.read_bytes() for file in tmp_path.iterdir())
        assert b"book" in journal and b"hunter" not in journal
        assert "hunter" not in repr(service.requests)

    def test_a_factory_that_fails_sends_nothing_and_is_tried_again(self, make):
        clients = [{}, {"client": "c"}]
        use = effect(lambda call: call.deps, name="use", stageable=False, retry=QUICK)
        with make([use], deps=lambda: clients.pop(0)["client"]).saga():
            assert use().value == "c"

    def test_a_factory_that_asks_for_something_else_is_refused(self, make):
        with pytest.raises(TypeError, match="scope, actor, context"):
            make(deps=lambda tenant: None)

    @pytest.mark.parametrize(
        "options", [{"id": " "}, {"id": "a\0"}, {"scope": 1}, {"context": "x"}, {"context": {"k": SecretStr("x")}}]
    )
    def test_a_saga_that_cannot_be_journaled_is_refused(self, make, options):
        with pytest.raises(InvalidCall, match=next(iter(options))):
            make().saga(**options)
