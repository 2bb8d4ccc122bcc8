import asyncio
import json

from pydantic_ai import (
    Agent,
    ApprovalRequired,
    DeferredToolRequests,
    DeferredToolResults,
    FunctionToolset,
    ModelMessagesTypeAdapter,
    ModelResponse,
    RunContext,
    TextPart,
    Tool,
    ToolCallPart,
)
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from saga.integrations import pydantic_ai as adapter

from . import Harness, Reply, Report, words


class PydanticAI(Harness):
    as_effect, as_tool, tool = map(staticmethod, (adapter.as_effect, adapter.as_tool, Tool))

    @staticmethod
    def user_of(ctx):
        return ctx.deps

    @staticmethod
    def with_context(record):
        def greet(ctx: RunContext[str], word: str) -> str:
            """Greet the user."""
            return record(word, ctx.deps, ctx.tool_call_id)

        return greet

    @staticmethod
    def asking_first(act):
        def pay(ctx: RunContext[str], dollars: int) -> str:
            """Pay, once a person agrees."""
            if not ctx.tool_call_approved:
                raise ApprovalRequired
            return act(dollars)

        return pay

    def _step(self, messages, info):
        said, calls = self.next_step(
            "\n".join(str(getattr(part, "content", "")) for message in messages for part in message.parts)
        )
        if isinstance(said, Report):
            return "", [(info.output_tools[0].name, said.model_dump(), f"report_{len(self.prompts)}")]
        return said, calls

    def build(self):
        async def respond(messages, info):
            said, calls = self._step(messages, info)
            return ModelResponse([*([TextPart(said)] if said else []), *(ToolCallPart(*call) for call in calls)])

        async def stream(messages, info):
            said, calls = self._step(messages, info)
            for word in words(said):
                yield word
            for i, (name, arguments, id) in enumerate(calls):
                yield {i: DeltaToolCall(name, json.dumps(arguments), tool_call_id=id)}

        self.messages = []
        self.agent = Agent(
            FunctionModel(respond, stream_function=stream),
            toolsets=[FunctionToolset(self.tools).approval_required(lambda ctx, tool, _: tool.name in self.approve)],
            output_type=[Report if self.structured else str, DeferredToolRequests],
            capabilities=[adapter.SagaCapability(self.coordinator, **self.options)] if self.coordinator else [],
        )

    def run(self, prompt, user):
        return self._run(prompt, deps=user, message_history=self.messages, conversation_id="chat")

    def go_on(self, paused, approved, user):
        self.build()
        saved = json.loads(paused)
        results = DeferredToolResults(approvals=dict.fromkeys(saved["ids"], approved))
        history = ModelMessagesTypeAdapter.validate_json(saved["messages"])
        return self._run(None, deps=user, message_history=history, deferred_tool_results=results)

    def _run(self, prompt, **options):
        reply = Reply()

        async def stream():
            async with self.agent.run_stream_events(prompt, **options) as events:
                async for event in events:
                    if event.event_kind == "part_start" and event.part.part_kind == "text":
                        reply.streamed.append(event.part.content)
                    elif event.event_kind == "part_delta" and event.delta.part_delta_kind == "text":
                        reply.streamed.append(event.delta.content_delta)
            return event.result

        if self.mode == "sync":
            result = self.agent.run_sync(prompt, **options)
        else:
            result = asyncio.run(self.agent.run(prompt, **options) if self.mode == "async" else stream())
        self.messages = [*options["message_history"], *result.new_messages()]
        if isinstance(result.output, DeferredToolRequests):
            ids = [call.tool_call_id for call in result.output.approvals]
            reply.paused = json.dumps({"ids": ids, "messages": result.all_messages_json().decode()}).encode()
        else:
            reply.output = result.output
        return reply

    def history(self):
        return ModelMessagesTypeAdapter.dump_json(self.messages).decode()
