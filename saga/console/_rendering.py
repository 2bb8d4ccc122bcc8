"""Templates. Whatever they print is escaped twice over: for HTML, and for characters that hide or reorder text."""

from __future__ import annotations

import unicodedata
from datetime import datetime
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from .._views import values
from ..effects.outcomes import printable

# A sign for each state, so that colour is never the only difference.
SIGNS = {
    **dict.fromkeys(("confirmed", "committed"), "✓"),
    **dict.fromkeys(("running", "committing", "open"), "▸"),
    **dict.fromkeys(("compensated", "aborted", "aborting"), "↺"),
    "staged": "○",
    "pending": "…",
    "unknown": "?",
    "partial": "◐",
    "failed": "✕",
    "discarded": "⊘",
}


def _printed(value: Any) -> Any:
    return "" if value is None else value if isinstance(value, Markup) else printable(str(value))


def _pretty(value: Any, most: int | None = None) -> Markup:
    return Markup.escape(values.as_text(value, most, indent=2))


def _fit(text: str, room: int) -> str:
    """Cut to a width in a fixed-width font."""
    text, used = printable(text[: room + 1]), 0
    for index, character in enumerate(text):
        used += 2 if unicodedata.east_asian_width(character) in "WF" else 1
        if used > room:
            return text[: index - 1] + "…"
    return text


def _ago(when: datetime, now: datetime) -> str:
    seconds = abs((now - when).total_seconds())
    size, unit = next((it for it in ((86400, "d"), (3600, "h"), (60, "min")) if seconds >= it[0]), (1, "s"))
    return ("{} {} ago" if when <= now else "in {} {}").format(int(seconds / size), unit)


templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    finalize=_printed,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
templates.globals["signs"] = SIGNS
templates.filters.update(
    pretty=_pretty,
    brief=values.as_text,
    clip=values.clip,
    fit=_fit,
    ago=_ago,
    stamp=values.stamp,
    count="{:,}".format,
    number=lambda key: key.split("-")[2],
    sentence=lambda text: text[:1].upper() + text[1:],
)
