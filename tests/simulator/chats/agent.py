"""A model's moves within a turn: its calls, its mistakes, its changes of mind, and the sub-agents that it calls on."""

import re
from itertools import count

from saga._agents.turn import GIVE_UP, WITHDRAW

from ..process import Interrupt
from . import model
from .model import BOTCHES, VOID, Memory


class ModelError(Exception):
    """The model's provider fails in the middle of a turn."""


class Agent:
    def __init__(self, world, id):
        self.world, self.rng, self.id = world, world.rng, id
        self.memory, self.process, self._name = Memory(), None, ""
        self.innocent = set()  # the tags of calls that the model made knowing no secret
        self._call_ids = count()
        self._results = []  # of each write that this object of the turn has answered, with its ask

    @property
    def prefix(self):
        """How the ids of this turn's sagas start."""
        return f"turn:{self.id}/{self._name}/"

    def _move(self, turn, move):
        memory, ask = self.memory, move.asks[0]
        told = memory.told.get(ask.tag)
        if move.verb in ("call", "repeat"):
            yield from self._side_by_side(turn, move.asks)
        elif move.verb == "call again":
            yield from self._in_other_words(turn, move.asks)
        elif move.verb == "echo":
            yield from self._echo(turn, ask)
        elif move.verb == "delegate":
            yield from self._delegate(turn, move.asks)
        elif move.verb == "replay" and ask.tag in memory.ids and (told not in VOID or self._would_call(ask)):
            self.world.tally["call replayed under its id"] += 1
            yield from self._call(turn, ask, memory.ids[ask.tag])
        elif move.verb == "withdraw" and told == "staged" and ask.tag in memory.staged:
            yield from self._withdraw(turn, ask, *memory.staged[ask.tag])
        elif move.verb == "take back":
            for waiting in [it for it in move.asks if it.tag in memory.waiting and memory.told[it.tag] == "staged"][
                -1:
            ]:
                yield from self._withdraw(turn, waiting, *memory.waiting[waiting.tag])
        elif move.verb == "reword":
            earlier = (it for it in move.asks if it.tag not in memory.asked)
            for unsettled in [it for it in earlier if memory.told.get(it.tag) in ("unknown", "open", "staged")][-1:]:
                yield from self._reword(turn, unsettled, "in a later turn")
        elif move.verb == "give up":
            yield from self._give_up(turn, ask)
        elif move.verb == "garble":
            yield from self._spoil(turn, ask.spec.name, '{"tag": ')
            yield from self._side_by_side(turn, [ask])
        elif move.verb in BOTCHES and told is None:
            yield from self._botch(turn, ask, move.verb)

    def _would_call(self, ask):
        """It repeats anything, but what it was told has happened, and has not since been undone.

        A call that never returned is made again, as from a checkpoint: the turn's next object cannot know of it.
        """
        if ask.spec.read_only or ask.tag not in self.memory.done:
            return True
        return self.memory.told[ask.tag] in ("undone", "lost") and not self.world.checks.stands(ask.tag)

    def _side_by_side(self, turn, asks):
        asks = [it for it in asks if self._would_call(it)]
        self.world.tally["calls side by side"] += len(asks) > 1
        yield from self.process.side_by_side([self._insist(turn, ask) for ask in asks])

    def _insist(self, turn, ask):
        """A call that a timeout cancels may be made again in the same turn, and the model may react to its result."""
        try:
            yield from self._call(turn, ask, self._new_id())
        except Interrupt:
            if self.rng.random() < 0.5:
                raise
            self.world.tally["cancelled call made again"] += 1
            yield from self._call(turn, ask, self._new_id())
        told, odds = self.memory.told.get(ask.tag), self.rng.random()
        if told == "not done" and odds < 0.3:
            yield from self._give_up(turn, ask)
        elif told == "unknown" and odds < 0.5:
            yield from self._reword(turn, ask, "at once")
        elif told == "staged" and odds < 0.1 and ask.tag in self.memory.staged:
            yield from self._withdraw(turn, ask, *self.memory.staged[ask.tag])

    def _echo(self, turn, ask):
        """Told to answer again, it repeats a call, even one that it has just been told is done."""
        if self.memory.told[ask.tag] == "done":
            self.world.tally["confirmed call repeated after feedback"] += 1
            yield from self._call(turn, ask, self._new_id())
        else:
            yield from self._side_by_side(turn, [ask])

    def _new_id(self):
        return f"call_{next(self._call_ids)}"

    def _invoke(self, turn, name, arguments, call_id):
        self.world.log("model of %s calls %s(%s) as %s", self._name, name, arguments, call_id)
        result = yield from turn.run("invoke", name, arguments, call_id)
        key = result.operation and result.operation.key
        self.world.stir("model of %s is told of %s: %s %s: %r", self._name, call_id, key, result.state, result.text)
        self.memory.all_ids.append(call_id)
        return result

    def _call(self, turn, ask, call_id):
        memory, tag, before = self.memory, ask.tag, self.memory.told.get(ask.tag)
        if not memory.knows_secret:
            self.innocent.add(tag)
        if not ask.spec.read_only:
            self.world.tally["repeat of a call of an earlier turn"] += bool(before) and tag not in memory.asked
            is_a_change_of_mind = self.world.checks.on_call(self, ask, is_a_replay=memory.ids.get(tag) == call_id)
            memory.asked[tag], memory.ids[tag], memory.told[tag] = ask, call_id, "lost"
            memory.order.append(tag)
        result = yield from self._invoke(turn, ask.spec.name, ask.arguments, call_id)
        if self.world.policy.is_secret(ask.spec.name) and (result.state == "confirmed" or "Preview:" in result.text):
            memory.knows_secret = True
        if not ask.spec.read_only:
            self.world.checks.on_result(self, ask, result, is_a_change_of_mind)
            self._hear(ask, result)
        self._read(result.text)
        return result

    def _hear(self, ask, result):
        memory = self.memory
        memory.hear(ask.tag, model.meaning_of(result))
        self._results.append((ask, result))
        if result.operation:
            memory.keys[ask.tag] = result.operation.key
            if named := re.search(r'call="(.*?)"', result.text):
                memory.staged[ask.tag] = named[1], result.operation.key
            if named and "needs a person's approval" in result.text:
                memory.waiting[ask.tag] = memory.staged[ask.tag]
        elif found := model.taken_for(result.text):
            memory.knows_secret |= self.world.policy.is_secret(ask.spec.name) and "result of" in found[1]
            memory.hear_of(*found)
            memory.unsure.add(ask.tag)

    def _read(self, text):
        for effect, tag, words in model.news_in(text):
            self.world.checks.on_news(effect, tag, words)
            self.memory.hear(tag, model.meaning(words))
            self.memory.knows_secret |= "Result:" in words and self.world.policy.is_secret(effect)

    # Mistakes.

    def _spoil(self, turn, name, arguments):
        result = yield from self._invoke(turn, name, arguments, self._new_id())
        self.world.checks.require(result.operation is None, "told", "an invalid call became an operation")

    def _botch(self, turn, ask, how):
        self.world.tally["misspelt call" if how == "misspell" else "invalid call"] += 1
        name = ask.spec.name.replace("ff", "f") if how == "misspell" else ask.spec.name
        spoilt = {"add a bad argument": ask.arguments | {"needs": 7}, "leave out an argument": {"tag": ask.tag}}
        yield from self._spoil(turn, name, spoilt.get(how, ask.arguments))
        self.memory.asked[ask.tag], self.memory.called_it[ask.tag] = ask, name
        self.memory.hear(ask.tag, "not done")
        self.world.checks.on_botched(self, ask)

    def _reword(self, turn, ask, when):
        """A business key is the application's word that two calls differ, so a model rewords no call that has one."""
        if not (ask.spec.keyed or ask.reworded().tag in self.memory.told):
            originals = self.world.checks.originals(self, ask, when)
            result = yield from self._call(turn, ask.reworded(), self._new_id())
            self.world.checks.on_reworded(originals, result, when)

    def _in_other_words(self, turn, asks):
        """A turn that is run again asks for the same things, in whatever words come to the model this time."""
        for ask in asks:
            if ask.spec.read_only or ask.spec.keyed or ask.tag in self.memory.told:
                yield from self._side_by_side(turn, [ask])
            else:
                yield from self._reword(turn, ask, "in a turn that is run again")

    # Changes of mind.

    def _withdraw(self, turn, ask, name, key):
        memory, is_of_this_turn = self.memory, ask.tag in self.memory.asked
        for by_tag in (memory.staged, memory.waiting, memory.asked):
            by_tag.pop(ask.tag, None)
        memory.told[ask.tag] = "lost"
        self.world.checks.on_withdrawing(key)
        result = yield from self._invoke(turn, WITHDRAW, {"call": name}, self._new_id())
        if result.state == "confirmed":
            self.world.tally["call of an earlier turn withdrawn"] += not is_of_this_turn
            self.world.checks.on_withdrawn(key)
            memory.hear(ask.tag, "withdrawn")
            memory.withdrew.append(ask)
        self._read(result.text)

    def _give_up(self, turn, ask):
        self.world.checks.on_giving_up(self, ask)
        name = self.memory.called_it.get(ask.tag, ask.spec.name)
        result = yield from self._invoke(turn, GIVE_UP, {"tool": name}, self._new_id())
        self.world.tally["failed call given up"] += result.state == "confirmed"
        self._read(result.text)

    # Sub-agents. One shares its supervisor's memory, as if it reported all that it heard.

    def _delegate(self, turn, asks):
        sub, checks, since = turn.of_a_sub_agent(), self.world.checks, len(self._results)
        self.world.stir("model of %s calls on a sub-agent", self._name)
        checks.require((yield from sub.run("news")) is None, "sub-agent", "it was given the news")
        yield from self._side_by_side(sub, asks)
        results = self._results[since:]
        if self.rng.random() < 0.2:
            self.world.stir("the sub-agent of %s raises", self._name)
            plans = checks.open_plans(self) if results and self.atomic else []
            yield from sub.run("__exit__", ModelError, ModelError(), None)
            checks.on_sub_agent_raised(plans)
        else:
            plans = checks.open_plans(self)
            answer = yield from sub.run("finish", "Done, as asked.")
            self.world.stir("the sub-agent of %s answers %r", self._name, answer.feedback or answer.text)
            checks.on_sub_answer(plans, results, answer)
