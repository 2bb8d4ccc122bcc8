"""Finds sensitive values in other text, such as an error that repeats one.

Only letters and digits are compared, in lower case, so quoting, spacing and truncation do not hide an echo.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from urllib.parse import quote

MASK = "***"

_RUN = 8  # so many characters in a row from a value are an echo. A shorter value must appear whole, as words
_ENDS = 2048  # of a longer value, only this much of each end is looked for
_LONGEST = 20_000  # longer text is not searched, and is masked whole
_WORD = re.compile(r"[^\W_]+")


class Redactor:
    """Values are indexed when text is first searched, so a saga in which nothing goes wrong pays for none of it."""

    def __init__(self, *values: object) -> None:
        self._values, self._indexed = list(values), 0
        self._known: set[str] = set()

    def add(self, value: object) -> None:
        self._values.append(value)

    def scrub(self, text: str, shortest: int = 1) -> str:
        """`text` with a mask for each echo of a value that has at least `shortest` letters and digits."""
        self._index()
        if len(text) > _LONGEST:
            return MASK
        offsets = [at for word in _WORD.finditer(text) for at in range(*word.span())]
        letters, hidden = "".join(text[at].lower()[0] for at in offsets), set[int]()
        edges = {n for n in range(len(offsets) + 1) if n in (0, len(offsets)) or offsets[n - 1] + 1 < offsets[n]}
        for start in range(len(offsets)):
            short = [end for end in range(start + shortest, start + _RUN) if end in edges] if start in edges else []
            for end in (*short, start + _RUN):
                if end <= len(offsets) and letters[start:end] in self._known:
                    hidden.update(range(offsets[start], offsets[end - 1] + 1))
        return "".join(char if at not in hidden else "" if at - 1 in hidden else MASK for at, char in enumerate(text))

    def _index(self) -> None:
        count = len(self._values)
        for text in _texts(self._values[self._indexed : count]):
            for part in {text[:_ENDS], text[-_ENDS:]}:
                for form in {part, ascii(part), json.dumps(part), quote(part, errors="replace")}:
                    letters = "".join(char.lower()[0] for word in _WORD.findall(form) for char in word)
                    self._known.update(letters[at : at + _RUN] for at in range(max(len(letters) - _RUN + 1, 1)))
        self._indexed = count


def _texts(stack: list[object]) -> Iterator[str]:
    """The strings inside these values. A key that reads as a field's name is not data."""
    seen: dict[int, object] = {}
    while stack:
        item = stack.pop()
        if isinstance(item, bool | None) or id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, str):
            yield item
        elif isinstance(item, bytes):
            yield from (item.decode(errors="replace"), repr(item)[1:])
        elif isinstance(item, Mapping):
            stack += [*item.values(), *(key for key in item if not (isinstance(key, str) and key.isidentifier()))]
        elif isinstance(item, list | tuple | set | frozenset):
            stack += item
        elif fields := getattr(item, "__pydantic_fields_set__", None) or getattr(item, "__dataclass_fields__", None):
            stack += [getattr(item, name, None) for name in fields]
        elif not (isinstance(item, int) and item.bit_length() > 4096):
            yield str(item)
