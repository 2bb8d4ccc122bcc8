import asyncio
import json
import pickle
from typing import Annotated, Any

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.agents.structured_output import ToolStrategy
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, ToolNode, ToolRuntime, tools_condition
from langgraph.types import Command, interrupt

from saga.integrations import langchain as adapter

from . import Harness, Reply, Report, words

CONFIG = {"configurable": {"thread_id": "chat"}}


class Scripted(GenericFakeChatModel):
    harness: Any

    def bind_tools(self, tools, **options):
        return self

    def _step(self, messages):
        said, calls = self.harness.next_step("\n".join(message.text for message in messages))
        if isinstance(said, Report):
            return "", [("Report", said.model_dump(), f"report_{len(self.harness.prompts)}")]
        return said, calls

    def _generate(self, messages, *args, **options):
        said, calls = self._step(messages)
        calls = [{"name": name, "args": args, "id": id} for name, args, id in calls]
        broken = [call for call in calls if isinstance(call["args"], str)]
        message = AIMessage(said, tool_calls=[call for call in calls if call not in broken], invalid_tool_calls=broken)
        return ChatResult(generations=[ChatGeneration(message=message)])

    def _stream(self, messages, *args, **options):
        said, calls = self._step(messages)
        for word in words(said):
            yield ChatGenerationChunk(message=AIMessageChunk(content=word))
        chunks = [{"name": n, "args": json.dumps(a), "id": id, "index": i} for i, (n, a, id) in enumerate(calls)]
        yield ChatGenerationChunk(message=AIMessageChunk(content="", tool_call_chunks=chunks, chunk_position="last"))


class CreateAgent(Harness):
    as_effect, as_tool, tool = map(staticmethod, (adapter.as_effect, adapter.as_tool, tool))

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

    def build(self):
        self.saver, self.model = InMemorySaver(), Scripted(messages=iter(()), harness=self)
        self.guard = self.coordinator and adapter.SagaMiddleware(self.coordinator, **self.options)
        self.tools = [it.model_copy(update={"return_direct": it.name in self.direct}) for it in self.tools]
        self.graph = self.compile()

    def compile(self):
        middleware = [self.guard] if self.guard else []
        if self.approve:
            middleware.append(HumanInTheLoopMiddleware(dict.fromkeys(self.approve, True)))
        answer = ToolStrategy(Report) if self.structured else None
        return create_agent(
            self.model, self.tools, middleware=middleware, checkpointer=self.saver, response_format=answer
        )

    def run(self, prompt, user):
        return self._run({"messages": [("user", prompt)]}, user)

    def go_on(self, paused, approved, user):
        self.build()
        storage, writes, blobs = pickle.loads(paused)
        self.saver.storage["chat"].update(storage)
        self.saver.writes.update(writes)
        self.saver.blobs.update(blobs)
        return self._run(Command(resume={"decisions": [{"type": "approve" if approved else "reject"}]}), user)

    def _run(self, given, user):
        reply, context = Reply(), {"user": user}
        if self.mode == "sync":
            self.graph.invoke(given, CONFIG, context=context)
        elif self.mode == "async":
            asyncio.run(self.graph.ainvoke(given, CONFIG, context=context))
        else:
            for message, _ in self.graph.stream(given, CONFIG, context=context, stream_mode="messages"):
                if isinstance(message, AIMessage) and message.text:
                    reply.streamed.append(str(message.text))
        state = self.graph.get_state(CONFIG)
        if state.interrupts:
            saver = self.saver
            reply.paused = pickle.dumps((dict(saver.storage["chat"]), dict(saver.writes), dict(saver.blobs)))
        else:
            reply.output = state.values.get("structured_response") or str(state.values["messages"][-1].text)
        return reply

    def history(self):
        """Every checkpoint, and not just the last."""
        return repr([state.values.get("messages") for state in self.graph.get_state_history(CONFIG)])


class PlainGraph(CreateAgent):
    def compile(self):
        guard = self.guard
        tools = [*self.tools, *(guard.tools if guard else ())]

        def call_model(state):
            return {"messages": [self.model.invoke(state["messages"])]}

        async def acall_model(state):
            return {"messages": [await self.model.ainvoke(state["messages"])]}

        def review(state):
            calls = [call for call in state["messages"][-1].tool_calls if call["name"] in self.approve]
            if calls and interrupt("May I?")["decisions"][0]["type"] == "reject":
                refusals = [ToolMessage("No.", tool_call_id=it["id"], status="error") for it in calls]
                return Command(goto="model", update={"messages": refusals})
            return Command(goto="tools")

        node = acall_model if self.mode == "async" else call_model
        wrappers = {"wrap_tool_call": guard.wrap_tool_call, "awrap_tool_call": guard.awrap_tool_call} if guard else {}
        builder = StateGraph(adapter.SagaState if guard else MessagesState)
        builder.add_node("model", guard.gate(node) if guard else node)
        builder.add_node("review", review)
        builder.add_node("tools", ToolNode(tools, **wrappers))
        builder.add_edge(START, "model").add_edge("tools", "model")
        builder.add_conditional_edges("model", tools_condition, {"tools": "review", "__end__": "__end__"})
        return builder.compile(checkpointer=self.saver)
