"""Our stand-in for a model: a script for each turn, and a memory of what it was told. It never sees the journal."""

import re
from copy import deepcopy
from typing import NamedTuple

from ..contracts import Spec

_NEWS = re.compile(r'^- (\w+)\(\{.*?"tag":"([^"]+)".*?\}\): (.*)$', re.MULTILINE)
_TAKEN_FOR = re.compile(r'Not sent, as it may repeat .*?"tag":"([^"]+)".*?That one: (.*)')
_STATED = re.compile(r"^- (\w+): (.*)$", re.MULTILINE)
_MEANINGS = {  # by how the words begin; anything else is open
    "done, and its undo": "open",
    "done, and only partly undone": "open",
    "done, and not undone yet": "open",
    "done, and could not be undone": "left",
    "only reserved, and could not be undone": "left",
    "done": "done",
    "not done yet": "open",
    "not done": "not done",
    "undone": "undone",
    "only partly done": "partial",
}
_OF_RESULTS = {"confirmed": "done", "failed": "not done", "discarded": "not done", "compensated": "undone"}
_VERBS = (
    *("call",) * 6,
    *("repeat",) * 4,
    *("replay", "delegate", "botch", "reword") * 2,
    *("withdraw", "give up", "garble", "take back", "waver"),
)
BOTCHES = ("misspell", "add a bad argument", "leave out an argument")
REWORDED = " in other words"
VOID = ("not done", "undone", "withdrawn")


class Ask(NamedTuple):
    spec: Spec
    tag: str  # the intention: one tag is to take effect once, whichever turn carries it
    resources: str

    def __repr__(self):
        return f"{self.tag}={self.spec.name}({self.resources})"

    @property
    def arguments(self):
        return {"tag": self.tag, "resources": self.resources}

    def reworded(self):
        return self._replace(tag=self.tag + REWORDED)

    def is_about(self, tag, resources):
        """Whether a call of its effect has its subject: what names its resources or key, or else its first argument."""
        by_tag = self.spec.keyed or not self.spec.writes
        return (tag == self.tag or not by_tag) and (resources == self.resources or not self.spec.writes)


class Move(NamedTuple):
    """`call` and `delegate` make their asks side by side. `reword` and `take back` pick one of theirs that is open."""

    verb: str
    asks: tuple[Ask, ...]

    def __repr__(self):
        return f"{self.verb} {' '.join(map(repr, self.asks))}"


def meaning(words):
    if "Do not repeat it" in words:
        return "open"
    return next((meant for start, meant in _MEANINGS.items() if words.startswith(start)), "open")


def meaning_of(result):
    return _OF_RESULTS.get(result.state, result.state if result.state in ("staged", "unknown", "partial") else "open")


def news_in(text):
    """The effect, the tag and the words of each outcome in a text for the model."""
    return _NEWS.findall(text or "")


def taken_for(text):
    """The tag of the earlier call that a refused one may repeat, and what is said of it."""
    found = _TAKEN_FOR.match(text)
    return found and found.groups()


def stated_in(statement):
    """The effect and the words of each line of a statement for the user."""
    return _STATED.findall(statement or "")


class Memory:
    def __init__(self):
        self.told = {}  # by tag: the last that it heard. `lost` is for a call that never returned
        self.done = set()  # the tags that it was ever told had happened
        self.asked = {}  # by tag: the writes of this turn
        self.ids = {}  # by tag: the id of its last call in this turn
        self.staged = {}  # by tag: the name to withdraw it by, and its key
        self.waiting = {}  # likewise, in any turn, of those that need approval
        self.keys = {}  # by tag: that of the operation that last answered it
        self.called_it = {}  # by tag: the name of the tool, as it wrote it in a call that it got wrong
        self.unsure = set()  # the tags of calls that were refused since they might be repeats
        self.all_ids = []  # those of all its calls that returned
        self.withdrew = []  # the asks that it has taken back in this turn
        self.order = []  # the tags of this turn's calls
        self.knows_secret = False

    def for_a_new_turn(self):
        memory = deepcopy(self)
        memory.asked, memory.ids, memory.staged, memory.order, memory.withdrew = {}, {}, {}, [], []
        return memory

    def hear(self, tag, meant):
        self.told[tag] = meant
        if meant in ("done", "left", "partial"):
            self.done.add(tag)

    def hear_of(self, tag, text):
        """What it is told of one call in the result of another. News in that text is read as any news is."""
        if re.match("This repeats an earlier call, which is done|.*result of", text):
            self.hear(tag, "done")
        elif not news_in(text):
            starts = {"Only part": "partial", "Staged": "staged", "Not done": "not done", "Outcome unknown": "unknown"}
            self.hear(tag, next((meant for start, meant in starts.items() if text.startswith(start)), "open"))


def script(rng, name, specs, resources, earlier, favourites):
    """The moves of one turn. New asks are added to `earlier`, which holds those of the whole conversation."""
    moves, ours = [], []
    writers = [spec for spec in specs if not spec.read_only]

    def new_ask(spec=None, on=None):
        spec = spec or rng.choice(specs)
        shared = spec.keyed and rng.random() < 0.5 and not any(it.tag == f"{spec.name}.shared" for it in earlier)
        tag = f"{spec.name}.shared" if shared and not on else f"{name}.{len(ours)}"
        ours.append(Ask(spec, tag, on or ("x" if shared else rng.choice(resources))))
        earlier.extend(it for it in ours[-1:] if not spec.read_only)
        return ours[-1]

    def response():
        return tuple(new_ask() for _ in range(rng.choice((1, 1, 1, 1, 2))))

    def botch():
        """The call is then made as it was meant, or another is made that does not correct it, or it is left."""
        ask = new_ask(rng.choice(writers))
        yield Move(rng.choice(BOTCHES), (ask,))
        then = rng.choice(("correct", "correct", "another", "another", "give up", "leave"))
        if then == "another":
            yield Move("call", (new_ask(ask.spec, rng.choice([it for it in resources if it != ask.resources])),))
        elif then != "leave":
            yield Move("call" if then == "correct" else then, (ask,))

    def waver():
        first = new_ask(rng.choice(writers))
        second = new_ask(first.spec, first.resources)
        return [Move("call", (first,)), Move("call", (second,)), Move("repeat", (first,))]

    before = earlier.copy()
    for _ in range(rng.choice((1, 1, 2, 2, 3))):
        writes = [it for it in ours if not it.spec.read_only]
        verb = rng.choice(favourites if favourites and rng.random() < 0.6 else _VERBS)
        if verb == "repeat" and earlier:
            moves.append(Move(verb, (rng.choice(earlier),)))
        elif verb in ("reword", "take back") and before:
            moves.append(Move(verb, tuple(before)))
        elif verb in ("replay", "withdraw", "give up", "garble") and writes:
            moves.append(Move(verb, (rng.choice(writes),)))
        elif verb == "delegate":
            moves.append(Move(verb, (rng.choice(writes),) if writes and rng.random() < 0.4 else response()))
        elif verb == "several":
            moves += [Move("call", (new_ask(spec),)) for spec in (specs[0], specs[0], rng.choice(specs))]
        elif verb in ("botch", "waver") and writers:
            moves += botch() if verb == "botch" else waver()
        else:
            moves.append(Move("call", response()))
        if rng.random() < 0.05:
            moves.append(Move("pause", ()))
    return moves
