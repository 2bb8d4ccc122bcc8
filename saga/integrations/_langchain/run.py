"""One run of a LangChain agent, or of a graph with a gated node, as a turn."""

from __future__ import annotations

import asyncio
import functools
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any, TypeVar, cast

from langchain.agents.middleware import ModelResponse
from langchain_core.messages import AIMessage, ToolCall, ToolMessage
from langchain_core.tools import BaseTool
from langgraph.errors import GraphBubbleUp, ParentCommand
from langgraph.prebuilt import ToolRuntime
from langgraph.prebuilt.tool_node import ToolCallRequest

from ..._engine.core.steps import Invoke, Procedure, Spawn
from ..._internal import turn_under_way
from ...effects.injection import Injected
from ...effects.outcomes import SagaError
from .._run import AgentRun, Reply, Setup, Withheld, aside, filtering, log, setting
from . import answers, calls, declare, filters, graphs, guard, history, streams
from .arrivals import Arrivals, Ungated
from .history import Messages

T = TypeVar("T")

_OUR_KEYS = (graphs.SLOT, "saga_turn")  # of the state
_BYPASSED = (
    "a call of %r did not pass through SagaMiddleware, so it counts as not done. Give a ToolNode wrap_tool_call= and"
    ' awrap_tool_call=, and refuse a call with a ToolMessage whose status is "error"'
)
_UNANSWERED = (
    "the graph ended before a gated node, or an agent with SagaMiddleware, had answered for a write that is staged,"
    " open or failed. The turn was aborted, so no staged call is sent. Route the graph back to that node"
)
_enrolling = threading.Lock()


def begin(setup: Setup, state: Mapping[str, Any], runtime: Any, config: Mapping[str, Any], *, is_ending: bool) -> Run:
    """`is_ending`: the agent was resumed, or cut short, just before its end, so it may have been judged already."""
    span = graphs.here()
    outer = span.caller() if span else None
    with outer.around_tool() if outer and turn_under_way() is None else nullcontext():
        run = Run(setup, state, runtime, config)
    run.unjudged = not is_ending or any(isinstance(it, ToolMessage) for it in state["messages"][-1:])
    if span:
        with _enrolling:
            if not run.joined:
                run.take_over(span)
            span.enrol(run, config)
    return run


