import asyncio
import json
from dataclasses import replace

from agents import (
    Agent,
    RunConfig,
    RunContextWrapper,
    Runner,
    RunState,
    SQLiteSession,
    ToolOutputFileContent,
    ToolOutputImage,
    ToolOutputText,
    function_tool,
)
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from pydantic import BaseModel

from saga.integrations import openai_agents as adapter

from . import SUB_AGENT, Harness, Reply, Report, Request, ToolResult

SEEN_BY_A_PROVIDER = ("type", "role", "content", "name", "arguments", "call_id", "output")


class OpenAIAgents(Harness):
    as_effect, as_tool, tool = map(staticmethod, (adapter.as_effect, adapter.as_tool, function_tool))
    is_async = True  # `run_sync` runs a loop too

    @staticmethod
    def as_effects(tools, **options):
        return adapter.as_effects(tools, **options)

    @staticmethod
    def user_of(wrapper):
        return wrapper.context["user"]

    @staticmethod
    def with_context(record):
        def greet(ctx: RunContextWrapper[dict], word: str) -> str:
            """Greet the user."""
            return record(word, ctx.context["user"], ctx.tool_call_id)

        return greet

    @staticmethod
    def rich_tools(act, private):
        """Tools whose result is more than text. `act` gives the model's part, and the SDK's results have no other."""

        def with_image(fare: str) -> list:
            """Quote a fare."""
            return [ToolOutputText(text=act(fare)), ToolOutputImage(image_url="data:image/png;base64,aGk=")]

        def with_file(fare: str) -> list:
            """Quote a fare."""
            return [ToolOutputText(text=act(fare)), ToolOutputFileContent(file_data="aGk=", filename="rules.txt")]

        return [function_tool(with_image), function_tool(with_file)]

    def _respond(self, call):
        outputs = [str(item["output"]) for item in call.input if item.get("type") == "function_call_output"]
        results = [ToolResult(text, text.startswith("An error occurred")) for text in outputs]
        prompt = "\n".join(_text_of(item) for item in call.input)
        tools = {tool.name: (tool.description, tool.params_json_schema) for tool in call.tools}
        said, calls = self.next_step(Request(prompt, tools, results))
        said = said.model_dump_json() if isinstance(said, Report) else said
        message = [assistant_message(said, item_id=f"message_{len(self.requests)}")] if said else []
        return ModelStep([*message, *(function_call(name, args, call_id=id) for name, args, id in calls)])

    def build(self):
        self.model, self.items = ScriptedModel([ModelStep.respond(self._respond)] * 24), []
        self.session = SQLiteSession(self.chat) if self.carry == "id" and not self.inner else None
        self.agent = Agent(
            "billing" if self.hand_off else "support",
            model=self.model,
            tools=[self._adjusted(tool) for tool in self.tools],
            output_type=Report if self.structured else None,
            tool_use_behavior={"stop_at_tool_names": list(self.direct)} if self.direct else "run_llm_again",
        )
        if self.hand_off:
            self.agent = self.agent.clone(name="front", handoffs=[self.agent])
        self.runner = adapter.SagaRunner(self.coordinator, **self.options) if self.coordinator else Runner

    def _adjusted(self, tool):
        if not (self.prefix or tool.name in self.approve):
            return tool
        return replace(tool, name=self.prefix + tool.name, needs_approval=tool.name in self.approve)

    def run(self, prompt, user, id):
        given = [*self.items, {"role": "user", "content": prompt}] if self.items else prompt
        ids = {"turn": id} if id and self.coordinator else {}
        return self._run(given, context={"user": user}, session=self.session, **ids)

    def go_on(self, paused, approved, user):
        self.build()
        agent = self.runner.protect(self.agent) if self.coordinator else self.agent
        state = asyncio.run(RunState.from_string(agent, paused.decode()))
        for item in state.get_interruptions():
            (state.approve if approved else state.reject)(item)
        return self._run(state)

    def as_sub_agent(self, how):
        """With no adapter of its own, it is the SDK's agent as a tool."""
        if how == "guarded":
            return super().as_sub_agent(how)
        return self.agent.as_tool(SUB_AGENT, "Ask the billing agent.", parameters=_Task)

    async def aconsult(self, request):
        return (await self.runner.run(self.agent, request)).final_output

    def _run(self, given, **options):
        reply = Reply()
        options["run_config"] = RunConfig(tool_not_found_behavior="return_error_to_model", tracing_disabled=True)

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
        if self.carry == "text":
            self.items += [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": reply.output}]
        elif not self.session:
            self.items = json.loads(json.dumps(result.to_input_list()))
        if self.carry == "transcript":
            self.items = [{key: item[key] for key in SEEN_BY_A_PROVIDER if key in item} for item in self.items]
        return reply

    def history(self):
        return json.dumps(asyncio.run(self.session.get_items()) if self.session else self.items)


class _Task(BaseModel):
    request: str


def _text_of(item):
    content = item.get("content") or item.get("output") or ""
    return content if isinstance(content, str) else " ".join(part.get("text") or str(part) for part in content)
