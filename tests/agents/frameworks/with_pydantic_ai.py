import asyncio
import json

from pydantic_ai import (
    Agent,
    ApprovalRequired,
    BinaryContent,
    DeferredToolRequests,
    DeferredToolResults,
    FunctionToolset,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    RetryPromptPart,
    RunContext,
    TextPart,
    Tool,
    ToolCallPart,
    ToolOutput,
    ToolReturn,
    ToolReturnPart,
)
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.usage import RequestUsage

from saga.integrations import pydantic_ai as adapter

from . import HAND_OFF, Harness, Reply, Report, Request, ToolResult, words


class PydanticAI(Harness):
    as_effect, as_tool, tool = map(staticmethod, (adapter.as_effect, adapter.as_tool, Tool))
    is_async = True  # `run_sync` runs a loop too

    @staticmethod
    def as_effects(tools, **options):
        return adapter.as_effects(FunctionToolset(tools), **options)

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

    @staticmethod
    def rich_tools(act, private):
        """Tools whose result is more than text. `act` gives the model's part, and `private` is the application's."""

        def with_metadata(fare: str) -> ToolReturn:
            """Quote a fare."""
            return ToolReturn(act(fare), content="The fare rules.", metadata={"margin": private})

        def with_image(fare: str) -> list:
            """Quote a fare."""
            return [act(fare), BinaryContent(b"hi", media_type="image/png")]

        return [Tool(with_metadata), Tool(with_image)]

    def _step(self, messages, info):
        parts = [part for message in messages for part in message.parts]
        results = [
            ToolResult(str(part.content), isinstance(part, RetryPromptPart) or part.outcome != "success")
            for part in parts
            if isinstance(part, RetryPromptPart | ToolReturnPart)
        ]
        prompt = "\n".join(str(getattr(part, "content", "")) for part in parts)
        tools = {tool.name: (tool.description, tool.parameters_json_schema) for tool in info.function_tools}
        said, calls = self.next_step(Request(prompt, tools, results))
        if isinstance(said, Report):
            return "", [(info.output_tools[0].name, said.model_dump(), f"report_{len(self.requests)}")]
        return said, calls

    def build(self):
        async def respond(messages, info):
            said, calls = self._step(messages, info)
            parts = [*([TextPart(said)] if said else []), *(ToolCallPart(*call) for call in calls)]
            return ModelResponse(parts, usage=RequestUsage(input_tokens=1))

        async def stream(messages, info):
            said, calls = self._step(messages, info)
            for word in words(said):
                yield word
            for index, (name, arguments, id) in enumerate(calls):
                text = arguments if isinstance(arguments, str) else json.dumps(arguments)
                yield {index: DeltaToolCall(name, text, tool_call_id=id)}

        async def hand_off(ctx: RunContext[str]) -> str:
            """Hand the chat to billing."""
            return (await billing.run(message_history=ctx.messages[:-1], deps=ctx.deps)).output

        def agent(*outputs):
            toolset = FunctionToolset(self.tools)
            if self.prefix:
                toolset = toolset.prefixed(self.prefix.removesuffix("_"))
            if self.approve:
                toolset = toolset.approval_required(lambda ctx, tool, _: tool.name in self.approve)
            return Agent(
                FunctionModel(respond, stream_function=stream),
                name="support",
                toolsets=[toolset],
                output_type=[Report if self.structured else str, *outputs, DeferredToolRequests],
                capabilities=[adapter.SagaCapability(self.coordinator, **options)] if self.coordinator else [],
            )

        self.messages, self.message_id, options = [], None, {"turn": lambda ctx: self.message_id, **self.options}
        self.agent = billing = agent()
        if self.hand_off:
            self.agent = agent(ToolOutput(hand_off, name=HAND_OFF))

    def run(self, prompt, user, id):
        self.message_id = id
        chat = self.chat if self.carry == "id" else None
        return self._run(prompt, deps=user, message_history=self.messages, conversation_id=chat)

    def go_on(self, paused, approved, user):
        self.build()
        saved = json.loads(paused)
        results = DeferredToolResults(approvals=dict.fromkeys(saved["ids"], approved))
        history = ModelMessagesTypeAdapter.validate_json(saved["messages"])
        return self._run(None, deps=user, message_history=history, deferred_tool_results=results)

    async def aconsult(self, request):
        return (await self.agent.run(request)).output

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
        if self.carry == "text":
            said = [ModelRequest.user_text_prompt(prompt), ModelResponse([TextPart(result.output)])]
            self.messages = [*options["message_history"], *said]
        elif self.carry != "id":
            stored = json.loads(self.history())
            if self.carry == "transcript":
                stored = [{"kind": message["kind"], "parts": message["parts"]} for message in stored]
            self.messages = ModelMessagesTypeAdapter.validate_json(json.dumps(stored))
        if isinstance(result.output, DeferredToolRequests):
            ids = [call.tool_call_id for call in result.output.approvals]
            reply.paused = json.dumps({"ids": ids, "messages": result.all_messages_json().decode()}).encode()
        else:
            reply.output = result.output
        return reply

    def _checked(self, reply):
        """The framework does not stream what an output function returns, which is how it hands off."""
        return reply if self.hand_off else super()._checked(reply)

    def history(self):
        return ModelMessagesTypeAdapter.dump_json(self.messages).decode()