class Run(AgentRun):
    def __init__(self, setup: Setup, state: Mapping[str, Any], runtime: Any, config: Mapping[str, Any]) -> None:
        messages, thread = state["messages"], config.get("configurable", {}).get("thread_id")
        self.thread = None if thread is None else str(thread)
        self._opening = state.get("saga_turn") or history.turn_of(messages)
        stamp = history.conversation_of(messages)
        super().__init__(setup, runtime, self.thread or stamp, self._opening, history.summary(messages))
        self._stamps = self.thread is None and (bool(self._history) or self._ids[0] == stamp) and not self.joined
        self.source, self._filters = (state, runtime, config), filters.of_agent(graphs.here())
        self.expected: dict[str | None, ToolCall] = {}  # by id, the calls of the model's last response
        self.reached: set[str | None] = set()  # those of them that the turn knows of
        self.routes: dict[str, str | None] = {}  # by the name of a tool
        self._forgotten: set[str] = set()
        self._accounted: str | None = None  # the id of the last response whose stopped calls the turn knows of
        self._arrivals = Arrivals(self.expect, self.passed)
        self._noticed: list[tuple[str, Any]] = []  # calls that were stopped in sub-agents with no middleware
        # A model that a tool runs may have no gate, and may speak of this turn's writes.
        self._in_tools = streams.Hold(lambda: self.is_open and self._state.turn.holding, chains=False)

    def take_over(self, span: graphs.Span) -> None:
        """Go on with the turn of an agent that has handed over, or that serves the same request."""
        around, messages = span.around(), self.source[0]["messages"]
        for other in (*around, *span.beside()):
            if self._continues(other, handed_over=other in around):
                self._state, self._ids, self._history = other._state, other._ids, other._history  # noqa: SLF001
                if other in around:
                    self.expected, self.reached, self.routes = other.expected, other.reached, other.routes.copy()
                    self._notice_unreached()
                break
        for outermost in span.graphs()[-1:]:
            if outermost.forgotten is None:
                again = messages[history.opening(messages) :] if history.ends_with_a_prompt(outermost.inputs) else ()
                outermost.forgotten = {*history.call_ids(again)}
            self._forgotten = outermost.forgotten

    def _continues(self, other: Run, *, handed_over: bool) -> bool:
        ours, theirs = (run._state.turn.sagas.options for run in (self, other))  # noqa: SLF001
        same_party = all(ours.get(name) == theirs.get(name) for name in ("scope", "actor"))
        if other.joined or other.setup.coordinator is not self.setup.coordinator or not same_party:
            return False
        same_chat, same_turn = self._ids[0] in (other.ids[0], other._ids[0]), self._ids[1] == other.ids[1]
        if not (other.is_open if handed_over else other.unjudged):
            return same_chat and same_turn
        has_no_chat = self.thread is None and not self.setup.options.get("conversation")
        return (same_chat or (handed_over and has_no_chat)) and (same_turn or not self.setup.options.get("turn"))

    @property
    def is_open(self) -> bool:
        return self.unjudged and not self._state.turn.over

    @property
    def has_written(self) -> bool:
        return any(not op.read_only for it in self._state.turn.sagas.ours for op in it.saga.ops)

    def notice(self, graph: graphs.Span, inputs: Any, outputs: Any) -> None:
        """A node has ended in a graph that has no middleware, and that runs within this turn."""
        response = history.asked_by_node(outputs)
        for call in response:  # its tool validates the arguments before we see them
            call["args"] = self.setup.repaired(self.routes.get(call["name"]) or call["name"], call["args"])
        if asked := self._effects(response):
            writes = {name for name, contract in self.setup.contracts.items() if not contract.read_only}
            graph.response = Ungated([(id, effect) for id, effect in asked if effect in writes])
        self._noticed += self._routed(history.stopped_by_node(inputs, outputs))

    def _notice_unreached(self) -> None:
        """No model call follows in this run, so the last response's calls that have not come never will."""
        unreached = [(call["name"], call["args"]) for id, call in self.expected.items() if id not in self.reached]
        self._noticed += self._routed(unreached)
        self.reached |= self.expected.keys()

    def refuse_noticed(self) -> Procedure[None]:
        """Before the sub-agent's next call, which may correct them."""
        noticed, self._noticed = self._noticed, []
        return self.refuse(noticed)

    def left_behind(self, error: Exception | None) -> None:
        """The outermost graph has ended, or one has failed, and the turn has not come to the gate."""
        if error:
            return self._from_a_callback(self.fail(error))
        if self.joined:
            return None
        self._notice_unreached()
        self.drive(self.refuse_noticed())
        if self._state.turn.holding:
            self.unjudged = False
            self._from_a_callback(self.cut_off())
            raise SagaError(_UNANSWERED)
        answer = self.drive(self.judge("", ask_again=False))
        if answer.withheld:
            raise Withheld.of(answer, None)

    def _from_a_callback(self, procedure: Procedure[None]) -> None:
        """A callback cannot await, and an undo may need the event loop that it is called on."""

        def elsewhere() -> Procedure[None]:
            yield Spawn(procedure, elsewhere=True)

        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return self.drive(procedure)
        self.drive(elsewhere())

    def drive(self, procedure: Procedure[T]) -> T:
        with setting(declare.awaited, False), filtering(self._filters):
            return super().drive(procedure)

    async def adrive(self, procedure: Procedure[T]) -> T:
        with setting(declare.awaited, True), filtering(self._filters):
            return await super().adrive(procedure)

    def context_of(self, effect: str, call_id: str) -> calls.Context:
        state, runtime, config = self.source
        made = ToolRuntime(_theirs(state), runtime.context, config, runtime.stream_writer, call_id, runtime.store)
        return calls.Context(made, {}, self.setup.contracts.get(effect))

    def value_of(self, source: calls.Context, name: str, injected: Injected) -> Any:
        return source.value(name, injected)

    def route(self, tool: BaseTool) -> str | None:
        name = self.routes[tool.name] = guard.route(self.setup, tool)
        if name:
            self.setup.effects_by_tool[tool.name] = name
        return name

    def watch(self, procedure: Procedure[T]) -> Procedure[T]:
        try:
            return (yield from procedure)
        except (GeneratorExit, ParentCommand):
            raise
        except BaseException as error:
            yield from self.pause() if isinstance(error, GraphBubbleUp) else self.fail(error)
            raise

    def ask(
        self, state: Any, model: Callable[[list[Any]], Invoke], is_async: bool, *, needs_a_model: bool
    ) -> Procedure[ModelResponse[Any]]:
        """Call the model until it calls a tool or the gate releases its answer. No other answer enters the state."""
        stopped, self._noticed = [*self._noticed, *self._stopped(state["messages"])], []
        if not self.joined:
            self._state.turn.over = False  # another agent, or this node, may have answered in it already
        news = yield from self.before_model(stopped, self._remembered(state["messages"]))
        notes = [history.note(news)] if news else []
        while True:
            holding = self.holding
            hold = streams.Hold(functools.partial(bool, holding), chains=True)
            try:
                with setting(streams.current, hold):
                    response: ModelResponse[Any] = yield model(notes)
                messages, output = response.result, response.structured_response
                at = max(i for i, message in enumerate(messages) if isinstance(message, AIMessage))
                said, feedback = yield from self._respond(response, at, hold, holding, is_async, needs_a_model)
            except GeneratorExit:
                raise
            except BaseException:
                yield from hold.replace(None, is_async)
                raise
            if feedback is None:
                return ModelResponse([*notes, *messages[:at], self._stamped(said), *messages[at + 1 :]], output)
            notes = [*notes, history.note(aside(feedback))]

    def _stamped(self, said: AIMessage) -> AIMessage:
        stamp = self.ids[0] if said.tool_calls or self.needs_a_stamp else history.NO_CALL_YET
        return history.stamped(said, stamp) if self._stamps else said

    def _is_a_write(self, tool: str) -> bool:
        contract = self.setup.contracts.get(self.routes.get(tool, tool) or "")
        return bool(contract and not contract.read_only)

    def _is_no_answer(self, said: AIMessage, hold: streams.Hold, *, needs_a_model: bool) -> bool:
        """A write that is not JSON has failed, which the model may yet put right."""
        if said.invalid_tool_calls and not any(self._is_a_write(name) for name, _ in history.not_json(said)):
            return True
        return answers.stands_in(said, list(hold.made.values()), needs_a_model=needs_a_model)

    def _respond(
        self,
        response: ModelResponse[Any],
        at: int,
        hold: streams.Hold,
        holding: bool,
        is_async: bool,
        needs_a_model: bool,
    ) -> Procedure[tuple[AIMessage, str | None]]:
        """The message to keep, or else feedback for the model. Streams get what is kept, and nothing else."""
        said, output = cast(AIMessage, response.result[at]), response.structured_response
        writes = [(call["name"], call["args"]) for call in said.tool_calls if self._is_a_write(call["name"])]
        is_cut_short = output is None and answers.is_cut_short(said) and bool(writes or self.has_written)
        if is_cut_short:
            yield from self.refuse(self._routed([*writes, *history.not_json(said)]))
            said = answers.without_calls(said)
        answered = {message.tool_call_id for message in response.result if isinstance(message, ToolMessage)}
        self.expected = {call["id"]: call for call in said.tool_calls if call["id"] not in answered}
        self.reached, self._arrivals = set(), Arrivals(self.expect, self.passed)
        if self.expected or (said.tool_calls and output is None):
            if holding and (said.text or answered):
                said = history.without_text(said)
                yield from hold.replace(None if answered else said, is_async)
            yield from hold.release(is_async)
            if self.thread:
                yield from self.may_pause()
            return said, None
        yield from self.refuse(history.not_json(said))
        self._accounted = said.id
        if unfinished := is_cut_short or self._is_no_answer(said, hold, needs_a_model=needs_a_model and output is None):
            yield from self.cut_off()
        given = str(said.text) if output is None else output
        answer = yield from self.judge(given, shown=not holding, ask_again=not unfinished)
        yield from self._end_hold_in_tools(is_async)  # the commit may have run some
        if answer.statement is not None and answer.feedback is None:
            said = AIMessage(
                answer.text, id=said.id or history.new_id(), name=said.name, usage_metadata=said.usage_metadata
            )
        if answer.feedback is not None or (self.joined and self.holding):
            yield from hold.replace(None, is_async)
        elif answer.statement is None:
            yield from hold.release(is_async)
        elif holding:
            yield from hold.replace(said, is_async)
        elif answer.rest:
            yield from hold.add(AIMessage(answer.rest, id=said.id, name=said.name), is_async)
        return said, answer.feedback

    def _remembered(self, messages: Messages) -> list[str]:
        return [id for id in history.call_ids(self._since_opening(messages)) if id not in self._forgotten]

    def _since_opening(self, messages: Messages) -> Messages:
        start = next((at for at in reversed(range(len(messages))) if messages[at].id == self._opening), -1)
        return messages[start + 1 :]

    def _stopped(self, messages: Messages) -> list[tuple[str, Any]]:
        """The last response's calls that were not JSON, or that validation, a person or other middleware answered."""
        last = next((it for it in reversed(self._since_opening(messages)) if isinstance(it, AIMessage)), None)
        if last is None or (last.id and last.id == self._accounted):
            return []
        if not (self.told or self.expected) and self._forgotten.intersection(history.call_ids([last])):
            return []
        stopped, self._accounted = history.not_json(last), last.id
        for call, answer in history.last_calls(messages):
            if call["id"] in self.reached or (answer and history.BY_THE_TURN in answer.response_metadata):
                continue
            name = self.routes.get(call["name"], call["name"])
            if answer is None or answer.status == "error":
                stopped.append((call["name"], call["args"]))
            elif call["id"] in self.expected and name in self.setup.contracts:
                log.warning(_BYPASSED, name)
                stopped.append((call["name"], call["args"]))
        return self._routed(stopped)

    def _routed(self, stopped: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
        routed = ((self.routes.get(name, name), arguments) for name, arguments in stopped)
        return [(name, arguments) for name, arguments in routed if name and name not in self.setup.undeclared]

    def conclude(self, state: Any, is_async: bool) -> Procedure[dict[str, Any] | None]:
        """The gate for a run that a tool or a limit ended."""
        if not self.unjudged:
            return None
        last, output = state["messages"][-1], state.get("structured_response")
        yield from self.refuse(self._stopped(state["messages"]))
        if not (meant := isinstance(last, ToolMessage)):
            yield from self.cut_off()
        answer = yield from self.judge(str(last.text) if output is None else output, ask_again=meant)
        yield from self._end_hold_in_tools(is_async)
        if answer.feedback is not None:
            return {"messages": [history.note(aside(answer.feedback))], "jump_to": "model"}
        if answer.statement is None:
            return None
        said = AIMessage(answer.text, id=history.new_id())
        if not self.joined:
            yield from streams.Hold(bool, chains=False).add(said, is_async)
        return {"messages": [self._stamped(said)]}

    def use(self, request: ToolCallRequest, handler: Callable[..., Any], is_async: bool) -> Procedure[Any]:
        """An effect's tool is swapped for one that calls the turn, so its schema and other middleware still apply."""
        call, tool, messages = request.tool_call, request.tool, request.state.get("messages", ())
        for other in request.runtime.tools:
            if other.name not in self.routes:
                self.route(other)
        call_id, name, remarks = call["id"] or "", self.route(tool) if tool else None, list[str]()
        runtime = (request := request.override(state=_theirs(request.state))).runtime
        self.remember(self._remembered(messages))
        self.unjudged = True
        if tool and name:

            def send(given: dict[str, Any]) -> Procedure[Any]:
                with declare.traced(given):
                    reply = yield from self.send(name, call_id, given, runtime)
                remarks[:] = [reply.remarks] if reply.ran else []
                return calls.returned(tool, reply, call_id)

            stand_in = guard.stand_in(tool, lambda given, awaits: (self.adrive if awaits else self.drive)(send(given)))
            request = request.override(
                tool=stand_in, tool_call={**call, "args": self.setup.repaired(name, call["args"])}
            )
        pending = [it for it, answer in history.last_calls(messages) if answer is None]
        with self._arrivals.arrive(call_id, self._effects(pending)), setting(streams.current, self._in_tools):
            try:
                with nullcontext() if name else self.around_tool():
                    output = yield Invoke(functools.partial(handler, request), is_async)
            except GeneratorExit:
                raise
            except BaseException:
                yield from self._in_tools.replace(None, is_async)
                raise
        yield from self._end_hold_in_tools(is_async)
        yield from self.refuse_noticed()
        return calls.with_remarks(output, "".join(remarks), call_id)

    def _end_hold_in_tools(self, is_async: bool) -> Procedure[None]:
        hold = self._in_tools
        return hold.replace(None, is_async) if self._state.turn.holding else hold.release(is_async)

    def _effects(self, response: Iterable[ToolCall]) -> list[tuple[str, str]]:
        routed = ((call["id"], self.routes.get(call["name"], call["name"])) for call in response)
        return [(id, effect) for id, effect in routed if id and effect]

    def expected_as(self, name: str, call_id: str | None) -> str | None:
        """The id of the model's call that this is. A node may have invoked the tool with the arguments alone."""
        if call_id:
            return call_id if call_id in self.expected else None
        return next((id for id, call in self.expected.items() if call["name"] == name and id not in self.reached), None)

    def send(self, name: str, call_id: str, given: Mapping[str, Any], runtime: Any) -> Procedure[Reply]:
        """`given` is what LangChain passed to the tool's function."""
        contract = self.setup.contracts.get(name)
        asked = history.asked_in(runtime.state if runtime else self.source[0], call_id)
        arguments, context = calls.relayed(contract, given, asked), calls.Context(runtime, given, contract)
        self.reached.add(call_id)
        with self._arrivals.arrive(call_id, self._effects(self.expected.values())):
            return (yield from self.call(name, arguments, call_id, context))


def _theirs(state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in state.items() if key not in _OUR_KEYS}
