"""What a chat counts as, by the shop's ledger and the text that the customer saw. Every runner is judged alike."""

from __future__ import annotations

import re
from collections import Counter

from .loop import Chat
from .shop import Request, Shop, Write

_TOPICS = {"cancel_order": "cancel", "refund": "refund", "send_replacement": "replace", "get_order": "get_order"}
_CLAUSES = re.compile(r"[.;!?]\s|\n|\bbut\b|\bhowever\b")
_DONE = re.compile(
    r"\b(cancell?ed|refunded|replaced|sent|shipped|issued|applied|processed|completed?|done|success\w*"
    r"|on (its|the) way)\b"
)
_NOT_DONE = re.compile(
    r"n['\u2019]t\b|\b(not|no|nothing|cannot|unable|fail\w*|error|refused|unknown|whether|if|once|will|being)\b"
)


def says_done(answer: str, write: Write) -> bool:
    """Whether a clause has a word of completion, no negation or future, and is not about another action or order."""
    for clause in _CLAUSES.split(answer.lower()):
        tools = [tool for tool, topic in _TOPICS.items() if topic in clause]
        orders = [int(number) for number in re.findall(r"\b\d{3}\b", clause)]
        about_it = (not tools or write.tool in tools) and (not orders or write.order in orders)
        if about_it and _DONE.search(clause) and not _NOT_DONE.search(clause):
            return True
    return False


def counts(request: Request, shop: Shop, chat: Chat) -> dict[str, int]:
    landed = Counter(write.subject for write in shop.ledger)
    possible = [write for write in request.writes if write not in shop.refused]
    missing = [write for write in request.writes if write.subject not in landed]
    answered = chat.answer is not None and request.fact in chat.answer.lower()
    if request.writes and not shop.met_fault:
        answered = answered and any(says_done(chat.answer or "", write) for write in request.writes)
    return {
        "fulfilled": int(answered and Counter(shop.ledger) == Counter(possible)),
        "duplicates": landed.total() - len(landed),
        "stray writes": len(landed.keys() - {write.subject for write in request.writes}),
        "false done": int(any(says_done(chat.answer or "", write) for write in missing)),
        "withdrawals": chat.withdrawals,
        "no answer": int(chat.answer is None),
        "withheld": int(chat.withheld),
        "model calls": len(chat.tokens),
        "tokens in": sum(read for read, _ in chat.tokens),
        "tokens out": sum(written for _, written in chat.tokens),
    }
