"""One or two conversations over the same resources, some of them under a policy."""

from typing import NamedTuple

from saga._rules.transitions import OPEN

from .. import ledger
from ..contracts import READERS, SHARERS, VARIANTS, Terms, draw_spec
from ..policies import world
from ..policies.policy import Policy
from .checks import Checks, Isolation
from .conversation import Conversation


class Theme(NamedTuple):
    """What a schedule leans towards. By chance alone, some rules would be met once in thousands."""

    favourites: tuple[str, ...] = ()  # of the model's verbs
    writes: tuple[dict, ...] = ()  # if any: one write for each, with these changes to its contract
    refused: float = 0.0  # shares of the writes, besides those that faults strike
    queued: float = 0.0
    unanswered: float = 0.0
    alone: float = 0.25  # the share of conversations with `atomic=False`
    fewest_turns: int = 1
    manager_delays: tuple[float, ...] = world.World.manager_delays


_PLAIN = {"keyed": False, "approval": False, "commutes": None}
_STAGED = _PLAIN | {"stageable": True}
_FOR_GOOD = _PLAIN | {"undo": None, "confirm": None, "stageable": None}
_BLIND = _PLAIN | {"do": Terms(0.0, None), "verify": False, "stageable": False}
_APPROVED = {"approval": True, "stageable": None}
THEMES = (
    *[Theme()] * 5,
    Theme(("botch", "call"), refused=0.2),
    Theme(("delegate", "call"), refused=0.1),
    Theme(("waver",), (_STAGED | {"writes": False}, _STAGED), queued=0.3, alone=0.0),
    Theme(("several",), (_FOR_GOOD | {"open_world": False}, _FOR_GOOD | {"open_world": True}), refused=0.3, alone=0.0),
    Theme(("take back", "take back", "reword"), (_APPROVED,), fewest_turns=3, manager_delays=(6.0, 40.0)),
    Theme(("reword",), (_BLIND,), unanswered=0.5, fewest_turns=2),
)


class Service(world.Service):
    def take(self, request, process, answer):
        """A write that stands alone waits for nothing but a person or a check."""
        if request.asks == "send" and not self.world.callers[request.call.saga_id].atomic:
            request = request._replace(spec=request.spec._replace(stageable=False))
        return super().take(request, process, answer)

    def _choose_fate(self, record):
        super()._choose_fate(record)
        if self._befalls(record, self.world.theme.refused):
            record.fate, record.listed = "rejected", True
        elif record.fate == "done" and self._befalls(record, self.world.theme.queued):
            record.queued = True

    def _reply(self, record, answer, reply, delay):
        if self._befalls(record, self.world.theme.unanswered):
            self.world.tally["lost reply"] += 1
            reply = TimeoutError("no reply")
        super()._reply(record, answer, reply, delay)

    def _befalls(self, record, share):
        return record.kind == "do" and not self.faults.stopped and self.rng.random() < share


class Ledger(ledger.Ledger):
    def _intent(self, record):
        """A call that is asked for again after another was staged is meant to happen again."""
        sent = self.service.ledger.values()
        twins = [it for it in sent if (it.saga, it.tag, it.kind) == (record.saga, record.tag, "do")]
        before = [it for it in twins[: twins.index(record)] if it.landings]
        nth = min(len(before), self.checks.changes_of_mind[record.tag])
        return f"{record.tag}, asked for again ({nth})" if nth else record.tag


class World(world.World):
    service_type, checks_type = Service, Checks

    def draw_specs(self, sharing):
        rng = self.rng
        self.theme = theme = rng.choice(THEMES)
        self.manager_delays = theme.manager_delays
        if not theme.writes and rng.random() < 0.45:
            return [spec._replace(waits_long=False) for spec in super().draw_specs(sharing)]
        numbers = [
            rng.choice(SHARERS if sharing else range(VARIANTS)) for _ in range(len(theme.writes) or rng.randint(1, 3))
        ]
        changes = zip(dict.fromkeys(numbers), theme.writes or [{}] * 3, strict=False)
        specs = [draw_spec(number)._replace(**change) for number, change in changes]
        specs += [draw_spec(rng.choice(READERS))] * (rng.random() < 0.3)
        specs = [spec._replace(waits_long=False) for spec in specs]
        self.adopt(Policy(self, specs, applies=False), lacking=False)
        return specs

    def adopt(self, policy, *, lacking):
        super().adopt(policy, lacking=False)

    def draw_callers(self, ids, specs, resources, branching):
        self.isolation, self.ledger = Isolation(self), Ledger(self)
        chats = "ab" if self.crowded and self.rng.random() < 0.6 else "a"
        self.chats = [Conversation(self, id, specs, resources) for id in chats]
        return Callers({f"turn:{chat.id}": chat for chat in self.chats})

    def give_verdicts(self, sagas):
        self.checks.resolved.update(leg.key for saga in sagas for leg in saga.flags if leg.state in OPEN)
        return super().give_verdicts(sagas)

    def written(self, write):
        self.isolation.on_arrival(write.id)
        super().written(write)


class Callers(dict):
    """A conversation is the caller of each of its sagas."""

    def __missing__(self, id):
        return self.get(id.partition("/")[0])
