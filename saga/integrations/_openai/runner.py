"""Running an agent as a turn, and taking in the runs that are begun inside it.

`Agent.as_tool()` and an application's tools call `Runner` themselves. So the SDK's default runner is wrapped, and any
run that it is given outside a turn goes on as before.
"""

from __future__ import annotations

import asyncio
import copy
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, nullcontext
from typing import Any, cast
from uuid import uuid4

from agents import Agent, ItemHelpers, RunConfig, RunContextWrapper, RunResult, RunResultStreaming, RunState, UserError
from agents import run as sdk

from ..._internal import turn_under_way
from ...effects.outcomes import NoSaga
from .._run import Setup
from . import family, history, model, screens, tools
from .run import KEY, STAMPS, OpenAIRun, current

Input = str | list[Any] | RunState[Any]

_ON_THE_SERVER = ("conversation_id", "previous_response_id", "auto_previous_response_id")


class Start:
    """A run that is ready for the SDK: its turn, and the agent, input and options that the SDK must be given."""

    def __init__(
        self, setup: Setup, agent: Agent[Any], input: Input, options: dict[str, Any], source: Any = None
    ) -> None:
        ids = options.pop("conversation", None), options.pop("turn", None)
        config = options.get("run_config") or RunConfig()
        config = RunConfig(**config) if isinstance(config, dict) else config
        context, saved = options.get("context"), input._context if isinstance(input, RunState) else None
        wrapper = context if isinstance(context, RunContextWrapper) else RunContextWrapper(context)
        wrapper = saved if saved and context is None else wrapper
        paused = saved.tool_input if saved and isinstance(saved.tool_input, dict) else {}
        ids = paused.get(KEY, ids)
        items = [] if isinstance(input, RunState) else ItemHelpers.input_to_new_input_list(input)
        named = getattr(options.get("session"), "session_id", None) or config.group_id
        stamp, known = history.stamp_in(items), history.history_of(items)

        outer = current()  # outside its tools, this is a guardrail's or a hook's run
        with outer.around_tool() if outer and not turn_under_way() else nullcontext():
            run = OpenAIRun(setup, source or wrapper, named or stamp, None, known, ids=ids)
        run.source, run.calls = wrapper, outer.calls if outer and run.joined else {}
        is_unnamed = run.ids[0] in (stamp, known.name(run.ids[1]))
        run.stamps = not run.joined and paused.get(STAMPS, is_unnamed)
        if not run.joined and (refused := [name for name in _ON_THE_SERVER if options.get(name)]):
            raise UserError(f"with {refused[0]}, a withheld answer would stay in the server's history. Use a session")
        if isinstance(input, RunState):
            agent = input._starting_agent or agent
            if not (family.is_protected(agent) and (run.joined or KEY in paused)):
                raise UserError(
                    "resume a state that a SagaRunner paused, and load it with"
                    " RunState.from_string(runner.protect(agent), text)"
                )
            run.source = saved or wrapper
        self.run, self.agent, self.input = run, family.protect(agent, setup, outer.agent if outer else None), input
        run.agent = self.agent
        model.configure(run, config)
        self.options = options | {"run_config": run.config, "hooks": screens.hooks(options.get("hooks"))}
        if isinstance(input, RunState):
            run.resume(input)

    @asynccontextmanager
    async def turn(self, *, with_news: bool = True) -> AsyncIterator[None]:
        """An error in the block aborts the turn."""
        run = self.run
        try:
            if with_news and not isinstance(self.input, RunState) and (news := await run.adrive(run.before_model())):
                items = ItemHelpers.input_to_new_input_list(self.input)
                self.input = history.with_news(items, await run.past_guardrails(news))
            yield
        except (Exception, asyncio.CancelledError, KeyboardInterrupt) as error:
            try:
                if run.joined:  # its caller may go on, as if the calls that it never made had been made
                    await run.adrive(run.refuse(run.stopped()))
            finally:
                await run.adrive(run.fail(error))
            raise

    async def finished(self, runner: Callable[..., Awaitable[RunResult]]) -> RunResult:
        async with self.turn():
            with self.run.as_current():
                result = await runner(self.agent, self.input, **self.options)
            await self.run.conclude(result)
        return result

    def streamed(self, runner: Callable[..., RunResultStreaming], *, concludes: bool) -> RunResultStreaming:
        """`concludes`: the end of its events is the end of the run, as it has no block."""
        with self.run.as_current():
            result = runner(self.agent, self.input, **self.options)
        unscreened = result.stream_events

        async def stream_events() -> AsyncIterator[Any]:
            async with self.turn(with_news=False) if concludes else nullcontext():
                async with aclosing(cast(Any, unscreened())) as events:
                    async for event in events:
                        if shown := screens.event(self.run, event):
                            yield shown
                if concludes:
                    await self.run.conclude(result)

        vars(result)["stream_events"] = stream_events
        return result


class _Joining(sdk.AgentRunner):
    def __init__(self, usual: sdk.AgentRunner) -> None:
        self._usual = usual

    def _nested(self, agent: Agent[Any], input: Input, options: dict[str, Any]) -> Start | None:
        outer = current()
        if outer is None:
            tools.guard_the_declared(agent)
            return None
        if not outer.started:
            outer.started = True
            return None
        # `claims` is for the application's own answers. A run that comes too late to join is a chat of its own.
        setup = copy.copy(outer.setup)
        setup.options = {name: it for name, it in setup.options.items() if name != "claims"}
        try:
            return Start(setup, agent, input, options | {"conversation": uuid4().hex, "turn": "0"}, outer.source)
        except (NoSaga, UserError) as error:
            outer.misuse = error
            raise

    async def run(self, starting_agent: Agent[Any], input: Input, **options: Any) -> RunResult:
        if start := self._nested(starting_agent, input, options):
            start.run.started = True
            return await start.finished(self._usual.run)
        return await self._usual.run(starting_agent, input, **options)

    def run_sync(self, starting_agent: Agent[Any], input: Input, **options: Any) -> RunResult:
        if current():
            return super().run_sync(starting_agent, input, **options)
        self._nested(starting_agent, input, options)
        return self._usual.run_sync(starting_agent, input, **options)

    def run_streamed(self, starting_agent: Agent[Any], input: Input, **options: Any) -> RunResultStreaming:
        if start := self._nested(starting_agent, input, options):
            start.run.started = True
            return start.streamed(self._usual.run_streamed, concludes=True)
        return self._usual.run_streamed(starting_agent, input, **options)


def install() -> None:
    if not isinstance(usual := sdk.get_default_agent_runner(), _Joining):
        sdk.set_default_agent_runner(_Joining(usual))


class Blocking(sdk.AgentRunner):
    """Its `run_sync` is the SDK's, which keeps one loop for a thread's runs, since clients are bound to their loop."""

    def __init__(self, start: Callable[[], Awaitable[RunResult]]) -> None:
        self._start = start

    async def run(self, *args: Any, **options: Any) -> RunResult:
        return await self._start()
