import asyncio
import json
from dataclasses import replace

from agents import Agent, RunContextWrapper, Runner, RunState, SQLiteSession, function_tool
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

from saga.integrations import openai_agents as adapter

from . import Harness, Reply, Report


class OpenAIAgents(Harness):
    as_effect, as_tool, tool = map(staticmethod, (adapter.as_effect, adapter.as_tool, function_tool))

    @staticmethod
    def user_of(wrapper):
        return wrapper.context["user"]

    @staticmethod
    def with_context(record):
        def greet(ctx: RunContextWrapper[dict], word: str) -> str:
            """Greet the user."""
            return record(word, ctx.context["user"], ctx.tool_call_id)

        return greet

    def _respond(self, call):
        said, calls = self.next_step(
            "\n".join(str(item.get("content") or item.get("output") or "") for item in call.input)
        )
        said = said.model_dump_json() if isinstance(said, Report) else said
        message = [assistant_message(said, item_id=f"message_{len(self.prompts)}")] if said else []
        return ModelStep([*message, *(function_call(name, args, call_id=id) for name, args, id in calls)])

    def build(self):
        self.model, self.session = ScriptedModel([ModelStep.respond(self._respond)] * 20), SQLiteSession("chat")
        self.agent = Agent(
            "support",
            model=self.model,
            tools=[replace(tool, needs_approval=tool.name in self.approve) for tool in self.tools],
            output_type=Report if self.structured else None,
            tool_use_behavior={"stop_at_tool_names": list(self.direct)} if self.direct else "run_llm_again",
        )
        self.runner = adapter.SagaRunner(self.coordinator, **self.options) if self.coordinator else Runner

    def run(self, prompt, user):
        return self._run(prompt, context={"user": user}, session=self.session)

    def go_on(self, paused, approved, user):
        self.build()
        agent = self.runner.protect(self.agent) if self.coordinator else self.agent
        state = asyncio.run(RunState.from_string(agent, paused.decode()))
        for item in state.get_interruptions():
            (state.approve if approved else state.reject)(item)
        return self._run(state)

    def _run(self, given, **options):
        reply = Reply()

        async def read(result):
            async for event in result.stream_events():
                if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                    reply.streamed.append(event.data.delta)
            return result

        async def stream():
            if not self.coordinator:
                return await read(Runner.run_streamed(self.agent, given, **options))
            async with self.runner.run_streamed(self.agent, given, **options) as result:
                return await read(result)

        if self.mode == "sync":
            result = self.runner.run_sync(self.agent, given, **options)
        else:
            result = asyncio.run(self.runner.run(self.agent, given, **options) if self.mode == "async" else stream())
        if result.interruptions:
            reply.paused = result.to_state().to_string().encode()
        else:
            reply.output = result.final_output
        return reply

    def history(self):
        return json.dumps(asyncio.run(self.session.get_items()))
