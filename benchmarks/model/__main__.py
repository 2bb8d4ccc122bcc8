"""python -m benchmarks.model: run support requests through a real model, with and without sagas, under faults."""

from __future__ import annotations

import argparse
import sys
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks import timing
from benchmarks.timing import number

from . import judge
from .endpoint import KEY_VARIABLE, Endpoint, Json
from .loop import RUNNERS, serve
from .shop import FAULTS, REQUESTS, Shop


def _url(text: str) -> str:
    try:
        parts = urlsplit(text)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and "@" not in parts.netloc
    except ValueError:
        usable = False
    if not usable or "?" in text:  # argparse would quote the text of a ValueError, and it may hold a credential
        raise argparse.ArgumentTypeError(f"must be like http://127.0.0.1:8080/v1, with any key in {KEY_VARIABLE}")
    return text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.model",
        description=__doc__.partition(": ")[2],
        epilog=f"If the endpoint needs a key, put it in {KEY_VARIABLE}.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add, every = parser.add_argument, list(range(1, len(REQUESTS) + 1))
    add("--url", type=_url, required=True, help="of an OpenAI-compatible endpoint, up to /chat/completions")
    add("--model", required=True, help="its name there")
    add("--runners", choices=RUNNERS, nargs="+", default=RUNNERS, help="no saga, a turn, and one with atomic=False")
    add("--faults", choices=FAULTS, nargs="+", default=FAULTS, help="each strikes one write of a request")
    add("--requests", type=number(1, most=len(REQUESTS)), nargs="+", default=every, help="by number")
    add("--steps", type=number(1), default=6, help="the most model calls for one request")
    add("--max-tokens", type=number(1), default=128, help="of one reply")
    add("--seed", type=int, default=1, help="for the model, whose temperature is 0")
    add("--cache", type=Path, help="a folder of replies, which answers a request that was made before")
    add("--out", type=Path, default=timing.RESULTS, help="the folder for model.json, which has every chat")
    return parser


def _table(chats: list[Json]) -> str:
    cells: dict[tuple[str, str], Counter[str]] = {}
    for chat in sorted(chats, key=lambda chat: (FAULTS.index(chat["fault"]), RUNNERS.index(chat["runner"]))):
        cells.setdefault((chat["fault"], chat["runner"]), Counter()).update({"requests": 1, **chat["counts"]})
    names = ["requests", *chats[0]["counts"]]
    rows = ([*cell, *(f"{counts[name]:,}" for name in names)] for cell, counts in cells.items())
    return timing.table([name.capitalize() for name in ("fault", "runner", *names)], rows)


def _command(options: argparse.Namespace) -> None:
    endpoint = Endpoint(options.url, options.model, options.seed, options.max_tokens, options.cache)
    options.out.mkdir(parents=True, exist_ok=True)
    saved, chats = options.out / "model.json", list[Json]()
    settings = {name: getattr(options, name) for name in ("model", "steps", "max_tokens", "seed")}
    for runner, n, fault in product(*map(dict.fromkeys, (options.runners, options.requests, options.faults))):
        request = REQUESTS[n - 1]
        shop = Shop(request, fault)
        chat = serve(endpoint, runner, shop, request.text, options.steps)
        counts = judge.counts(request, shop, chat)
        record = {"counts": counts, "ledger": shop.ledger, "answer": chat.answer, "messages": chat.messages}
        chats.append({"runner": runner, "request": n, "fault": fault, **record})
        timing.save(saved, {**settings, "chats": chats})
        summary = ", ".join(f"{name} {count}" for name, count in counts.items() if count)
        print(f"{runner}, request {n}, fault {fault}: {summary}", file=sys.stderr, flush=True)
    print(f"Model: {options.model}. At most {options.steps} steps. Seed: {options.seed}.\n")
    print(f"{_table(chats)}\n\nChats: {saved}")


def main(arguments: Sequence[str] | None = None) -> int:
    return timing.status(partial(_command, _parser().parse_args(arguments)))


if __name__ == "__main__":
    timing.exit_with(main)
