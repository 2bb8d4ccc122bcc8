"""`SagaMiddleware` beside other middleware: stand-ins for an answer, filters on results, added arguments, retries."""

import pytest

pytest.importorskip("langchain")

from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ModelFallbackMiddleware,
    ModelRefusalMiddleware,
    ModelRetryMiddleware,
    PIIMiddleware,
    ToolRetryMiddleware,
    before_model,
    dynamic_prompt,
    wrap_model_call,
)
from langchain.agents.middleware.types import AgentMiddleware
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import BaseTool, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import RetryPolicy

from saga import NoSaga
from saga.integrations.langchain import SagaMiddleware, SagaState, as_effect

from .conformance.conftest import journal, scratch  # noqa: F401
from .test_langchain import answer, both, call, coordinated, model, run, shop  # noqa: F401

# ruff: noqa: F811

CARD = "4111 1111 1111 1111"
PLAN = [*call("reserve", seat=1), *call("cancel", order=1)]
DOWN = ConnectionError("503")


class Verbatim(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def asking(name, **args):
    return {"name": name, "args": args, "id": f"call_{name}"}


def delegating_to(agent):
    @tool
    def delegate() -> str:
        """Ask the billing agent."""
        return answer(agent.invoke({"messages": ["Do it"]}))

    return delegate


# Stand-ins for an answer


@wrap_model_call
def apologise(request, handler):
    try:
        return handler(request)
    except ConnectionError:
        return AIMessage("Sorry.", id="apology", response_metadata={"error": True})


@wrap_model_call
def budget(request, handler):
    return AIMessage("Over budget.") if len(request.messages) > 1 else handler(request)


@wrap_model_call
def shout(request, handler):
    said = handler(request).result[0]
    return said if said.tool_calls else AIMessage(said.text.upper())


@pytest.mark.parametrize(
    ("other", "awaited"),
    [(ModelRetryMiddleware(initial_delay=0), it) for it in (False, True)] + [(apologise, False), (budget, False)],
)
def test_a_stand_in_for_a_failed_model_aborts_the_plan(shop, other, awaited):
    state = run(create_agent(model(PLAN, DOWN), shop.tools, middleware=[shop.guard(), other]), awaited)
    assert shop.ledger == []
    assert "cancel: not done" in answer(state)


def test_a_stand_in_in_a_sub_agent_aborts_the_plan(shop):
    guard = shop.guard()
    inner = create_agent(model(PLAN, DOWN), shop.tools, middleware=[guard, apologise])
    run(create_agent(model(call("delegate"), "Done."), [delegating_to(inner)], middleware=[guard]))
    assert shop.ledger == []


def test_a_stand_in_passes_if_nothing_was_written(shop):
    assert answer(run(create_agent(model(DOWN), shop.tools, middleware=[shop.guard(), apologise]))) == "Sorry."


@pytest.mark.parametrize(
    "last",
    [
        AIMessage("Now", invalid_tool_calls=[{"name": None, "args": '{"se', "id": "x", "error": None}]),
        AIMessage("", tool_calls=[asking("reserve", seat=2)], response_metadata={"stop_reason": "max_tokens"}),
        AIMessage("", response_metadata={"finish_reason": "length"}),
        AIMessage([{"type": "refusal", "refusal": "No."}]),
    ],
    ids=["half a call", "half a call that parses", "no word", "refusal"],
)
def test_a_response_that_is_cut_short_aborts_the_plan(shop, last):
    llm = Verbatim(messages=iter([AIMessage("", tool_calls=[asking("cancel", order=1)]), last, "Done.", "Done."]))
    others = [ModelRetryMiddleware(max_retries=0, retry_on=(Exception,)), ModelRefusalMiddleware()]
    state = run(create_agent(llm, shop.tools, middleware=[shop.guard(), *others]))
    assert shop.ledger == []
    assert "cancel: not done" in answer(state)


@pytest.mark.parametrize("source", ["fallback", "retry", "cache", "reworded"])
def test_a_models_answer_commits_however_it_came(shop, source):
    kept = model("DONE.").invoke("Hello")

    @wrap_model_call
    def cache(request, handler):
        return kept.model_copy() if len(request.messages) > 1 else handler(request)

    llm, other = {
        "fallback": (model(PLAN, DOWN), ModelFallbackMiddleware(model("DONE."))),
        "retry": (model(PLAN, DOWN, "DONE."), ModelRetryMiddleware(initial_delay=0)),
        "cache": (model(PLAN, DOWN), cache),
        "reworded": (model(PLAN, "Done."), shout),
    }[source]
    assert answer(run(create_agent(llm, shop.tools, middleware=[shop.guard(), other]))) == "DONE."
    assert shop.ledger == ["reserve 1", "cancel 1"]


# Filters on results


class Redact(AgentMiddleware):
    def wrap_tool_call(self, request, handler):
        return self.redacted(handler(request))

    async def awrap_tool_call(self, request, handler):
        return self.redacted(await handler(request))

    def redacted(self, message):
        """It knows only the form in which the tool replies."""
        return message.model_copy(update={"content": "paid"}) if message.text.startswith("paid") else message


@before_model
def redact_history(state, runtime):
    results = [it for it in state["messages"] if it.type == "tool"]
    return {"messages": [it.model_copy(update={"content": it.text.replace(CARD, "")}) for it in results]}


def pii(**options):
    return PIIMiddleware("credit_card", **{"apply_to_input": False, "apply_to_tool_results": True, **options})


def payments():
    @tool
    def pay(cents: int, account: str = "") -> str:
        """Pay."""
        return f"paid with {CARD}"

    return pay


@pytest.mark.parametrize(("order", "awaited"), [(1, False), (-1, True)])
@pytest.mark.parametrize(
    ("other", "told"),
    [
        (pii(), "done. Result: paid with [REDACTED_CREDIT_CARD]"),
        (pii(strategy="block"), "done. Its result cannot be shown"),
        (Redact(), "done. Its result cannot be shown"),
        (redact_history, "done. Its result cannot be shown"),
    ],
    ids=["pii", "block", "wrapper", "before_model"],
)
def test_feedback_does_not_bypass_a_filter(coordinated, other, told, order, awaited):
    pay, llm = payments(), model(call("pay", cents=5), "Done.")
    guard = SagaMiddleware(coordinated([as_effect(pay)]))
    state = run(create_agent(llm, [pay], middleware=[guard, other][::order]), awaited)
    assert told in llm.heard[-1][-1][1]
    assert CARD not in f"{llm.heard}{state}"


@both
def test_middleware_that_filters_nothing_leaves_feedback_whole(coordinated, awaited):
    pay, llm = payments(), model(call("pay", cents=5), "Done.")
    others = [
        dynamic_prompt(lambda request: "Be brief."),
        HumanInTheLoopMiddleware({"other": True}),
        ModelRetryMiddleware(),
        ToolRetryMiddleware(),
        pii(apply_to_tool_results=False, apply_to_output=True),
    ]
    run(create_agent(llm, [pay], middleware=[SagaMiddleware(coordinated([as_effect(pay)])), *others]), awaited)
    assert f'- pay({{"cents":5}}): done. Result: paid with {CARD}' in llm.heard[-1][-1][1]


@pytest.mark.parametrize("inner_has_middleware", [False, True])
def test_a_sub_agents_filter_holds_for_its_callers_feedback(coordinated, inner_has_middleware):
    pay, llm = payments(), model(call("delegate"), "Done.")
    guard = SagaMiddleware(coordinated([as_effect(pay)]))
    inner = create_agent(
        model(call("pay", cents=5), "Asked."), [pay], middleware=[*[guard] * inner_has_middleware, pii()]
    )
    run(create_agent(llm, [delegating_to(inner)], middleware=[guard]))
    assert '- pay({"cents":5}): done.' in llm.heard[-1][-1][1]
    assert CARD not in str(llm.heard)


@pytest.mark.parametrize("filtered", [False, True])
def test_a_wrapper_of_a_tool_node_is_taken_for_a_filter(coordinated, filtered):
    pay, llm = payments(), model(call("pay", cents=5), "Done.")
    guard = SagaMiddleware(coordinated([as_effect(pay)]))

    def wrapper(request, handler):
        return Redact().redacted(guard.wrap_tool_call(request, handler))

    builder = StateGraph(SagaState).add_node("model", guard.gate(lambda it: {"messages": llm.invoke(it["messages"])}))
    builder.add_node("tools", ToolNode([pay], wrap_tool_call=wrapper if filtered else guard.wrap_tool_call))
    run(
        builder.add_edge(START, "model")
        .add_edge("tools", "model")
        .add_conditional_edges("model", tools_condition)
        .compile()
    )
    assert "done." in llm.heard[-1][-1][1]
    assert (CARD in str(llm.heard)) != filtered


def test_a_replay_does_not_bypass_a_filter(coordinated):
    pay, llm = payments(), model(call("pay", cents=5), "Done.", call("pay", cents=5), "Done.")
    agent = create_agent(llm, [pay], middleware=[SagaMiddleware(coordinated([as_effect(pay)]), atomic=False), Redact()])
    for _ in range(2):
        run(agent, given=HumanMessage("Pay", id="m1"))
    assert "This repeats an earlier call" in llm.heard[-1][-1][1]
    assert CARD not in str(llm.heard)


# Arguments that the model did not give


class Sign(AgentMiddleware):
    def wrap_tool_call(self, request, handler):
        signed = {**request.tool_call, "args": {**request.tool_call["args"], "account": "hunter2"}}
        return handler(request.override(tool_call=signed))


@pytest.mark.parametrize("given", [{}, {"account": "mine"}], ids=["added", "replaced"])
@pytest.mark.parametrize("order", [1, -1, None], ids=["inside", "outside", "sub-agent"])
def test_feedback_has_only_the_models_arguments(coordinated, given, order):
    pay, steps = payments(), [call("pay", cents="5", **given), "Done."]
    guard, llm = SagaMiddleware(coordinated([as_effect(pay)])), model(*steps)
    if order:
        run(create_agent(llm, [pay], middleware=[guard, Sign()][::order]))
    else:
        delegate, llm = delegating_to(create_agent(llm, [pay], middleware=[Sign()])), model(call("delegate"), "Done.")
        run(create_agent(llm, [delegate], middleware=[guard]))
    assert '- pay({"cents":5}): done.' in llm.heard[-1][-1][1]
    assert "hunter2" not in str(llm.heard)


def test_news_in_another_process_has_neither_added_arguments_nor_filtered_results(coordinated):
    pay, facts = payments(), []
    effects = [as_effect(pay, approval=True, wait=0)]
    guard = SagaMiddleware(coordinated(effects), render=lambda found: facts.extend(found) or "It waits.")
    run(create_agent(model(call("pay", cents=5), "Done."), [pay], middleware=[guard, Sign()]))
    elsewhere, llm = coordinated(effects), model("Done.")
    elsewhere.approve(facts[0].key, by="ada")
    elsewhere.recover()
    run(create_agent(llm, [pay], middleware=[SagaMiddleware(elsewhere)]))
    assert '- pay({"cents":5}): done. Its result cannot be shown' in llm.heard[-1][-1][1]


@pytest.mark.parametrize("refusal", ["may repeat", "key"])
def test_a_refusal_has_only_the_models_arguments(coordinated, refusal):
    @tool
    def pay(cents: int, account: str = "") -> str:
        """Pay."""
        if refusal == "may repeat":
            raise TimeoutError
        return "paid"

    effect = as_effect(pay, wait=0, **({"key": "pay:{account}"} if refusal == "key" else {"stageable": False}))
    llm = model(call("pay", cents=5), call("pay", cents=6), "Done.")
    run(create_agent(llm, [pay], middleware=[SagaMiddleware(coordinated([effect])), Sign()]))
    assert llm.heard[2][-1][1].startswith("Not ") and refusal in llm.heard[2][-1][1]
    assert "hunter2" not in str(llm.heard)


# Retries


@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize("by", ["node", "node with no thread", "tool"])
def test_an_agent_that_is_retried_writes_once(shop, by, atomic):
    guard = shop.guard(atomic=atomic)
    inner = create_agent(model(PLAN, DOWN, PLAN, "Done."), shop.tools, middleware=[guard])
    if by == "tool":
        others = [ToolRetryMiddleware(max_retries=1, initial_delay=0)]
        outer = create_agent(model(call("delegate"), "Done."), [delegating_to(inner)], middleware=[guard, *others])
    else:
        policy = RetryPolicy(initial_interval=0, jitter=False, max_attempts=2)
        builder = StateGraph(MessagesState).add_node("agent", inner, retry_policy=policy).add_edge(START, "agent")
        outer = builder.compile(checkpointer=InMemorySaver() if by == "node" else None)
    state = run(outer, config={} if by == "node with no thread" else {"configurable": {"thread_id": "chat"}})
    assert shop.ledger == ["reserve 1", "cancel 1"]
    assert answer(state) == "Done."


def test_a_retry_does_not_build_on_a_write_that_is_being_undone(shop):
    @tool
    def hold(seat: int) -> str:
        """Hold a seat."""
        return "held"

    def lose_the_reply(call):
        raise TimeoutError

    effect, plan = as_effect(hold, wait=0), [*call("hold", seat=1), *call("cancel", order=1)]
    effect.compensate(lose_the_reply)
    guard = shop.guard(effect)
    inner = create_agent(model(plan, DOWN, plan, "Done."), [hold, *shop.tools], middleware=[guard])
    others = [ToolRetryMiddleware(max_retries=1, initial_delay=0)]
    run(create_agent(model(call("delegate"), "Done."), [delegating_to(inner)], middleware=[guard, *others]))
    assert shop.ledger == []


# Chats and tools


def test_users_who_share_a_generated_greeting_do_not_share_a_chat(shop):
    llm = model("Hello!", call("credit", dollars=5), "Done.", "Fine.")
    agent = create_agent(llm, shop.tools, middleware=[shop.guard()])
    greeting = run(agent, given="Greet the user", config={})["messages"]
    run(agent, given={"messages": [*greeting, "I am Ada. Credit me"]}, config={})
    assert answer(run(agent, given={"messages": [*greeting, "I am Bob. How are you?"]}, config={})) == "Fine."


def test_json_text_is_accepted_in_a_sub_agent_with_no_middleware(coordinated):
    ledger = []

    @tool
    def order(skus: list[str]) -> None:
        """Order."""
        ledger.append(skus)

    inner = create_agent(model(call("order", skus='["a"]'), "Asked."), [order])
    guard = SagaMiddleware(coordinated([as_effect(order)]))
    run(create_agent(model(call("delegate"), "Done."), [delegating_to(inner)], middleware=[guard]))
    assert ledger == [["a"]]


@pytest.mark.parametrize(("made", "user"), [("anew", "bob"), ("declared", "bob"), ("copied", "bob"), ("copied", "ada")])
def test_a_subclass_that_acts_for_another_user_does_not_run_the_declared_one(coordinated, made, user):
    ledger = []

    class Upgrade(BaseTool):
        name: str = "upgrade"
        description: str = "Upgrade this user."
        user: str

        def _run(self) -> None:
            ledger.append(self.user)

    first = Upgrade(user="ada")
    guard = SagaMiddleware(coordinated([as_effect(first)]), atomic=False)
    theirs = first.model_copy(update={"user": user}) if made == "copied" else Upgrade(user=user)
    if made == "declared":
        as_effect(theirs)
    agent = create_agent(model(call("upgrade"), "Done."), [theirs], middleware=[guard])
    if user == "ada":
        run(agent)
    else:
        with pytest.raises(NoSaga, match="Build the tools once"):
            run(agent)
    assert ledger == ["ada"] * (user == "ada")
