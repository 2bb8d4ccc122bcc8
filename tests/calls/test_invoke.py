"""The entry for a model: it never raises for a tool's trouble, and its text is true."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from saga import Aborted, Call, Denied, InvalidCall, NotFound, NotSent, Partial, Pending, Rejected, Retry, effect
from tests.settling.world import until

from .service import BRIEF, LONG, ChangeOfPlan, Later, Slow, both_stores, lost_reply, raises, replies, states

A, B = {"item": "a"}, {"item": "b"}


@pytest.mark.parametrize("arguments", [A, '{"item": "a"}', ' {"item":"a"}\n'])
def test_arguments_are_a_mapping_or_json(make, service, arguments):
    with make([service.effect()]).saga() as s:
        result = s.invoke("book", arguments)
    assert (result.state, result.value, result.text, service.ledger) == ("confirmed", "book-1", "book-1", ["book a"])


@pytest.mark.parametrize("arguments", [None, "", "{}", "null"])
def test_a_structured_result_is_shown_as_json(make, arguments):
    with make([effect(lambda: {"seats": [1, "é"]}, name="look", read_only=True)]).saga() as s:
        assert s.invoke("look", arguments).text == '{"seats":[1,"é"]}'


@pytest.mark.parametrize(
    ("name", "arguments", "says"),
    [
        ("bok", A, "no tool named 'bok'. The tools are: book"),
        (None, A, "no tool named"),
        ("book", '{"item": "a"', "not valid JSON"),
        ("book", "[" * 100_000, "not valid JSON"),
        ("book", '["a"]', "JSON object"),
        ("book", {}, "item is missing"),
        ("book", {"item": 1}, "valid string"),
        ("book", {**A, "call": {"key": "mine"}}, "no argument 'call'"),
    ],
    ids=range(8),
)
def test_a_bad_call_is_explained_and_can_be_corrected(make, service, name, arguments, says):
    with make([service.effect()]).saga() as s:
        result = s.invoke(name, arguments, "1")
        assert (result.state, result.value, service.requests) == ("failed", None, [])
        assert says in result.text
        s.invoke("book", A, "1")
    assert service.ledger == ["book a"]


@pytest.mark.parametrize(
    ("fault", "state", "says"),
    [
        (raises(Rejected("sold out")), "failed", "sold out"),
        (raises(Denied("not yours")), "failed", "not yours"),
        (replies(Pending()), "pending", "Do not repeat it"),
        (replies(Partial("half")), "partial", "Only part"),
        (lost_reply, "unknown", "Do not repeat it"),
    ],
)
def test_a_tools_trouble_is_a_result(make, service, fault, state, says):
    service.next("book", fault)
    with make([service.effect(wait=BRIEF)]).saga(scope="hidden", actor="hidden", context={"k": "hidden"}) as s:
        result = s.invoke("book", A)
        s.suspend(3600)
    assert (result.state, result.value) == (state, None)
    assert says in result.text and "hidden" not in result.text


class TestRepeats:
    def test_the_same_id_name_and_arguments_is_a_replay_and_a_new_id_is_a_new_call(self, make, service):
        with make([service.effect()]).saga() as s:
            _, replay, new = [s.invoke("book", A, id) for id in "112"]
        assert (replay.value, new.value, service.ledger) == ("book-1", "book-2", ["book a"] * 2)
        assert "repeats" in replay.text and "repeats" not in new.text

    @both_stores
    def test_a_replay_is_known_after_a_resume(self, make, service):
        book = service.effect()
        with make([book]).saga("s") as s:
            s.invoke("book", A, "\0\ud800")
            s.suspend(3600)
        with make([book]).resume("s") as s:
            assert s.invoke("book", A, "\0\ud800").value == "book-1"
        assert len(service.requests) == 1

    def test_a_run_from_the_top_matches_whatever_the_ids(self, make, service):
        coordinator = make([service.effect()])
        for ids in ("112", "34", "112"):
            with coordinator.saga("s") as s:
                values = [s.invoke("book", A, id).value for id in ids]
            assert (values[0], values[-1], len(service.requests)) == ("book-1", "book-2", 2)

    @pytest.mark.parametrize("stageable", [False, True])
    def test_four_different_sends_with_one_id_are_four_effects(self, make, service, stageable):
        with make([service.effect("send", undo=False, stageable=stageable)]).saga() as s:
            results = [s.invoke("send", {"item": item}, "call_0") for item in "abcd"]
        assert sorted(service.ledger) == [f"send {item}" for item in "abcd"]
        assert len({result.operation.value for result in results}) == 4

    def test_ids_that_restart_each_turn_are_new_calls(self, make, service):
        coordinator, values = make([service.effect(idempotent=True)]), []
        for _ in range(4):
            with coordinator.saga() as s:
                values.append(s.invoke("book", A, "call_0").value)
        assert (values, service.ledger) == (["book-1", "book-2", "book-3", "book-4"], ["book a"] * 4)

    def test_a_read_is_never_replayed(self, make):
        count = iter(range(9))
        with make([effect(lambda: next(count), name="look", read_only=True)]).saga() as s:
            assert [s.invoke("look", {}, "1").value for _ in range(2)] == [0, 1]

    def test_a_new_id_joins_a_staged_call(self, make, service):
        with make([service.effect("send", undo=False)]).saga() as s:
            results = [s.invoke("send", A, id) for id in "123"]
            assert service.requests == []
        assert all(result.state == "staged" and "not done yet" in result.text for result in results)
        assert service.ledger == ["send a"]

    @both_stores
    def test_a_slow_call_repeated_five_times_with_new_ids_runs_once(self, make, service):
        service.next("book", slow := Slow())
        with make([service.effect(timeout=0.02, wait=BRIEF)]).saga() as s:
            results = [s.invoke("book", A, f"call_{n}") for n in range(5)]
            assert all(result.state == "unknown" and "Do not repeat it" in result.text for result in results)
            slow.finish()
            until(lambda: states(s.receipt) == ["confirmed"])
            assert s.invoke("book", A, "call_5").value == "book-1"
        assert (service.ledger, len(service.requests)) == (["book a"], 1)

    def test_repeats_in_parallel_with_a_running_call_join_it(self, make, service):
        service.next("book", slow := Slow())

        async def main():
            async with make([service.effect(wait=BRIEF)]).saga() as s:
                first = asyncio.ensure_future(s.ainvoke("book", A, "0"))
                await asyncio.to_thread(slow.arrived.wait, LONG)
                repeats = await asyncio.gather(*(s.ainvoke("book", A, id) for id in "1234"))
                slow.finish()
                return [result.state for result in (await first, *repeats)]

        assert (asyncio.run(main()), len(service.requests)) == (["confirmed"] + ["running"] * 4, 1)

    @both_stores
    def test_a_send_refused_before_dispatch_is_sent_once_between_the_model_and_a_worker(self, make, service):
        send = service.effect("send", undo=False, stageable=False, wait=BRIEF, retry=Retry(backoff=0.001))
        service.next("send", raises(NotSent("rate limit", retry_after=0.2)))
        coordinator, worker, over = make([send]), make([send]), threading.Event()
        with ThreadPoolExecutor(1) as pool:
            working = pool.submit(until, over.is_set, step=worker.recover)
            with coordinator.saga("s") as s:
                assert s.invoke("send", A, "1").state == "failed"
                assert states(worker.receipt("s")) == ["failed"]
                assert s.invoke("send", A, "2").state == "confirmed"
            over.wait(0.3)  # past the time at which the first could have been tried again
            over.set()
            working.result()
        worker.recover()
        assert (service.ledger, len(service.requests)) == (["send a"], 2)


class TestRewording:
    def test_it_is_refused_while_the_first_is_unknown_and_until_the_model_is_told(self, make, service):
        service.next("book", job := Later(TimeoutError()))
        coordinator = make([service.effect(wait=BRIEF), service.effect("pay")], lease=1)
        with coordinator.saga() as s:
            first = s.invoke("book", A, "1")
            refused = s.invoke("book", {"item": "A"}, "2")
            assert refused.state == "failed" and "Outcome unknown" in refused.text
            assert s.invoke("pay", A, "3").state == "confirmed"
            coordinator.report(first.operation.key, job.land())
            until(lambda: "book-2" in s.invoke("book", {"item": "A"}, "4").text)
            assert s.invoke("book", B, "5").state == "confirmed"
        assert service.ledger == ["pay a", "book a", "book b"]

    def test_unless_it_names_other_resources(self, make, service):
        service.next("book", lost_reply)
        with make([service.effect(wait=BRIEF, writes=lambda item: item.lower())]).saga() as s:
            told = [s.invoke("book", {"item": item}).state for item in "aAb"]
            s.suspend(3600)
        assert (told, service.ledger) == (["unknown", "failed", "confirmed"], ["book a", "book b"])


def test_a_read_says_when_it_cannot_see_a_staged_write(make, service):
    look = effect(lambda item: "old", name="look", read_only=True, reads="{item}")
    everything = effect(lambda: "old", name="everything", read_only=True)
    with make([look, everything, service.effect("cancel", undo=False, writes="{item}")]).saga() as s:
        assert s.invoke("look", A).text == "old"
        s.invoke("cancel", A)
        assert s.invoke("look", B).text == "old"
        for result in (s.invoke("look", A), s.invoke("everything")):
            assert result.value == "old" and "does not show the staged call of cancel" in result.text


class TestHalfAPlan:
    @pytest.fixture
    def coordinator(self, make, service):
        service.next("book", raises(Rejected("sold out")))
        return make([service.effect(key=lambda item: item[0]), service.effect("cancel", undo=False)])

    @pytest.mark.parametrize("arguments", [B, {}], ids=["rejected", "invalid"])
    @pytest.mark.parametrize("resumed", [False, True])
    def test_a_failed_write_blocks_the_commit(self, coordinator, service, arguments, resumed):
        with pytest.raises(Aborted, match="book"):
            with coordinator.saga("s") as s:
                s.invoke("cancel", A)
                s.invoke("book", arguments)
                if resumed:
                    s.suspend(3600)
            with coordinator.resume("s"):
                pass
        assert service.ledger == []

    def test_until_a_later_call_of_that_effect_succeeds(self, coordinator, service):
        with coordinator.saga() as s:
            s.invoke("cancel", A, "1")
            assert [s.invoke("book", B, "2").state for _ in range(2)] == ["failed", "confirmed"]
        assert service.ledger == ["book b", "cancel a"]

    def test_or_the_model_goes_on_without_it(self, coordinator, service):
        with coordinator.saga() as s:
            s.invoke("cancel", A)
            s.invoke("book", B)
            s.proceed_without("book")
        assert service.ledger == ["cancel a"]

    def test_a_conflict_is_a_result_and_blocks_too(self, coordinator, service):
        with pytest.raises(Aborted), coordinator.saga() as s:
            results = [s.invoke("book", {"item": item}) for item in ("x", "a small", "a large")]
        assert results[-1].state == "failed" and "business key" in results[-1].text
        assert service.ledger == ["book a small", "unbook a small"]

    def test_a_failed_read_does_not(self, make, service):
        def look(call: Call) -> str:
            raise Rejected("no such order")

        with make([effect(look, read_only=True), service.effect()]).saga() as s:
            assert s.invoke("look").state == s.invoke("look", A).state == "failed"
            s.invoke("book", A)
        assert service.ledger == ["book a"]


class TestWithdrawing:
    def test_it_takes_back_a_staged_call_and_what_needs_it(self, make, service):
        send = service.effect("send", undo=False)
        with make([send]).saga() as s:
            first = s.invoke("send", A, "1").operation
            send(first)
            s.invoke("send", B, "2")
            s.withdraw(first.key)
            s.withdraw(first)
        assert (service.ledger, states(s.receipt)) == (["send b"], ["discarded", "discarded", "confirmed"])

    def test_the_same_call_can_be_staged_again(self, make, service):
        with make([service.effect("send", undo=False, key="{item}")]).saga() as s:
            s.withdraw(s.invoke("send", A, "1").operation)
            assert s.invoke("send", A, "1").state == "staged"
        assert service.ledger == ["send a"]

    def test_what_is_done_or_unheard_of_cannot_be_withdrawn(self, make, service):
        with pytest.raises(ChangeOfPlan), make([service.effect()]).saga() as s:
            with pytest.raises(InvalidCall, match="only a staged call"):
                s.withdraw(s.invoke("book", A).operation)
            with pytest.raises(NotFound):
                s.withdraw("nothing")
            assert service.ledger == ["book a"]
            raise ChangeOfPlan
