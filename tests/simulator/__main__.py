"""Run many schedules. Schedule n uses the seed `--seed` + n, so any one of them can be run again alone."""

import argparse
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from itertools import islice

from . import kinds
from .catching import broken, catching, pin, pinned
from .world import scratch_store, simulate

_BATCH = 250
_PROGRESS = 5000  # schedules between lines of progress
_PINS = 2  # seeds for each mutant: a change to the engine shifts every schedule, and may spoil one


def _batch(options, seeds):
    tally, failures = Counter(), []
    with scratch_store() as store, broken(options.kind, options.mutant) if options.mutant else nullcontext():
        for seed in seeds:
            kind = options.kind or kinds.drawn(seed)
            world = simulate(store, seed, options.crash_at, kind=kinds.world_of(kind))
            tally.update(world.tally, **{f"schedules of {kind}": 1})
            failures += [(seed, kind, *violation) for violation in world.violations[:1]]
            if options.trace:
                print(*world.trace, sep="\n")
    return tally, failures


def _find_seeds(kind, only):
    """Keep the pinned seeds that still catch their mutants, and replace the others."""
    seeds = {name: pinned(kind).get(name, []) for name in kinds.mutants_of(kind)}
    names = [only] if only else list(seeds)
    with scratch_store() as store:
        for name in names:
            seeds[name] = sorted(islice(catching(store, kind, name), _PINS))
            print(f"{name}: {seeds[name] or 'not caught'}", flush=True)
            pin(kind, seeds)
    return 0 if all(seeds[name] for name in names) else 1


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.simulator", description=__doc__)
    parser.add_argument("--schedules", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1, help="processes to share the schedules between")
    parser.add_argument("--trace", action="store_true", help="print all that happens")
    parser.add_argument("--crash-at", type=int, metavar="N", help="also kill a process at the Nth crash point")
    parser.add_argument("--kind", choices=kinds.NAMES, help="only this kind; otherwise each seed draws one")
    parser.add_argument("--mutant", help="break this rule of --kind on purpose")
    parser.add_argument("--find-seeds", action="store_true", help="renew seeds.json, for all mutants or for --mutant")
    options = parser.parse_args(arguments)
    if options.schedules < 1 or options.jobs < 1 or options.seed < 0:
        parser.error("--schedules and --jobs must be 1 or more, and --seed 0 or more")
    if options.mutant and options.mutant not in kinds.mutants_of(kind := options.kind or "plans"):
        parser.error(f"the mutants of --kind {kind} are {', '.join(kinds.mutants_of(kind))}")
    options.kind = options.kind or (options.mutant and "plans")
    if options.find_seeds:
        return max(_find_seeds(kind, options.mutant) for kind in ([options.kind] if options.kind else kinds.NAMES))

    began, tally, failed = time.perf_counter(), Counter(), 0
    seeds = range(options.seed, options.seed + options.schedules)
    batches = [seeds[start : start + _BATCH] for start in range(0, len(seeds), _BATCH)]
    with ProcessPoolExecutor(options.jobs) if options.jobs > 1 else nullcontext() as pool:
        results = (pool.map if pool else map)(partial(_batch, options), batches)
        for batch, (counts, failures) in zip(batches, results, strict=True):
            tally += counts
            failed += len(failures)
            for seed, kind, rule, text in failures:
                print(f"seed {seed} ({kind}): {rule}: {text}", flush=True)
            if (done := batch.stop - options.seed) % _PROGRESS == 0:
                print(f"{done:,} done in {time.perf_counter() - began:.0f} s", file=sys.stderr)
    seconds = time.perf_counter() - began
    for name, number in sorted(tally.items()):
        print(f"{number:>10,}  {name}")
    print(f"{len(seeds):,} schedules in {seconds:.1f} s ({len(seeds) / seconds:.0f} a second), {failed:,} failed")
    if failed:
        print("To see one: python -m tests.simulator --schedules 1 --trace --kind KIND --seed SEED")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
