"""Runs checkouts in every cell of the grid, and audits the shop after each."""

from __future__ import annotations

import random
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from itertools import product
from typing import Any, Literal, NamedTuple

from benchmarks import timing
from saga import Aborted, Coordinator, Rejected

from . import shop


class Mode(NamedTuple):
    backout: Literal["compensate", "physical"]
    sorts: bool  # reserves products in the order of their ids, which rules out a deadlock


MODES = {
    "compensation": Mode("compensate", sorts=False),
    "physical, sorted": Mode("physical", sorts=True),
    "physical, unsorted": Mode("physical", sorts=False),
}


@dataclass(frozen=True)
class Settings:
    products: tuple[int, ...] = (10_000, 100, 10, 2)
    steps: tuple[float, ...] = (0, 10, 100)  # milliseconds
    callers: int = 8
    declined: float = 0.1
    seconds: float = 5.0
    rounds: int = 3
    seed: int = 0


class Ending(NamedTuple):
    saga: str
    how: str
    at: float


def checkout(coordinator: Coordinator, mode: Mode, cart: list[int], customer: int, step: float) -> Ending:
    how = "committed"
    try:
        with coordinator.saga(backout=mode.backout) as s:
            for item in sorted(cart) if mode.sorts else cart:
                shop.reserve(item)
            time.sleep(step / 1000)  # stands in for a fraud check, or a model's turn
            shop.place_order(cart, shop.pay(customer, shop.PRICE * len(cart)).value)
    except (Rejected, Aborted) as error:
        timing.expect(f"the state of a saga that raised {error!r}", s.receipt.state, "aborted")
        if shop.DECLINED in str(error):
            how = "declined"
        elif "deadlock" in str(error):
            how = "deadlocked"
        else:
            raise timing.WrongResult(f"a checkout failed for no reason of the workload's: {error}") from error
    return Ending(s.id, how, time.perf_counter())


def cell(
    coordinator: Coordinator, url: str, settings: Settings, mode: str, products: int, step: float, round: int
) -> dict[str, Any]:
    """Goodput counts the commits inside the window. The endings count every checkout that began in it."""
    shop.restock(url, products)
    deadline = time.perf_counter() + settings.seconds

    def caller(number: int) -> list[Ending]:
        dice = random.Random(f"{settings.seed}/{round}/{products}/{step}/{number}")  # the same carts in every mode
        endings: list[Ending] = []
        while not endings or time.perf_counter() < deadline:
            cart = dice.sample(range(products), shop.CART)
            customer = shop.BROKE if dice.random() < settings.declined else dice.randint(1, shop.CUSTOMERS)
            endings.append(checkout(coordinator, MODES[mode], cart, customer, step))
        return endings

    with ThreadPoolExecutor(settings.callers) as pool:
        endings = [ending for some in pool.map(caller, range(settings.callers)) for ending in some]
    committed = [ending for ending in endings if ending.how == "committed"]
    broken = shop.audit(url, [ending.saga for ending in committed])
    timing.expect(f"broken rules after {mode} with {products} products and a step of {step:g} ms", broken, {})
    return {
        "mode": mode,
        "products": products,
        "step": step,
        "goodput": sum(ending.at <= deadline for ending in committed) / settings.seconds,
        "endings": dict(Counter(ending.how for ending in endings)),
        "load": timing.load_average(),
    }


def run(url: str, settings: Settings, say: Callable[[str], None]) -> dict[str, Any]:
    cells: list[dict[str, Any]] = []
    grid = list(product(range(settings.rounds), settings.steps, settings.products))
    with Coordinator(url, shop.EFFECTS) as coordinator:
        for mode in ("compensation", "physical, sorted"):  # opens the connections, and fills the caches
            cell(coordinator, url, settings, mode, max(settings.products), 0, -1)
        for round, step, products in grid:
            for mode in timing.alternate(list(MODES), round):
                cells.append(found := cell(coordinator, url, settings, mode, products, step, round))
                say(
                    f"[{len(cells)}/{len(grid) * len(MODES)}] {step:g} ms, {products:,} products, {mode}:"
                    f" {found['goodput']:.0f} a second"
                )
    return {"machine": timing.machine(url), "settings": asdict(settings), "cells": cells}
