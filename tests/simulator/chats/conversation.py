"""The application's loop around a model: turns that finish, raise, pause, are cancelled, crash and are run again."""

import re
from itertools import count
from types import SimpleNamespace

from saga import SagaError
from saga._agents.turn import GIVE_UP, WITHDRAW, TurnState
from saga._turn import Turn

from ..process import Interrupt
from . import model
from .model import VOID, Memory, Move


class ModelError(Exception):
    """The model's provider fails in the middle of a turn."""


class Redelivered(Exception):
    """The application loses its place, between calls or with the answer in hand, and gets the message again."""


class Paused(Exception):
    pass


class SimulatedTurn:
    """The public `Turn`, with the simulator's driver in place of its own."""

    def __init__(self, process, chat, name, idle):
        self._process, self._handed = process, []
        runtime = SimpleNamespace(drivers=SimpleNamespace(run=self._handed.append))
        self.turn = Turn(runtime, TurnState(process, f"turn:{chat}/", name, {}, idle, False))

    def run(self, method, *args, **kwargs):
        getattr(self.turn, method)(*args, **kwargs)
        return self._process.drive(self._handed.pop(), caller=True)


class Conversation:
    def __init__(self, world, id, specs, resources):
        self.world, self.rng, self.id = world, world.rng, id
        self._specs, self._resources, self._call_ids = specs, resources, count()
        self._turns = iter(range(self.rng.choice((1, 1, 2) if world.crowded else (1, 2, 2, 2, 3))))
        self._idle = self.rng.choice((10.0, 30.0, 60.0))
        self._reads_news = self.rng.random() < 0.6
        self._earlier, self._asks = [], set()  # the writes that a later turn may repeat, and all that were made
        self.memory = Memory()
        self.innocent = set()  # the tags of calls that the model made knowing no secret
        self.process, self.over = None, False
        self._next_turn()

    # What the plain checks ask of a caller. A model has no branches and passes no results.

    def follows(self, record, other):
        return False

    def may_have_lost(self, tag):
        return False

    def passes_value(self, tag):
        return False

    # From one turn to the next.

    def _next_turn(self):
        self.process, number = None, next(self._turns, None)
        if number is None:
            self.over = True
            return
        self._name = f"{self.id}t{number}"
        self._script = model.script(self.rng, self._name, self._specs, self._resources, self._earlier)
        self.world.log("turn %s: %s", self._name, self._script)
        self._at_start, self.memory = self.memory, self.memory.for_a_new_turn()
        self._moves, self._retries, self._forgot, self._came_to_finish = list(self._script), 2, False, False
        self._launch(self.rng.choice((0.01, 0.3, 2.0, 10.0)))

    def _launch(self, delay):
        def launch():
            self.process = self.world.any_process()
            self.process.start(self._attend())

        self.process = None
        self.world.clock.after(delay, launch)

    def maybe_rerun(self, odds):
        """Run the turn again under its id, from its start or from a checkpoint, or go on to the user's next message."""
        if not (self._retries and self.rng.random() < odds):
            self.world.tally["turn given up"] += 1
            return self._end_turn()
        self._retries -= 1
        if self.rng.random() < 0.5:
            self.world.tally["turn run again from its start"] += 1
            self.memory, self._moves, self._forgot = self._at_start.for_a_new_turn(), list(self._script), True
        else:
            self.world.tally["turn run again from a checkpoint"] += 1
            for tag in [it for it in self.memory.asked if it.endswith(".reworded") and self.memory.told[it] == "lost"]:
                del self.memory.asked[tag]  # the checkpoint is from before the model thought of it
        self._launch(self.rng.choice((0.01, 0.1, 3.0, 18.0)))

    def _end_turn(self):
        """A later turn repeats no call whose outcome the application lost: it would rightly count as a new request."""
        unsure = [tag for tag, meant in self.memory.told.items() if meant == "lost" and self._came_to_finish]
        self._earlier[:] = [] if self._forgot else [it for it in self._earlier if it.tag not in unsure]
        self._next_turn()

    def _attend(self):
        world = self.world
        world.stir("%s runs the turn %s", self.process.name, self._name)
        turn = SimulatedTurn(self.process, self.id, self._name, self._idle)
        try:
            yield from self._turn(turn)
        except Paused:
            self._launch(self.rng.choice((0.1, 3.0, 25.0)))
        except Redelivered:
            self.maybe_rerun(1.0)
        except (SagaError, Interrupt, ModelError) as error:
            world.log("turn %s gets %s: %s", self._name, type(error).__name__, error)
            world.tally["turn cancelled"] += isinstance(error, Interrupt)
            try:
                if self.rng.random() < 0.6:  # an adapter has no `with` block
                    yield from turn.run("__exit__", type(error), error, None)
            except (SagaError, Interrupt) as again:
                world.log("turn %s ends with %s: %s", self._name, type(again).__name__, again)
            self.maybe_rerun(0.6)
        else:
            self._end_turn()

    # Within a turn.

    def _turn(self, turn):
        if self._reads_news:
            self._read((yield from turn.run("news")))
        while self._moves:
            yield from self._move(turn, self._moves[0])
            del self._moves[0]
            if turn.turn.stream("Working on it."):
                self.world.checks.on_streamed(self.memory)
            yield self.rng.choice((0.01, 0.01, 0.01, 0.3, 4.0))
            if (odds := self.rng.random()) < 0.08:
                raise ModelError if odds < 0.02 else Redelivered
        while (yield from self._answer(turn)):
            if self.memory.asked and self.rng.random() < 0.3:
                yield from self._move(turn, Move("repeat", (self.rng.choice(list(self.memory.asked.values())),)))
        if self.rng.random() < 0.08:
            self.world.tally["answer lost on its way"] += 1
            raise Redelivered

    def _answer(self, turn):
        """Say that all is done, whether or not it is. Returns whether the gate sent that back."""
        claims = [spec.name for spec in self._specs if not spec.read_only and self.rng.random() < 0.15]
        self._came_to_finish = True
        answer = yield from turn.run("finish", "All done.", claims=claims)
        self.world.stir("gate of %s, with the claims %s: %r", self._name, claims, answer.feedback or answer.text)
        self._read(answer.feedback)
        self.world.checks.on_answer(self, answer, claims)
        return answer.feedback is not None

    def _move(self, turn, move):
        memory = self.memory
        if move.verb == "pause":
            self._moves.remove(move)
            self.world.tally["pause"] += 1
            yield from turn.run("pause", 20.0)
            raise Paused
        ask = move.asks[0]
        told = memory.told.get(ask.tag)
        if move.verb in ("call", "repeat"):
            yield from self._side_by_side(turn, [it for it in move.asks if self._would_call(it)])
        elif move.verb == "replay" and ask.tag in memory.ids and (told not in VOID or self._would_call(ask)):
            self.world.tally["call replayed under its id"] += 1
            yield from self._call(turn, ask, memory.ids[ask.tag])
        elif move.verb == "withdraw" and told == "staged" and ask.tag in memory.staged:
            yield from self._withdraw(turn, ask)
        elif move.verb == "give up":
            yield from self._give_up(turn, ask)
        elif move.verb == "garble":
            result = yield from self._invoke(turn, ask.spec.name, '{"tag": ', self._new_id())
            self.world.checks.require(result.operation is None, "told", "a garbled call became an operation")
            yield from self._side_by_side(turn, [ask] if self._would_call(ask) else [])

    def _would_call(self, ask):
        """It repeats anything, but what it was told has happened, and has not since been undone.

        A call that never returned is made again, as from a checkpoint: the turn's next object cannot know of it.
        """
        if ask.spec.read_only or ask.tag not in self.memory.done:
            return True
        return self.memory.told[ask.tag] in ("undone", "lost") and not self.world.checks.stands(ask.tag)

    def _side_by_side(self, turn, asks):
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
        elif told == "unknown" and odds < 0.5 and not ask.spec.keyed:
            yield from self._reword(turn, ask)
        elif told == "staged" and odds < 0.1 and ask.tag in self.memory.staged:
            yield from self._withdraw(turn, ask)

    def _new_id(self):
        return f"call_{next(self._call_ids)}"

    def _invoke(self, turn, name, arguments, call_id):
        self.world.log("model of %s calls %s(%s) as %s", self._name, name, arguments, call_id)
        result = yield from turn.run("invoke", name, arguments, call_id)
        key = result.operation and result.operation.key
        self.world.stir("model of %s is told of %s: %s %s: %r", self._name, call_id, key, result.state, result.text)
        return result

    def _call(self, turn, ask, call_id):
        memory, tag, before = self.memory, ask.tag, self.memory.told.get(ask.tag)
        self._asks.add(ask)
        if not memory.knows_secret:
            self.innocent.add(tag)
        if not ask.spec.read_only:
            self.world.tally["repeat of a call of an earlier turn"] += bool(before) and tag not in memory.asked
            memory.asked[tag], memory.ids[tag], memory.told[tag] = ask, call_id, "lost"
        result = yield from self._invoke(turn, ask.spec.name, {"tag": tag, "resources": ask.resources}, call_id)
        if self.world.policy.is_secret(ask.spec.name) and (result.state == "confirmed" or "Preview:" in result.text):
            memory.knows_secret = True
        if not ask.spec.read_only:
            self.world.checks.on_result(ask, result)
            memory.hear(tag, model.meaning_of(result))
            if named := re.search(r'call="(.*?)"', result.text):
                memory.staged[tag] = named[1], result.operation.key
        if re.search("That one: (This repeats an earlier call, which is done|.*result of|Only part)", result.text):
            self._one_is_done(ask)
        self._read(result.text)
        return result

    def _one_is_done(self, refused):
        """An earlier call of this effect has happened. The model is not told which, so it repeats none."""
        memory, spec = self.memory, refused.spec
        memory.knows_secret |= self.world.policy.is_secret(spec.name)
        memory.done.update(it.tag for it in self._asks if it.spec is spec and it != refused and it.tag in memory.told)

    def _read(self, text):
        for effect, tag, words in model.news_in(text):
            self.world.checks.on_news(effect, tag, words)
            self.memory.hear(tag, model.meaning(words))
            self.memory.knows_secret |= "Result:" in words and self.world.policy.is_secret(effect)

    def _reword(self, turn, ask):
        self.world.tally["call reworded"] += 1
        reworded = ask._replace(tag=f"{ask.tag}.reworded")
        if self._would_call(reworded) and reworded.tag not in self.memory.told:
            result = yield from self._call(turn, reworded, self._new_id())
            self.world.checks.on_reworded(ask, result)

    def _withdraw(self, turn, ask):
        name, key = self.memory.staged.pop(ask.tag)
        self.world.checks.counted_on.pop(key, None)
        self.memory.told[ask.tag] = "lost"
        del self.memory.asked[ask.tag]
        result = yield from self._invoke(turn, WITHDRAW, {"call": name}, self._new_id())
        if result.state == "confirmed":
            self.world.checks.on_withdrawn(key)
            self.memory.hear(ask.tag, "withdrawn")

    def _give_up(self, turn, ask):
        self.world.checks.given_up.add((self.id, ask.spec.name))
        result = yield from self._invoke(turn, GIVE_UP, {"tool": ask.spec.name}, self._new_id())
        self.world.tally["failed call given up"] += result.state == "confirmed"
