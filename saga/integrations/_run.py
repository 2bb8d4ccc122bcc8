"""What the adapters share: their options, and one run of an agent as a turn. The rules are the turn's."""

from __future__ import annotations

import logging
import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypedDict, TypeVar
from uuid import uuid4

from .._agents import arguments as model_arguments
from .._agents import nesting, tool_schemas
from .._agents.arguments import Arguments
from .._agents.conversation import History as History
from .._agents.conversation import quoted
from .._agents.line import Line
from .._agents.nesting import Serving, SubTurn
from .._agents.relay import Filters as Filters
from .._agents.relay import Relayed as Relayed
from .._agents.relay import filters as filters_in_force
from .._agents.statement import Fact
from .._agents.turn import PAUSE_WITHIN, Answer, Supply, TurnState
from .._coordinator import Coordinator
from .._engine.core.steps import Procedure, WouldBlock
from .._engine.core.variables import setting as setting
from .._internal import contract_of, has_just_run, remarks_of, runtime_of, turn_of_a_run
from ..effects import declared, injection
from ..effects.call import Call
from ..effects.contract import Contract
from ..effects.declare import Effect
from ..effects.durations import Duration, seconds
from ..effects.injection import Injected
from ..effects.outcomes import NoSaga, SagaError, describe

T = TypeVar("T")
log = logging.getLogger("saga")

_PER_RUN = ("scope", "actor", "context")
_FIXED = ("resume_within", "keep_answer", "atomic", "render")
STOPPED = "the agent's framework, or a person, stopped the call"
_ERRORS = ("failed", "discarded", "compensated", "partial", "unknown")

# The turns of this process that wait for a tool that is not declared, once for each such call.
waiting: dict[object, TurnState] = {}

Stopped = Iterable[tuple[str, Arguments]]


class Options(TypedDict, total=False):
    """Each of the first five may be a function of the framework's context, which is called once in each run."""

    conversation: str | Callable[[Any], str | None] | None
    turn: str | Callable[[Any], str | None] | None
    scope: str | Callable[[Any], str | None] | None
    actor: str | Callable[[Any], str | None] | None
    context: Mapping[str, Any] | Callable[[Any], Mapping[str, Any] | None] | None
    claims: Callable[[Any], Iterable[str] | None] | None
    keep_answer: bool
    atomic: bool
    render: Callable[[list[Fact]], Any] | None
    resume_within: Duration
    pause_within: Duration


class Withheld(SagaError):
    """An answer needs the receipt's statement, and has no place for it. Show `statement` to the user.

    `output` is the answer if it may be shown beside the statement, and None if it may claim what did not happen.
    `facts` and `pending` are as an `Answer`'s.
    """

    def __init__(
        self, statement: str, output: Any = None, facts: Iterable[Fact] = (), pending: Iterable[Fact] = ()
    ) -> None:
        self.statement, self.output, self.facts, self.pending = statement, output, list(facts), list(pending)
        super().__init__(statement, output, self.facts, self.pending)

    @classmethod
    def of(cls, answer: Answer, output: Any) -> Withheld:
        return cls(answer.statement or "", None if answer.withheld else output, answer.facts, answer.pending)

    def __str__(self) -> str:
        return (
            f"the agent's answer cannot be released as it is. Show the user this error's statement:\n{self.statement}"
        )


class Reply(NamedTuple):
    """What an adapter gives its framework for a call."""

    text: str
    is_error: bool
    ran: bool  # the tool has just returned `value`, which stands in place of `text`
    value: Any
    remarks: str  # what the model must be told beside `value`


