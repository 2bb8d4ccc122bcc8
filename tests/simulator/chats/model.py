"""Our stand-in for a model: a script for each turn, and a memory of what it was told. It never sees the journal."""

import re
from copy import deepcopy
from typing import NamedTuple

from ..contracts import Spec

_NEWS = re.compile(r'^- (\w+)\(\{.*?"tag":"([^"]+)".*?\}\): (.*)$', re.MULTILINE)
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
VOID = ("not done", "undone", "withdrawn")


class Ask(NamedTuple):
    spec: Spec
    tag: str  # the intention: one tag is to take effect once, whichever turn carries it
    resources: str

    def __repr__(self):
        return f"{self.tag}={self.spec.name}({self.resources})"


class Move(NamedTuple):
    """`call` has several asks if they are made side by side. The other verbs are about one that was made before."""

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
        self.knows_secret = False

    def for_a_new_turn(self):
        memory = deepcopy(self)
        memory.asked, memory.ids, memory.staged = {}, {}, {}
        return memory

    def hear(self, tag, meant):
        self.told[tag] = meant
        if meant in ("done", "left", "partial"):
            self.done.add(tag)


def script(rng, name, specs, resources, earlier):
    """The moves of one turn. New asks are added to `earlier`, which holds those of the whole conversation."""
    moves, ours = [], []

    def new_ask():
        spec = rng.choice(specs)
        shared = spec.keyed and rng.random() < 0.5 and not any(it.tag == f"{spec.name}.shared" for it in earlier)
        tag = f"{spec.name}.shared" if shared else f"{name}.{len(ours)}"
        ours.append(Ask(spec, tag, "x" if shared else rng.choice(resources)))
        earlier.extend(it for it in ours[-1:] if not spec.read_only)
        return ours[-1]

    for _ in range(rng.choice((1, 1, 2, 2, 3))):
        writes = [it for it in ours if not it.spec.read_only]
        verb = rng.choice(("call",) * 5 + ("repeat",) * 4 + ("replay", "replay", "withdraw", "give up", "garble"))
        if verb == "repeat" and earlier:
            moves.append(Move(verb, (rng.choice(earlier),)))
        elif verb not in ("call", "repeat") and writes:
            moves.append(Move(verb, (rng.choice(writes),)))
        else:
            moves.append(Move("call", tuple(new_ask() for _ in range(rng.choice((1, 1, 1, 1, 2))))))
        if rng.random() < 0.05:
            moves.append(Move("pause", ()))
    return moves
