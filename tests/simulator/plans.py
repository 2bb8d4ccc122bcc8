"""Random plans: calls, branches, races of branches, later discards, and a point at which the caller stops."""

from itertools import count
from typing import NamedTuple

from .contracts import Spec


class Step(NamedTuple):
    spec: Spec
    tag: str  # the intention: one tag is to take effect once, whichever saga or key carries it
    resources: str  # each letter is one
    uses: str | None  # the tag of an earlier step whose result is an argument
    by_value: bool  # that result is passed as itself, if it is at hand, and not as a ref
    tries: int
    optional: bool  # the caller catches its error and goes on
    wait_for_pending: bool

    def __repr__(self):
        return f"{self.tag}={self.spec.name}({self.resources}{f', {self.uses}' if self.uses else ''})"


class Fork(NamedTuple):
    """A branch. The caller goes on if it fails."""

    name: str
    items: list
    ending: str  # "keep", "raise", or "discard" inside its block


class Race(NamedTuple):
    """Branches side by side. The first to be kept may discard the others: `at once`, or `after` they end."""

    forks: list[Fork]
    discards: str | None


class Discard(NamedTuple):
    branch: str


class Stop(NamedTuple):
    """The caller suspends the saga, or its process dies. It remembers how far it had come."""

    dies: bool


def side_by_side(path, other):
    """Whether two scopes, each a path of branch names, are in different branches of one race."""
    ours, theirs = next(((a, b) for a, b in zip(path, other, strict=False) if a != b), ("", ""))
    return ours.startswith("race") and ours[:-1] == theirs[:-1]


class Plan:
    def __init__(self, rng, id, specs, resources, branching):
        self._rng, self._id, self._specs, self._resources, self._branching = rng, id, specs, resources, branching
        self._serial, self._stops = count(), rng.random() < 0.25
        self.steps = []
        self.items = self._scope(rng.randint(1, 4 if branching else 5), 0, racing=False)
        if (staged := [spec for spec in specs if spec.waits and spec.writes]) and rng.random() < 0.3:
            self.items += self._batch(staged)

    def _batch(self, staged):
        """Calls that are mostly staged, each on a resource of its own, so that their releases can go side by side."""
        rng = self._rng
        specs = [rng.choice(staged if rng.random() < 0.8 else self._specs) for _ in range(rng.randint(3, 5))]
        own = zip(specs, "abcde", strict=False)
        return [self._step(spec, name + rng.choice(("", "", "", "", "z"))) for spec, name in own]

    def placed(self, items=None, path=()):
        """Each step, with the path of its scope."""
        for item in self.items if items is None else items:
            if type(item) is Step:
                yield path, item
            for fork in item.forks if type(item) is Race else [item] if type(item) is Fork else ():
                yield from self.placed(fork.items, (*path, fork.name))

    def _scope(self, length, depth, racing):
        rng, items, forks = self._rng, [], []
        for _ in range(length):
            n = next(self._serial)
            if not (self._branching and depth < 2 and rng.random() < (0.25 if depth else 0.55)):
                first, *then = self._calls()
                items += [first, *self._stop(racing), *then]
            elif rng.random() < 0.6:
                forks.append(self._fork(f"fork{n}", depth, racing))
                items.append(forks[-1])
            else:
                rivals = [self._fork(f"race{n}{letter}", depth, True) for letter in "abc"[: rng.choice((2, 2, 3))]]
                items.append(Race(rivals, rng.choice((None, "at once", "after"))))
                forks += rivals
            if forks and rng.random() < 0.25:
                items.append(Discard(forks.pop(rng.randrange(len(forks))).name))
            items += self._stop(racing)
        return items

    def _stop(self, racing):
        if racing or not self._stops or self._rng.random() < 0.7:
            return []
        self._stops = False
        return [Stop(self._rng.random() < 0.5)]

    def _fork(self, name, depth, racing):
        ending = self._rng.choice(("keep", "keep", "keep", "keep", "raise", "discard"))
        return Fork(name, self._scope(self._rng.randint(1, 2), depth + 1, racing), ending)

    def _calls(self):
        """One call, or a read and then a write: of what was read, or of something else."""
        rng = self._rng
        first = self._step(rng.choice(self._specs), "".join(rng.sample(self._resources, rng.choice((1, 1, 1, 1, 2)))))
        if first.spec.read_only and (odds := rng.random()) < 0.8:
            others = "".join(sorted(set(self._resources) - set(first.resources)))[:1]
            resources = first.resources if odds < 0.5 else others or first.resources
            return [first, self._step(rng.choice([it for it in self._specs if not it.read_only]), resources)]
        return [first]

    def _step(self, spec, resources):
        rng = self._rng
        shared = spec.keyed and rng.random() < 0.7
        writes = [step.tag for step in self.steps if not step.spec.read_only]
        step = Step(
            spec,
            f"{spec.name}.shared" if shared else f"{self._id}.{len(self.steps)}",
            "x" if shared else resources,
            uses=rng.choice(writes) if writes and not (shared or spec.read_only) and rng.random() < 0.2 else None,
            by_value=rng.random() < 0.3,
            tries=rng.choice((1, 1, 2)),
            optional=rng.random() < 0.5,
            wait_for_pending=rng.random() < 0.85,
        )
        self.steps.append(step)
        return step
