"""Where asgiref's `sync_to_async`, and so Django's async ORM, runs its code during a call.

It finds its thread in context variables, which name the request's. That thread cannot serve a call that it is blocked
on, or one that is made after the request. So a blocking caller's step gets a side thread, which borrows the caller's
Django transactions, and a call's kept variables never choose the thread. Nothing here imports asgiref.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import ExitStack, contextmanager
from contextvars import Context, ContextVar, copy_context
from functools import cache, partial
from queue import SimpleQueue
from typing import Any

from ...effects.outcomes import NotSent
from . import django_transactions
from .django_transactions import Loan
from .steps import Invoke

Start = Callable[[Callable[[], Any]], Future[Any]]


def asgiref() -> Any:
    """`asgiref.sync`, if the program has finished importing it."""
    module = sys.modules.get("asgiref.sync")
    return module if module and hasattr(module, "sync_to_async") else None


def _no_parent_thread() -> Context:
    """The variable behind a `Local` has no public name, so it is found by setting it."""
    context = Context()
    context.run(setattr, asgiref().AsyncToSync.executors, "current", None)
    return context


@cache
def _routing() -> frozenset[ContextVar[Any]]:
    bridge = asgiref().SyncToAsync
    return frozenset((bridge.thread_sensitive_context, bridge.deadlock_context, *_no_parent_thread()))


def routed_as_here(captured: Context) -> Context:
    """A copy, in which `sync_to_async` goes where it would from the code that is running now."""
    if not asgiref():
        return captured.copy()
    routing, context = _routing(), Context()
    for variable, value in captured.items():
        if variable not in routing:
            context.run(variable.set, value)
    for variable, value in copy_context().items():
        if variable in routing:
            context.run(variable.set, value)
    return context


@contextmanager
def beside(step: Invoke, start: Start) -> Iterator[None]:
    """Give a step a side thread while this one blocks on it. Outside a request or a transaction, it needs none."""
    connections = django_transactions.open_here()
    if not connections and _routing().isdisjoint(copy_context()):
        yield
        return
    bridge, key = asgiref().SyncToAsync, asgiref().ThreadSensitiveContext()
    side = bridge.context_to_thread_executor[key] = _SideThread(start, connections)
    with ExitStack() as stack:
        stack.callback(side.end, step)
        for variable, value in (*_no_parent_thread().items(), (bridge.thread_sensitive_context, key)):
            stack.callback(variable.reset, variable.set(value))
            if step.context is not None:
                step.context.run(variable.set, value)
        yield


def in_transaction(step: Invoke, work: Callable[[], Any]) -> Future[Any] | None:
    """Start blocking code on the side thread, if there is one and it has a transaction to offer."""
    bridge = asgiref() and asgiref().SyncToAsync
    key = bridge and bridge.thread_sensitive_context.get(None)
    side = key and bridge.context_to_thread_executor.get(key)
    if not (isinstance(side, _SideThread) and side.connections):
        return None

    def in_time() -> Any:
        if step.left_running and step.awaited is None:
            raise NotSent("its caller had stopped waiting by the time that the transaction's thread was free")
        try:
            with beside(step, side.start):  # this thread is now the one that is blocked
                return work()
        finally:
            step.context = step.context and routed_as_here(step.context)

    return side.submit(copy_context().run, in_time)


class _SideThread(Executor):
    """Takes a thread at its first job, and keeps it until the step ends.

    It must not refer to the step, whose variables hold the weak key that asgiref keeps it under.
    """

    def __init__(self, start: Start, connections: list[Any]) -> None:
        self.start, self.connections = start, connections
        self._lock = threading.Lock()
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] | None = None
        self._loans: list[Loan] = []
        self._ended = False

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            if (jobs := self._jobs) is None:
                self._loans = self._loans or [Loan(it) for it in self.connections]
                self.start(partial(_serve, jobs := SimpleQueue(), self._loans))
            jobs.put((future, partial(fn, *args, **kwargs)))
            if self._ended:  # from a task that has outlived the step
                jobs.put(None)
            else:
                self._jobs = jobs
        return future

    def end(self, step: Invoke) -> None:
        """A call that is left running keeps its revoked loans, so that it cannot succeed outside the transaction."""
        with self._lock, ExitStack() as stack:
            if self._jobs:
                self._jobs.put(None)
            loans = self._loans or [Loan(it) for it in self.connections if step.left_running]
            self._loans = loans if step.left_running else []
            self._ended, self._jobs, self.connections = True, None, []
            for loan in loans:
                stack.callback(loan.take_back)


def _serve(jobs: SimpleQueue[Any], loans: list[Loan]) -> None:
    with ExitStack() as stack:
        stack.callback(vars(asgiref().SyncToAsync.threadlocal).clear)  # it names a loop, and the thread is pooled
        for loan in loans:
            stack.enter_context(loan.on_this_thread())
        for future, job in iter(jobs.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except BaseException as error:
                    future.set_exception(error)
