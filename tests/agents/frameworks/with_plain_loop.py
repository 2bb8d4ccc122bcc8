"""An agent loop with no framework, written as the agents guide says. Its tools are plain functions."""

import asyncio
import inspect
import json
import pickle
from contextlib import nullcontext
from uuid import uuid4

from pydantic import validate_call

import saga
from saga.integrations import Withheld

from . import HAND_OFF, SUB_AGENT, Harness, Reply, Report, Request, ToolResult, words

UNDECLARED = ("weather", SUB_AGENT)  # the loop runs these itself, and gives every other name to the turn


class NoTurn:
    """What the same loop does without us."""

    def __init__(self, functions):
        self.functions = functions

    def tools(self, format):
        return [{"name": name} for name in self.functions if name not in UNDECLARED]

    def news(self):
        return None

    def invoke(self, name, arguments, call_id):
        value = validate_call(self.functions[name])(**json.loads(arguments))
        text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)
        return saga.Result("confirmed", "Done." if value is None else text, value)

    def stream(self, text):
        return text

    def finish(self, text, claims):
        return saga.Answer(text)

    def pause(self):
        pass


class PlainLoop(Harness):
    """The loop is written once, as a coroutine. In the sync and streamed modes it never suspends."""

    @staticmethod
    def tool(function):
        return function

    @staticmethod
    def as_effect(function, **contract):
        return saga.effect(function, **contract)

    @staticmethod
    def as_effects(functions, **options):
        return saga.as_effects(functions, **options)

    as_tool = tool

    @staticmethod
    def user_of(user):
        return user

    @property
    def is_async(self):
        return self.mode == "async"

    def build(self):
        self.functions, self.messages = {tool.__name__: tool for tool in self.tools}, []
        self.claims = self.options.get("claims")

    def run(self, prompt, user, id):
        self.messages.append(("user", prompt))
        return self._drive(self._serve(self.messages, id or uuid4().hex, user))

    def go_on(self, paused, approved, user):
        self.messages, id, calls = pickle.loads(paused)
        return self._drive(self._serve(self.messages, id, user, calls))

    def consult(self, request):
        return self._drive(self.aconsult(request))

    async def aconsult(self, request):
        return (await self._serve([("user", request)], None, "ada")).output

    def history(self):
        return repr(self.messages)

    def _drive(self, coroutine):
        if self.is_async:
            return asyncio.run(coroutine)
        try:
            coroutine.send(None)
        except StopIteration as stop:
            return stop.value
        raise AssertionError("the sync loop awaited something")

    async def _do(self, turn, method, *args, **options):
        if self.is_async and self.coordinator:
            return await getattr(turn, f"a{method}")(*args, **options)
        return getattr(turn, method)(*args, **options)

    def _open(self, id, user):
        if not self.coordinator:
            return nullcontext(NoTurn(self.functions))
        options = {name: value for name, value in self.options.items() if name != "claims"}
        options |= {name: options[name](user) for name in ("scope", "actor") if name in options}
        return self.coordinator.turn(options.pop("conversation", self.chat), id, **options)

    async def _serve(self, messages, id, user, approved=()):
        """To hand off, an agent pauses the turn, and the next one opens it by its id."""
        reply = Reply()
        while reply.output is None and reply.paused is None:
            if self.is_async:
                async with self._open(id, user) as turn:
                    await self._loop(turn, messages, id, reply, approved)
            else:
                with self._open(id, user) as turn:
                    await self._loop(turn, messages, id, reply, approved)
            approved = ()
        return reply

    async def _loop(self, turn, messages, id, reply, approved):
        if news := await self._do(turn, "news"):
            messages.append(("user", news))
        await self._call(turn, messages, approved)
        while True:
            said, calls = self.next_step(self._request(turn, messages))
            is_report = isinstance(said, Report)
            if self.mode == "stream" and not is_report:
                reply.streamed += filter(None, map(turn.stream, words(said)))
            if any(name in self.approve for name, _, _ in calls):
                reply.paused = pickle.dumps((messages, id, calls))
                return await self._do(turn, "pause")
            if [name for name, _, _ in calls] == [HAND_OFF]:
                return await self._do(turn, "pause")
            if calls:
                await self._call(turn, messages, calls)
                continue
            claims = self.claims(said) if self.claims and is_report else None
            answer = self.answer = await self._do(turn, "finish", "" if is_report else said, claims=claims)
            if answer.feedback is not None:
                messages.append(("user", answer.feedback))
                continue
            if is_report and answer.statement is not None:
                raise Withheld.of(answer, said)
            reply.output = said if is_report else answer.text
            reply.streamed += [answer.rest] if self.mode == "stream" and answer.rest else []
            return messages.append(("assistant", reply.output))

    async def _call(self, turn, messages, calls):
        for name, arguments, call_id in calls:
            if name in UNDECLARED:
                text = self.functions[name](**arguments)
                messages.append(("tool", ToolResult(await text if inspect.isawaitable(text) else text, False)))
            else:
                sent = arguments if isinstance(arguments, str) else json.dumps(arguments)
                result = await self._do(turn, "invoke", name, sent, call_id)
                messages.append(("tool", ToolResult(result.text, result.state == "failed")))

    def _request(self, turn, messages):
        names = [
            *(name for name in self.functions if name in UNDECLARED),
            *(t["name"] for t in turn.tools("anthropic")),
        ]
        prompt = "\n".join(content.text if role == "tool" else str(content) for role, content in messages)
        return Request(prompt, dict.fromkeys(names), [content for role, content in messages if role == "tool"])
