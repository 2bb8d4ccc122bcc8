"""One or two conversations over the same resources, some of them under a policy."""

from ..contracts import READERS, SHARERS, VARIANTS, draw_spec
from ..policies import world
from ..policies.policy import Policy
from .checks import Checks, Isolation
from .conversation import Conversation


class World(world.World):
    checks_type = Checks

    def draw_specs(self, sharing):
        rng, under_a_policy = self.rng, self.rng.random() < 0.35
        if under_a_policy:
            return [spec._replace(waits_long=False) for spec in super().draw_specs(sharing)]
        numbers = [rng.choice(SHARERS if sharing else range(VARIANTS)) for _ in range(rng.randint(1, 3))]
        numbers += [rng.choice(READERS)] * (rng.random() < 0.3)
        specs = [draw_spec(number)._replace(waits_long=False) for number in numbers]
        self.adopt(Policy(self, specs, applies=False), lacking=False)
        return specs

    def adopt(self, policy, *, lacking):
        super().adopt(policy, lacking=False)

    def draw_callers(self, ids, specs, resources, branching):
        self.isolation = Isolation(self)
        chats = "ab" if self.crowded and self.rng.random() < 0.6 else "a"
        self.chats = [Conversation(self, id, specs, resources) for id in chats]
        return Callers({f"turn:{chat.id}": chat for chat in self.chats})

    def written(self, write):
        self.isolation.on_arrival(write.id)
        super().written(write)


class Callers(dict):
    """A conversation is the caller of each of its sagas."""

    def __missing__(self, id):
        return self.get(id.partition("/")[0])
