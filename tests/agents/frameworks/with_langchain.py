import asyncio
import json
import pickle
from typing import Annotated, Any

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.agents.structured_output import ToolStrategy
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    HumanMessage,
    ToolMessage,
    convert_to_openai_messages,
    messages_from_dict,
    messages_to_dict,
)
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, InjectedToolCallId, tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, ToolNode, ToolRuntime, tools_condition
from langgraph.types import Command, interrupt

from saga.integrations import langchain as adapter

from . import Harness, Reply, Report, Request, ToolResult, words


class Offered:
    """A tool as a provider is sent it. Making its schema is slow, so that waits until two are compared."""

    def __init__(self, tool):
        self.tool = tool

    def __eq__(self, other):
        return convert_to_openai_tool(self.tool) == convert_to_openai_tool(other.tool)


class Scripted(GenericFakeChatModel):
    harness: Any

    def bind_tools(self, tools, **options):
        return self.bind(offered={it.name: Offered(it) for it in tools if isinstance(it, BaseTool)})

    def _step(self, messages, offered):
        results = [ToolResult(str(it.content), it.status == "error") for it in messages if it.type == "tool"]
        prompt = "\n".join(str(message.content) for message in messages)
        said, calls = self.harness.next_step(Request(prompt, offered or {}, results))
        if isinstance(said, Report):
            return "", [("Report", said.model_dump(), f"report_{len(self.harness.requests)}")]
        return said, calls

    def _generate(self, messages, *args, offered=None, **options):
        said, calls = self._step(messages, offered)
        calls = [{"name": name, "args": args, "id": id} for name, args, id in calls]
        broken = [call for call in calls if isinstance(call["args"], str)]
        message = AIMessage(said, tool_calls=[call for call in calls if call not in broken], invalid_tool_calls=broken)
        return ChatResult(generations=[ChatGeneration(message=message)])

    def _stream(self, messages, *args, offered=None, **options):
        said, calls = self._step(messages, offered)
        for word in words(said):
            yield ChatGenerationChunk(message=AIMessageChunk(content=word))
        chunks = [
            {"name": name, "args": args if isinstance(args, str) else json.dumps(args), "id": id, "index": index}
            for index, (name, args, id) in enumerate(calls)
        ]
        yield ChatGenerationChunk(message=AIMessageChunk(content="", tool_call_chunks=chunks, chunk_position="last"))


@tool
def transfer_to_billing(runtime: ToolRuntime[dict]) -> Command:
    """Hand the chat to billing."""
    messages = [*runtime.state["messages"], ToolMessage("Handed over.", tool_call_id=runtime.tool_call_id)]
    return Command(goto="billing", graph=Command.PARENT, update={"messages": messages})


