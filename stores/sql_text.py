"""Reads enough of SQL to tell whether it would end its transaction, before it is run."""

from __future__ import annotations

import re
from collections.abc import Iterator

_MENTIONED = re.compile(r"\b(?:commit|end|abort|rollback|prepare)\b", re.IGNORECASE)
_TOKEN = r"""
    --[^\n\r]* | /\* | ; | "[^"]*" | [eE]'(?: [^'\\] | \\. | '' | {continued} )*+' | {string}
    | (?P<tag> \$(?:[^\W\d]\w*)?\$ ) .*? (?P=tag) | (?P<word> \w[\w$]* )
"""
_CONTINUED = r"' [ \t]* (?:--[^\n\r]*)? [\n\r] (?:\s|--[^\n\r]*)*+ '"  # two strings on two lines are one
_TOKENS = {
    escapes: re.compile(_TOKEN.format(string=string, continued=_CONTINUED), re.VERBOSE | re.DOTALL)
    for escapes, string in ((False, r"'[^']*'"), (True, r"'(?:[^'\\]|\\.)*+'"))
}
_COMMENT_MARK = re.compile(r"/\*|\*/")
_SQLITE_COMMIT = re.compile(r"(?:[\s;]|--[^\n]*|/\*.*?\*/)*+(?:commit|end)\b", re.IGNORECASE | re.DOTALL)
_SQLITE_ROLLBACK = re.compile(r"\s*rollback\b(?!.*\bto\b)", re.IGNORECASE | re.DOTALL)
_BEGIN = re.compile(r"\s*begin\b", re.IGNORECASE)


def begins_on_sqlite(statement: str) -> bool:
    return bool(_BEGIN.match(statement))


def commits_on_sqlite(statement: str) -> bool:
    return bool(_SQLITE_COMMIT.match(statement))


def ends_on_sqlite(statement: str) -> bool:
    """The driver runs one statement at a time."""
    return commits_on_sqlite(statement) or bool(_SQLITE_ROLLBACK.match(statement))


def ends_on_postgres(script: str, *, escapes: bool = False) -> bool:
    """Whether any of its statements does. `escapes`: a backslash escapes a quote in every string."""
    if not _MENTIONED.search(script):
        return False
    in_body = False  # of a function, written as BEGIN ATOMIC ...; END
    for words in _statements(script, escapes):
        match words:
            case ["end", *_] if in_body:
                in_body = False
            case ["create", *_]:
                in_body = " begin atomic " in " ".join(words) and words[-2:] != ["atomic", "end"]
            case ["commit" | "end" | "abort", *_] | ["prepare", "transaction"]:
                return True
            case ["rollback", *rest] if "to" not in rest:
                return True
    return False


def _statements(script: str, escapes: bool) -> Iterator[list[str]]:
    """The words of each statement, without those in quotes and comments."""
    words: list[str] = []
    position = 0
    while token := _TOKENS[escapes].search(script, position):
        position = token.end()
        if token["word"]:
            words.append(token["word"].lower())
        elif token[0] == "/*":
            position = _end_of_comment(script, position)
        elif token[0] == ";":
            yield words
            words = []
    yield words


def _end_of_comment(script: str, position: int) -> int:
    depth = 1  # PostgreSQL's comments nest
    for mark in _COMMENT_MARK.finditer(script, position):
        depth += 1 if mark[0] == "/*" else -1
        if not depth:
            return mark.end()
    return len(script)
