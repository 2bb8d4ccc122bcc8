"""The application's loop around a model: turns that finish, raise, pause, are cancelled, crash and are run again."""

import weakref
from contextlib import suppress
from types import SimpleNamespace

from saga import SagaError
from saga._agents import nesting
from saga._agents.turn import TurnState
from saga._engine.core.variables import setting
from saga._turn import Turn, placed

from ..process import Interrupt
from . import model
from .agent import Agent, ModelError
from .model import REWORDED, Move


class Redelivered(Exception):
    """The application loses its place, between calls or with the answer in hand, and gets the message again."""


class Paused(Exception):
    pass


class SimulatedTurn:
    """The public `Turn`, with the simulator's driver in place of its own."""

    def __init__(self, process, state):
        self._process, self._handed, self.state = process, [], state
        runtime = SimpleNamespace(drivers=SimpleNamespace(run=self._handed.append))
        self.turn = Turn(runtime, state)

    def of_a_sub_agent(self):
        """A turn with ids of its own, begun in a tool of this one that is not declared."""
        own = TurnState(self._process, self.state.sagas.chat, "sub", {}, self.state.sagas.idle, False)
        with setting(nesting.serving, nesting.Serving(weakref.ref(self.state), None)):
            return SimulatedTurn(self._process, placed(own, has_id=True, any_chat=False))

    def run(self, method, *args, **kwargs):
        getattr(self.turn, method)(*args, **kwargs)
        sagas, tally = self.state.turn.sagas, self._process.world.tally
        before = sagas._kept
        result = yield from self._process.drive(self._handed.pop(), caller=True)
        if method == "invoke" and before and sagas._kept:
            tally["call on a kept saga" if sagas._kept is before else "call after its kept saga was taken"] += 1
        return result


class Conversation(Agent):
    def __init__(self, world, id, specs, resources):
        super().__init__(world, id)
        self._specs, self._resources = specs, resources
        turns = self.rng.choice((1, 1, 2) if world.crowded else (1, 2, 2, 2, 3))
        self._turns = iter(range(max(turns, world.theme.fewest_turns)))
        self.atomic = self.rng.random() >= world.theme.alone
        self._idle = self.rng.choice((10.0, 30.0, 60.0))
        self._reads_news = self.rng.random() < 0.6
        self._has_an_adapter = self.rng.random() < 0.4  # which tells the turn what the model remembers
        self._earlier = []  # the writes that a later turn may repeat
        self.over = False
        self._next_turn()

    # What the plain checks ask of a caller. A model has no branches and passes no results.

    def follows(self, record, other):
        return False

    def may_have_lost(self, tag):
        return False

    def passes_value(self, tag):
        return False

    def is_seen_to_know(self, ask):
        """Otherwise the turn cannot tell a change of mind from the first call of a model that has started again."""
        return self._has_an_adapter or any(it == ask for it, _ in self._results)

    # From one turn to the next.

    def _next_turn(self):
        self.process, number = None, next(self._turns, None)
        if number is None:
            self.over = True
            return
        self._name, self._has_paused = f"{self.id}t{number}", False
        favourites = self.world.theme.favourites
        self._script = model.script(self.rng, self._name, self._specs, self._resources, self._earlier, favourites)
        self.world.log("turn %s, atomic=%s: %s", self._name, self.atomic, self._script)
        self.world.tally["turn of writes that stand alone"] += not self.atomic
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
            is_seen_to_start = self._has_an_adapter or (self._reads_news and not self._has_paused)
            if is_seen_to_start and self.rng.random() < 0.5:
                self._moves = [Move("call again", it.asks) if it.verb == "call" else it for it in self._moves]
            if not (is_seen_to_start or self._retries):  # refused in the last run, it would look like insisting
                self._moves = [it for it in self._moves if it.verb != "reword"]
        else:
            self.world.tally["turn run again from a checkpoint"] += 1
            for tag in [it for it in self.memory.asked if it.endswith(REWORDED) and self.memory.told[it] == "lost"]:
                del self.memory.asked[tag]  # the checkpoint is from before the model thought of it
        self._launch(self.rng.choice((0.01, 0.1, 3.0, 18.0)))

    def _end_turn(self):
        """A later turn repeats no call whose outcome the application lost: it would rightly count as a new request."""
        unsure = [tag for tag, meant in self.memory.told.items() if meant == "lost" and self._came_to_finish]
        self._earlier[:] = [] if self._forgot else [it for it in self._earlier if it.tag not in unsure]
        self._next_turn()

    def _new_state(self, process):
        options = {} if self.atomic else {"alone": True}
        return TurnState(process, f"turn:{self.id}/", self._name, options, self._idle, False)

    def _rival(self):
        """Another replica takes the turn's saga and suspends it again, whatever the turn is doing just then."""
        process = self.world.any_process()
        state = self._new_state(process)

        def visit():
            with suppress(SagaError):
                yield from state.sagas.reload()
                self.world.tally["rival replica"] += state.sagas.undecided is not None
                yield from state.linger(self._idle)

        def later():
            yield self.rng.choice((0.0, 0.005, 0.02, 0.2))
            yield from process.background(visit())

        self.world.stir("%s comes to the turn %s too", process.name, self._name)
        process.start(later())

    def _attend(self):
        world = self.world
        world.stir("%s runs the turn %s", self.process.name, self._name)
        self._results = []
        turn = SimulatedTurn(self.process, self._new_state(self.process))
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
        if self._has_an_adapter:
            turn.state.remember(self.memory.all_ids)
        if self._reads_news:
            self._read((yield from turn.run("news")))
        while self._moves:
            if self._moves[0].verb == "pause":
                yield from self._pause(turn)
            if self.rng.random() < 0.15:
                self._rival()
            yield from self._move(turn, self._moves[0])
            del self._moves[0]
            if turn.turn.stream("Working on it."):
                self.world.checks.on_streamed(self.memory)
            yield self.rng.choice((0.01, 0.01, 0.01, 0.3, 4.0))
            if (odds := self.rng.random()) < 0.08:
                raise ModelError if odds < 0.02 else Redelivered
        while (yield from self._answer(turn)):
            asked = list(self.memory.asked.values())
            refused = [it for it in asked if self.memory.told[it.tag] == "not done"]
            if refused and self.rng.random() < 0.4:
                yield from self._give_up(turn, self.rng.choice(refused))
            elif asked and self.rng.random() < 0.3:
                yield from self._move(turn, Move("echo", (self.rng.choice(asked),)))
        if self.rng.random() < 0.08:
            self.world.tally["answer lost on its way"] += 1
            raise Redelivered

    def _pause(self, turn):
        del self._moves[0]
        self._has_paused = True
        self.world.tally["pause"] += 1
        yield from turn.run("pause", 20.0)
        raise Paused

    def _answer(self, turn):
        """Say that all is done, whether or not it is. Returns whether the gate sent that back."""
        claims = [spec.name for spec in self._specs if not spec.read_only and self.rng.random() < 0.15]
        self._came_to_finish = True
        answer = yield from turn.run("finish", "All done.", claims=claims)
        self.world.stir("gate of %s, with the claims %s: %r", self._name, claims, answer.feedback or answer.text)
        self.world.checks.on_answer(self, answer, claims)
        self._read(answer.feedback)
        return answer.feedback is not None