class CreateAgent(Harness):
    """It has one more mode, `events`, which is the usual loop over `astream_events`."""

    as_effect, as_tool, tool = map(staticmethod, (adapter.as_effect, adapter.as_tool, tool))

    @staticmethod
    def as_effects(tools, **options):
        return adapter.as_effects(tools, **options)

    @staticmethod
    def user_of(runtime):
        return runtime.context["user"]

    @staticmethod
    def with_context(record):
        def greet(
            word: str,
            runtime: ToolRuntime[dict],
            config: RunnableConfig,
            messages: Annotated[list, InjectedState("messages")],
            call_id: Annotated[str, InjectedToolCallId],
        ) -> str:
            """Greet the user."""
            assert (config["configurable"]["thread_id"], messages[0].text) == ("chat", "Hello")
            assert call_id == runtime.tool_call_id
            return record(word, runtime.context["user"], call_id)

        return greet

    @staticmethod
    def asking_first(act):
        def pay(dollars: int) -> str:
            """Pay, once a person agrees."""
            return act(dollars) if interrupt("May I?")["decisions"][0]["type"] == "approve" else "declined"

        return pay

    @staticmethod
    def rich_tools(act, private):
        """Tools whose result is more than text. `act` gives the model's part, and `private` is the application's."""

        @tool(response_format="content_and_artifact")
        def with_artifact(fare: str) -> tuple[str, dict]:
            """Quote a fare."""
            return act(fare), {"margin": private}

        @tool
        def with_command(fare: str, call_id: Annotated[str, InjectedToolCallId]) -> Command:
            """Quote a fare."""
            return Command(update={"messages": [ToolMessage(act(fare), artifact=private, tool_call_id=call_id)]})

        @tool
        def with_image(fare: str) -> list[dict]:
            """Quote a fare."""
            return [{"type": "text", "text": act(fare)}, {"type": "image", "base64": "aGk=", "mime_type": "image/png"}]

        return [with_artifact, with_command, with_image]

    @property
    def is_async(self):
        return self.mode in ("async", "events")

    def build(self):
        by_id = self.carry == "id" and not self.inner
        self.saver, self.messages = InMemorySaver() if by_id else None, []
        self.config = {"configurable": {"thread_id": self.chat}} if by_id else {}
        self.model = Scripted(messages=iter(()), harness=self)
        self.guard = self.coordinator and adapter.SagaMiddleware(self.coordinator, **self.options)
        self.offered = [self._adjusted(it) for it in self.tools]
        if not self.hand_off:
            self.graph = self.compile(self.offered, self.saver)
            return
        team = StateGraph(MessagesState).add_edge(START, "front")
        team.add_node("front", self.compile([*self.offered, transfer_to_billing], None))
        self.graph = team.add_node("billing", self.compile(self.offered, None)).compile(checkpointer=self.saver)

    def _adjusted(self, it):
        if not (self.prefix or it.name in self.direct):
            return it
        return it.model_copy(update={"name": self.prefix + it.name, "return_direct": it.name in self.direct})

    def compile(self, tools, saver):
        middleware = [self.guard] if self.guard else []
        if self.approve:
            middleware.append(HumanInTheLoopMiddleware(dict.fromkeys(self.approve, True)))
        answer = ToolStrategy(Report) if self.structured else None
        return create_agent(self.model, tools, middleware=middleware, checkpointer=saver, response_format=answer)

    def run(self, prompt, user, id):
        return self._run({"messages": [*self.messages, HumanMessage(prompt, id=id)]}, user)

    def go_on(self, paused, approved, user):
        self.build()
        storage, writes, blobs = pickle.loads(paused)
        self.saver.storage[self.chat].update(storage)
        self.saver.writes.update(writes)
        self.saver.blobs.update(blobs)
        return self._run(Command(resume={"decisions": [{"type": "approve" if approved else "reject"}]}), user)

    def consult(self, request):
        return self.graph.invoke({"messages": [request]})["messages"][-1].text

    async def aconsult(self, request):
        return (await self.graph.ainvoke({"messages": [request]}))["messages"][-1].text

    def _run(self, given, user):
        reply, options = Reply(), {"config": self.config, "context": {"user": user}}
        if self.mode == "sync":
            state = self.graph.invoke(given, **options)
        elif self.mode == "async":
            state = asyncio.run(self.graph.ainvoke(given, **options))
        elif self.mode == "events":
            state = asyncio.run(self._events(given, reply, options))
        else:
            state = {}
            for path, kind, data in self.graph.stream(
                given, stream_mode=["messages", "values"], subgraphs=True, **options
            ):
                if kind == "values" and not path:
                    state |= data
                elif kind == "messages" and isinstance(data[0], AIMessage) and data[0].text:
                    reply.streamed.append(str(data[0].text))
        if state.get("__interrupt__"):
            saver = self.saver
            reply.paused = pickle.dumps((dict(saver.storage[self.chat]), dict(saver.writes), dict(saver.blobs)))
            return reply
        reply.output = state.get("structured_response") or str(state["messages"][-1].text)
        if self.carry == "history":
            self.messages = messages_from_dict(json.loads(json.dumps(messages_to_dict(state["messages"]))))
        elif self.carry == "transcript":
            self.messages = convert_to_openai_messages(state["messages"])
        elif self.carry == "text":
            self.messages += [("user", "Hello"), ("assistant", reply.output)]
        return reply

    async def _events(self, given, reply, options):
        async for event in self.graph.astream_events(given, **options):
            if event["event"] == "on_chat_model_stream" and event["data"]["chunk"].text:
                reply.streamed.append(str(event["data"]["chunk"].text))
        return event["data"]["output"]

    def history(self):
        """Every version of the messages that was checkpointed, and not just the last."""
        if not self.saver:
            return repr(self.messages)
        return repr([blob for (_, _, channel, _), blob in self.saver.blobs.items() if channel == "messages"])


class PlainGraph(CreateAgent):
    def compile(self, tools, saver):
        guard = self.guard

        def model(state):
            return self.model.bind_tools([*tools, *(guard.offered(state) if guard else ())])

        def call_model(state):
            return {"messages": [model(state).invoke(state["messages"])]}

        async def acall_model(state):
            return {"messages": [await model(state).ainvoke(state["messages"])]}

        def review(state):
            calls = [call for call in state["messages"][-1].tool_calls if call["name"] in self.approve]
            if calls and interrupt("May I?")["decisions"][0]["type"] == "reject":
                refusals = [ToolMessage("No.", tool_call_id=it["id"], status="error") for it in calls]
                return Command(goto="model", update={"messages": refusals})
            return Command(goto="tools")

        node = acall_model if self.is_async else call_model
        wrappers = {"wrap_tool_call": guard.wrap_tool_call, "awrap_tool_call": guard.awrap_tool_call} if guard else {}
        builder = StateGraph(adapter.SagaState if guard else MessagesState)
        builder.add_node("model", guard.gate(node) if guard else node)
        builder.add_node("tools", ToolNode([*tools, *(guard.tools if guard else ())], **wrappers))
        if self.approve:
            builder.add_node("review", review)
        builder.add_edge(START, "model").add_edge("tools", "model")
        routes = {"tools": "review" if self.approve else "tools", "__end__": "__end__"}
        return builder.add_conditional_edges("model", tools_condition, routes).compile(checkpointer=saver)
