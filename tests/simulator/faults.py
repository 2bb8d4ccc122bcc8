"""What goes wrong, and when. Each schedule has its own mix of faults and a limit on each, so that they stop."""

WEIGHTS = {
    # At every write and call of a process.
    "crash": 0.15,
    "freeze": 0.1,
    "interrupt": 0.25,
    # Between a process and the database.
    "failed write": 0.2,
    "lost commit reply": 0.3,
    "outage": 0.05,
    # Between a process and the service.
    "not sent": 0.6,
    "denied": 0.15,
    "lost request": 1.0,
    "lost reply": 1.0,
    "garbled reply": 0.3,
    "late arrival": 1.5,
    "slow reply": 0.7,
    "overdue arrival": 0.6,
    "lagging read": 2.0,
    "probe error": 1.0,
    # Inside the service.
    "rejected": 0.5,
    "queued": 1.0,
    "partial": 0.3,
    "false success": 1.5,
    "vanished": 0.5,
}

_STOP_A_HEARTBEAT = ("crash", "crash between calls", "freeze", "failed write", "lost commit reply", "outage")


class Faults:
    def __init__(self, world, crash_at=None):
        self.world = world
        rng = world.rng
        self.level = rng.choice((0.0, 0.01, 0.03, 0.1, 0.25) if world.crowded else (0.1, 0.25, 0.5))
        self.left = {name: rng.choice((0, 0, 1, 2, 4)) for name in WEIGHTS}
        self.crash_at = crash_at
        self.points = 0
        self.stopped = False

    def strikes(self, name):
        if not self.left[name] or self.world.rng.random() >= self.level * WEIGHTS[name]:
            return False
        self.left[name] -= 1
        self._note(name)
        return True

    @property
    def may_lapse(self):
        """Whether anything has happened that can make a lease run out. An interrupt cannot."""
        return any(self.world.tally[name] for name in _STOP_A_HEARTBEAT)

    def stop(self):
        self.left, self.stopped = dict.fromkeys(WEIGHTS, 0), True

    def first(self, *names):
        return next((name for name in names if self.strikes(name)), None)

    def crashes(self):
        """Asked just before and just after each write, query and call."""
        if self.stopped:
            return False
        self.points += 1
        if self.points != self.crash_at:
            return self.strikes("crash")
        self._note("crash")
        return True

    def _note(self, name):
        self.world.tally[name] += 1
        self.world.stir("fault: %s", name)
