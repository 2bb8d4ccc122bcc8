"""What the adapters share: their options, and one run of an agent as a turn. The rules are the turn's."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, TypedDict, TypeVar
from uuid import uuid4

from .._agents import tool_schemas
from .._agents.turn import PAUSE_WITHIN, Answer
from .._coordinator import Coordinator
from .._engine.core.steps import Procedure
from .._internal import contract_of, runtime_of, state_of
from ..effects import injection
from ..effects.call import Call
from ..effects.declare import Effect
from ..effects.durations import Duration, seconds
from ..effects.injection import Injected
from ..effects.outcomes import NoSaga, SagaError, describe

T = TypeVar("T")
log = logging.getLogger("saga")

_PER_RUN = ("scope", "actor", "context")
_FIXED = ("resume_within", "keep_answer")


class Options(TypedDict, total=False):
    """Each of the first five may be a function of the framework's context, which is called once in each run."""

    conversation: str | Callable[[Any], str | None] | None
    turn: str | Callable[[Any], str | None] | None
    scope: str | Callable[[Any], str | None] | None
    actor: str | Callable[[Any], str | None] | None
    context: Mapping[str, Any] | Callable[[Any], Mapping[str, Any] | None] | None
    claims: Callable[[Any], Iterable[str] | None] | None
    keep_answer: bool
    resume_within: Duration
    pause_within: Duration


class Withheld(SagaError):
    """An answer needs the receipt's statement, and has no place for it. Show `statement` to the user.

    `output` is the answer if it may be shown beside the statement, and None if it may claim what did not happen.
    """

    def __init__(self, statement: str, output: Any = None) -> None:
        super().__init__(statement, output)
        self.statement, self.output = statement, output

    def __str__(self) -> str:
        return (
            f"the agent's answer cannot be released as it is. Show the user this error's statement:\n{self.statement}"
        )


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
        self._ours = {*self.contracts, *(control.name for control in self.controls)}
        self._named: set[str] = set()

    def handles(self, name: str) -> bool:
        """Whether a tool's calls go to the turn. The others are named once."""
        if name not in self._ours and name not in self._named:
            self._named.add(name)
            log.warning("the tool %r is not an effect of the coordinator, so it runs at once, with no guarantee", name)
        return name in self._ours

    def ids(self, source: Any, conversation: str | None, turn: str | None) -> tuple[str, str]:
        """Those that the options name, or else the framework's. A turn with no conversation is one of its own."""
        turn = self.option("turn", source) or turn or uuid4().hex
        return self.option("conversation", source) or conversation or turn, turn

    def option(self, name: str, source: Any) -> Any:
        value = self.options.get(name)
        return value(source) if callable(value) else value


class AgentRun(ABC):
    """One run of an agent. `source` is the framework's context."""

    def __init__(self, setup: Setup, source: Any, conversation: str, turn: str) -> None:
        self.setup, self.ids = setup, (conversation, turn)
        options = {name: setup.option(name, source) for name in (*_PER_RUN, *_FIXED) if name in setup.options}
        opened = setup.coordinator.turn(*self.ids, **options)
        self._state, self._drivers = state_of(opened), runtime_of(setup.coordinator).drivers
        self._sources: dict[tuple[str, str], Any] = {}  # by effect and call id: the framework's context of that call
        self.source = source  # the latest context, for a call that was staged before this run
        self.unjudged = False  # the model or a tool has run since the gate last released an answer
        self.told = False  # the news
        self._at_rest = False  # it has paused or answered, so an error now is not its plan's

    def drive(self, procedure: Procedure[T]) -> T:
        with setting(injection.supplier, self._supply):
            return self._drivers.run(procedure)

    async def adrive(self, procedure: Procedure[T]) -> T:
        with setting(injection.supplier, self._supply):
            return await self._drivers.arun(procedure)

    def _supply(self, effect: str, call: Call, wanted: Mapping[str, Injected]) -> dict[str, Any] | None:
        if not call.saga_id.startswith(self._state.prefix):
            return None
        ids = self._state.call_ids(call.key)
        known = (self._sources[effect, id] for id in reversed(ids) if (effect, id) in self._sources)
        source = next(known, None) or self.context_of(effect, ids[0] if ids else "")
        return {name: self.value_of(source, name, injected) for name, injected in wanted.items()}

    @abstractmethod
    def context_of(self, effect: str, call_id: str) -> Any:
        """The framework's context for a call that an earlier run of this turn staged."""

    def value_of(self, source: Any, name: str, injected: Injected) -> Any:
        return source

    def before_model(self, stopped: Iterable[str] = ()) -> Procedure[str | None]:
        """News for the model, if any. `stopped` names the calls of its last response that never reached the turn."""
        news = None if self.told else (yield from self._state.news())
        self.told = self.unjudged = True
        self._at_rest = False
        yield from self.refuse(stopped)
        return news and aside(news)

    def refuse(self, names: Iterable[str]) -> Procedure[None]:
        for name in names:
            yield from self._state.refuse(name, "the agent's framework, or a person, stopped the call")

    def call(self, name: str, arguments: Mapping[str, Any] | str, call_id: str, source: Any) -> Procedure[str]:
        self._sources[name, call_id], self.unjudged = source, True
        return (yield from self._state.invoke(name, arguments, call_id)).text

    @property
    def holding(self) -> bool:
        """The model's next words must not be streamed. Claims can be false in any turn."""
        return self._state.holding or bool(self.setup.options.get("claims"))

    def judge(self, output: Any, *, shown: bool = False, ask_again: bool = True) -> Procedure[Answer]:
        """The gate, for text or a structured answer. `shown` text has been streamed already."""
        is_text, claims = isinstance(output, str), self.setup.options.get("claims")
        if is_text and shown:
            self._state.stream(output)
        claimed = claims(output) if claims and not is_text else None
        answer = yield from self._state.finish(output if is_text else "", claimed, ask_again=ask_again)
        self.unjudged, self._at_rest = answer.feedback is not None, answer.feedback is None
        if answer.statement is not None and not is_text:
            raise Withheld(answer.statement, None if answer.withheld else output)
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


def aside(text: str) -> str:
    """Text that reaches the model in the user's role, which every provider accepts at any point."""
    return f"[From the system that runs your tools, not from the user] {text}"


def schema_of(effect: Effect[..., Any]) -> tool_schemas.Tool:
    if not isinstance(effect, Effect):
        raise TypeError(f"{effect!r:.80} is not an effect. Declare it with @effect")
    return tool_schemas.tool_of(contract_of(effect))


def outside(name: str, adapter: str) -> NoReturn:
    raise NoSaga(f"the tool {name!r} was called in an agent that runs without {adapter}, so nothing was sent")


@contextmanager
def setting(variable: Any, value: Any) -> Iterator[None]:
    """Give a context variable a value."""
    token = variable.set(value)
    try:
        yield
    finally:
        with suppress(ValueError):  # a coroutine that is collected unfinished ends in another context
            variable.reset(token)
