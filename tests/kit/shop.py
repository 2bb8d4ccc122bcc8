"""Our stand-in for a user's services, which can be made to break each promise of a contract."""

from collections import Counter

from saga import Absent, Call, effect


class Shop:
    def __init__(self, clock, *, keys=True, refund_keys=True, lag=0):
        self.clock, self.keys, self.refund_keys, self.lag = clock, keys, refund_keys, lag
        self.charges, self.refunds, self.mails = [], Counter(), {}

    @property
    def balance(self):
        return sum(cents for _, cents, _ in self.charges) - 900 * self.refunds.total()

    def charge(self, key, cents):
        if not (self.keys and any(key == known for known, _, _ in self.charges)):
            self.charges.append((key, cents, self.clock()))
        return "ch_1"

    def find(self, key):
        return any(key == known and at + self.lag <= self.clock() for known, _, at in self.charges)

    def refund(self, key):
        self.refunds[key] = 1 if self.refund_keys else self.refunds[key] + 1


def declare(*, idempotent=True, settles_within=None, shop=None):
    """The effects reach their shop through `call.deps`, unless one is given."""

    @effect(idempotent=idempotent)
    def charge(call: Call, cents: int) -> str:
        return (shop or call.deps).charge(call.key, cents)

    @charge.compensate(idempotent=True)
    def refund(call: Call, result: str) -> None:
        (shop or call.deps).refund(call.key)

    if settles_within is not None:

        @charge.probe(settles_within=settles_within)
        def find_charge(call: Call) -> str | Absent:
            return "ch_1" if (shop or call.deps).find(call.key) else Absent()

    @effect(open_world=True, idempotent=True)
    def mail(call: Call, to: str) -> None:
        (shop or call.deps).mails[call.key] = to

    return charge, refund, mail
