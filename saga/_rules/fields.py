"""What each field of an event can hold. Masking and erasure go by this table, and treat an unlisted field as secret."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

from .events import JournalEvent


class Holds(Enum):
    STRUCTURE = auto()  # numbers, times, keys, names of effects and people, and our own words
    PROSE = auto()  # the words of a tool, an application or a person, which may repeat a value
    RESOURCES = auto()  # a resource's name or a business key, a list of them, or a dict keyed by them
    ARGUMENTS = auto()
    RESULT = auto()
    DERIVED = auto()  # may show an argument or a result in any form
    CONTEXT = auto()
    CUT = auto()  # why a result is not whole, which may quote it
    DIGEST = auto()  # of the arguments, so it confirms a guess at them
    MARKS = auto()
    KEY_OWNERS = auto()
    UNKNOWN = auto()  # a later release wrote it


_STRUCTURE = """
    aborted actor after again approval assumed atomic attempt backout began branch built_on by call_id checks commutes
    confined corrected count deadline delivery e effect enqueued epoch failed failure final gated group is isolated
    joined key_life labels lapsed leg mail name needs number op ops parent paused profile raw resume_within retry_after
    scope seen settles_within shown staged standing state still_running suspend t to trace traits until uses via
    ahead_of branches clock closed withdrawn alone meant numbered_from subject added filters mutex destination
    brief peeked keeps_part not_before workflow later task
"""

FIELDS: dict[str, Holds] = {
    name: holds
    for holds, names in {
        Holds.STRUCTURE: _STRUCTURE,
        Holds.PROSE: "reason title why",
        Holds.RESOURCES: "business_key reading reads resource touches writes",
        Holds.ARGUMENTS: "args filled",
        Holds.RESULT: "for_model handle value",
        Holds.DERIVED: "before preview remains",
        Holds.CONTEXT: "arguments context",
        Holds.CUT: "cut",
        Holds.DIGEST: "given prompts request",
        Holds.MARKS: "sensitive",
        Holds.KEY_OWNERS: "owners",
    }.items()
    for name in names.split()
}

# Where one kind of event uses a name for something else.
_IN_KIND = {(kind, "why"): Holds.STRUCTURE for kind in ("flagged", "gated", "parked", "stopped")}
_IN_KIND["read", "seen"] = Holds.RESOURCES


def of(event: JournalEvent) -> Iterator[tuple[str, Holds, Any]]:
    """Each field's name, class and value."""
    for name, value in event.items():
        yield name, _IN_KIND.get((event["e"], name)) or FIELDS.get(name, Holds.UNKNOWN), value
