"""Virtual time. A task is a generator that yields the seconds to sleep, or a `Pause`."""

from heapq import heappop, heappush
from itertools import count

START = 1_000_000.0


class Clock:
    def __init__(self):
        self.now = START
        self.task = None  # the one that is running
        self._queue = []
        self._order = count()

    def after(self, seconds, fn, *args):
        heappush(self._queue, (self.now + max(seconds, 1e-6), next(self._order), fn, args))

    def step(self, until):
        """Run the next thing that is due by `until`. False if there is none."""
        if not self._queue or self._queue[0][0] > until:
            return False
        self.now, _, fn, args = heappop(self._queue)
        fn(*args)
        return True


class Crash(BaseException):
    """Unwinds the driver of a process that is killed. The engine never sees it."""


class Task:
    """Runs only while its process is alive and not frozen."""

    def __init__(self, clock, process, body):
        self.clock, self.process, self.body = clock, process, body
        self.cancels_due = 0  # a cancel scope cancels each await, not just the first
        self._turn = 0
        self._signal = None
        clock.after(0, self._resume, 0)

    def _wake(self):
        self.clock.after(0, self._resume, self._turn)

    def _resume(self, turn):
        clock, process = self.clock, self.process
        if turn != self._turn or process.dead:
            return
        if process.thaws_at > clock.now:
            return clock.after(process.thaws_at - clock.now, self._resume, turn)
        self._turn += 1
        clock.task = self
        if self._signal:
            self._signal.waiters.remove(self._wake)
            self._signal = None
        try:
            wait = next(self.body)
        except (StopIteration, Crash):
            return
        if type(wait) is float:
            clock.after(wait, self._resume, self._turn)
        elif wait.signal.count != wait.seen:
            self._wake()
        else:
            self._signal = wait.signal
            wait.signal.waiters.append(self._wake)
            if wait.seconds is not None:
                clock.after(wait.seconds, self._resume, self._turn)