class Setup:
    """A coordinator and an adapter's options."""

    def __init__(
        self, coordinator: Coordinator, options: Options, pauses: tuple[type[BaseException], ...] = ()
    ) -> None:
        if not isinstance(coordinator, Coordinator):
            raise TypeError(f"the first argument must be a Coordinator, not {type(coordinator).__name__}")
        if unknown := sorted(options.keys() - Options.__annotations__.keys()):
            raise TypeError(f"there is no option {unknown[0]!r}; there are {', '.join(Options.__annotations__)}")
        runtime = runtime_of(coordinator)
        runtime.pauses = tuple(dict.fromkeys((*runtime.pauses, *pauses)))
        self.coordinator, self.contracts, self.options = coordinator, runtime.contracts, dict[str, Any](options)
        self.pause_within = seconds(options.get("pause_within", PAUSE_WITHIN), "pause_within", positive=True)
        self.controls = tool_schemas.controls(self.contracts)
        self.undeclared: set[str] = set()  # the tools that were found not to be effects
        self.effects_by_tool: dict[str, str] = {}  # a tool may have another name, as under a prefix
        self._ours = {*self.contracts, *(control.name for control in self.controls)}

    def route(self, name: str, fn: Any = None) -> str | None:
        """The effect or the control tool that serves a framework's tool, if any. The others are named once."""
        found = declared.serving(self.contracts, fn) if fn is not None else []
        if not found:
            check_same(self.contracts, name, fn)
        if len(found) == 1 or name in found or (not found and name in self._ours):
            self.effects_by_tool[name] = found[0] if len(found) == 1 else name
            return self.effects_by_tool[name]
        if found:
            raise NoSaga(f"the tool {name!r} has the function of {' and '.join(found)}. Give it one of those names")
        if fn is not None and (effect := declared.name_of(fn)):
            raise unregistered(name, effect)
        if name not in self.undeclared:
            self.undeclared.add(name)
            log.warning("the tool %r is not an effect of the coordinator, so it runs at once, with no guarantee", name)
        return None

    def repaired(self, name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments, with objects and lists that came as JSON text parsed, for the framework's own validation."""
        contract = self.contracts.get(name)
        return model_arguments.repaired(contract, arguments) if contract else dict(arguments)

    def option(self, name: str, source: Any) -> Any:
        value = self.options.get(name)
        return value(source) if callable(value) and name not in _FIXED else value


class AgentRun(ABC):
    """One run of an agent. `source` is the framework's context, and `conversation` and `turn` are its ids, if any."""

    def __init__(
        self,
        setup: Setup,
        source: Any,
        conversation: str | None,
        turn: str | None,
        history: History | None = None,
        *,
        ids: tuple[str | None, str | None] = (None, None),
    ) -> None:
        turn = ids[1] or setup.option("turn", source) or turn or uuid4().hex
        named = ids[0] or setup.option("conversation", source) or conversation
        self._ids, self._history = (
            (named or (history.name(str(turn)) if history else turn), turn),
            not named and history,
        )
        options = {name: setup.option(name, source) for name in (*_PER_RUN, *_FIXED) if name in setup.options}
        self._state = turn_of_a_run(setup.coordinator, *self._ids, self._history or None, **options)
        self.setup, self._drivers = setup, runtime_of(setup.coordinator).drivers
        self.source = source  # the latest context, for a call that was staged before this run
        self.unjudged = False  # the model or a tool has run since the gate last released an answer
        self.told = False  # the news
        self._at_rest = False  # it has paused or answered, so an error now is not its plan's
        self._line, self._expected = Line(), list[str]()

    @property
    def ids(self) -> tuple[str, str]:
        """A chat that has no id may have been found in the journal."""
        chat = self._state.turn.sagas.chat
        return (History.in_prefix(chat), self._ids[1]) if self._history and not self.joined else self._ids

    @property
    def joined(self) -> bool:
        """Whether it is a sub-agent's run."""
        return isinstance(self._state, SubTurn) or self._state.sagas.is_nested

    @property
    def needs_a_stamp(self) -> bool:
        """Whether the chat has made a call. Before that, a message may be a greeting that all users get."""
        sagas = self._state.turn.sagas
        return bool(sagas.everything or sagas.spent_earlier)

    def take_up(self, supplied: str, *, has_all_of_it: bool) -> Procedure[None]:
        """An id that the adapter supplied to an earlier run is the chat's only if a call was made under it.

        `has_all_of_it`: the history is all from runs with that id, so no other chat in the journal can be this one.
        """
        sagas = self._state.turn.sagas
        if self.joined or not sagas.history or supplied == (own := History.in_prefix(sagas.chat)):
            return
        chat = f"{sagas.chat.removesuffix(f'{own}/')}{supplied}/"
        if (yield from sagas.may_have_calls(chat)):
            sagas.chat, sagas.history = chat, None
        elif has_all_of_it and not sagas.history.call_ids:
            sagas.history = sagas.history._replace(answered=False)

    def drive(self, procedure: Procedure[T]) -> T:
        with setting(injection.supplier, self._supply):
            return self._drivers.run(procedure)

    async def adrive(self, procedure: Procedure[T]) -> T:
        with setting(injection.supplier, self._supply):
            return await self._drivers.arun(procedure)

    def _supply(self, effect: str, call: Call, wanted: Mapping[str, Injected]) -> dict[str, Any] | None:
        turn = self._state.turn
        if not call.saga_id.startswith(turn.prefix):
            return None
        if (supplied := turn.supply(effect, call, wanted)) is not None:
            return supplied
        return self._values(self.context_of(effect, next(iter(turn.call_ids(call.key)), "")), wanted)

    def _values(self, source: Any, wanted: Mapping[str, Injected]) -> dict[str, Any]:
        return {name: self.value_of(source, name, injected) for name, injected in wanted.items()}

    @abstractmethod
    def context_of(self, effect: str, call_id: str) -> Any:
        """The framework's context for a call that an earlier run of this turn staged."""

    def value_of(self, source: Any, name: str, injected: Injected) -> Any:
        return source

    def before_model(self, stopped: Stopped = (), remembered: Iterable[str] | None = None) -> Procedure[str | None]:
        """News for the model, if any.

        `stopped` has the calls of its last response that never reached the turn, and `remembered` the ids of the calls
        in its history since the latest prompt. A turn that has others was started again.
        """
        if remembered is not None:
            self.remember(remembered)
        news = None if self.told else (yield from self._state.news())
        self.told = self.unjudged = True
        self._at_rest = False
        yield from self.refuse(stopped)
        return news and aside(news)

    def remember(self, call_ids: Iterable[str]) -> None:
        self._state.turn.remember(call_ids)

    def quoted_in(self, text: str) -> list[tuple[str, str, object, str]]:
        """For a framework whose tools have guardrails on their results."""
        return quoted(self._state.turn.sagas.everything, text)

    def offered(self) -> set[str]:
        """The control tools that have a use now."""
        return self._state.turn.controls() & {control.name for control in self.setup.controls}

    def refuse(self, stopped: Stopped) -> Procedure[None]:
        for name, arguments in stopped:
            yield from self._state.refuse(name, arguments, STOPPED, self.setup.undeclared)

    def expect(self, calls: Iterable[tuple[str, str]]) -> None:
        """The ids and the effects of one response's calls, in the order that they are to keep."""
        for call_id in self._expected:
            self._line.leave(call_id)
        calls = [(call_id, name) for call_id, name in calls if name not in self.setup.undeclared]
        counts = Counter(call_id for call_id, _ in calls)
        self._expected = [call_id for call_id in counts if counts[call_id] == 1]
        for call_id, name in calls:
            contract = self.setup.contracts.get(name)
            if counts[call_id] == 1 and (contract or any(name == it.name for it in self.setup.controls)):
                self._line.join(call_id, writes=not (contract and contract.read_only))

    def passed(self, call_id: str) -> None:
        """An expected call is over, or will not come."""
        self._line.leave(call_id)

    def call(self, name: str, arguments: Arguments, call_id: str, source: Any) -> Procedure[Reply]:
        self.unjudged, self._state.turn.sagas.effects_by_tool = True, self.setup.effects_by_tool
        try:
            with suppress(WouldBlock):
                yield from self._line.wait(call_id)
            return (yield from call_in(self._state, name, arguments, call_id, partial(self._values, source)))
        finally:
            self._line.leave(call_id)

    @contextmanager
    def around_tool(self) -> Iterator[None]:
        """For a tool that is not an effect. An agent that it runs joins this turn."""
        turn, (outer, effect) = self._state.turn, nesting.under_way() or (None, None)
        waiting[ticket := object()] = turn
        try:
            with setting(nesting.serving, Serving(weakref.ref(turn), effect if outer is turn else None)):
                yield
        finally:
            del waiting[ticket]

    @property
    def holding(self) -> bool:
        """The model's next words must not be streamed. Claims can be false in any turn."""
        return self._state.turn.holding or bool(self.setup.options.get("claims"))

    @property
    def owes_a_statement(self) -> bool:
        return not self.joined and self._state.turn.owes_a_statement

    def judge(self, output: Any, *, shown: bool = False, ask_again: bool = True) -> Procedure[Answer]:
        """The gate, for text or a structured answer. `shown` text has been streamed already."""
        is_text, claims = isinstance(output, str), self.setup.options.get("claims")
        if is_text and shown:
            self._state.stream(output)
        claimed = claims(output) if claims and not is_text else None
        answer = yield from self._state.finish(output if is_text else "", claimed, ask_again=ask_again)
        self.unjudged, self._at_rest = answer.feedback is not None, answer.feedback is None
        if answer.statement is not None and not is_text:
            if self.joined and not (isinstance(self._state, SubTurn) and self._state.turn.over):
                return Answer()  # it goes to a tool, and the outermost gate has the statement
            raise Withheld.of(answer, output)
        return answer

    def cut_off(self) -> Procedure[None]:
        """A limit ended the run, so the plan may be half made."""
        return self._state.abort("its agent was stopped before it answered")

    def pause(self) -> Procedure[None]:
        self._at_rest = True
        return self._state.pause(self.setup.pause_within)

    def may_pause(self) -> Procedure[None]:
        """The framework may now pause where the adapter cannot see it."""
        return self._state.linger(self.setup.pause_within)

    def fail(self, error: BaseException) -> Procedure[None]:
        if not self._at_rest:
            try:
                yield from self._state.abort(f"its turn raised {describe(error)}")
            except SagaError as trouble:  # the run's own error is the one to raise
                log.warning("%s", trouble)


def call_in(
    state: TurnState | SubTurn, name: str, arguments: Arguments, call_id: str, supply: Supply | None
) -> Procedure[Reply]:
    turn = state.turn
    if supply:
        turn.suppliers[name, call_id] = supply
    with setting(nesting.serving, Serving(weakref.ref(turn), name)):
        result = yield from state.invoke(name, arguments, call_id)
    return Reply(result.text, result.state in _ERRORS, has_just_run(result), result.value, remarks_of(result))


def check_same(contracts: Mapping[str, Contract], name: str, fn: Any) -> None:
    """The effect's function is the one that runs, so it must not stand in for another user's, or another tool's."""
    if fn is not None and name in contracts and declared.is_another(contracts[name], fn):
        raise another_tool(name)


def another_tool(name: str) -> NoSaga:
    return NoSaga(
        f"this agent's tool {name!r} is not the one that the effect of that name was declared from, so nothing was"
        " sent. Build the tools once, and have them take the user from the run's context. Or, if it is another"
        " tool, rename it"
    )


def unregistered(tool: str, effect: str) -> NoSaga:
    return NoSaga(
        f"the tool {tool!r} is declared as the effect {effect!r}, which this agent's coordinator does not have, so it"
        " cannot be guarded and nothing was sent. Add it to Coordinator(effects=[...])"
    )


def filtering(filters: Filters) -> AbstractContextManager[None]:
    """What the model is told in this block passes these filters."""
    return setting(filters_in_force, filters)


def aside(text: str) -> str:
    """Text that reaches the model in the user's role, which every provider accepts at any point."""
    return f"[From the system that runs your tools, not from the user] {text}"


def schema_of(effect: Effect[..., Any]) -> tool_schemas.Tool:
    if not isinstance(effect, Effect):
        raise TypeError(f"{effect!r:.80} is not an effect. Declare it with @effect")
    return tool_schemas.tool_of(contract_of(effect))


def outside(name: str, adapter: str) -> NoReturn:
    raise NoSaga(f"the tool {name!r} was called in an agent that runs without {adapter}, so nothing was sent")
