"""Working ahead on threads, in order, with bounded memory.

Ctrl-C may interrupt the caller's thread between any two steps of Python code. Inside a finalizer
Python would drop the interrupt, and inside a lock written in Python it could leave that lock held.
So the caller meets the threads only through queues and locks written in C, and dropping the
iterator runs no Python code.
"""

import _thread
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial
from itertools import islice
from queue import SimpleQueue
from typing import TypeVar

from ccgr_data._runtime.private import before_threads_are_joined

T = TypeVar("T")
R = TypeVar("R")

_this_thread = threading.local()
_pools: set["_Pool"] = set()


def read_ahead(
    work: Callable[[T], R], items: Iterable[T], threads: int, ahead: int, spare: int = 0
) -> "ReadAhead[R]":
    """`map(work, items)` on threads, at most `ahead` items in front of the caller.

    `threads` run at a time; `spare` more take over from those that are `waiting`. Slow work should
    call `stop_if_abandoned` now and then.
    """
    return ReadAhead((partial(work, item) for item in items), threads, ahead, spare)


class ReadAhead(Iterator[R]):
    """The results of calls, in order. `ahead` may be changed at any time.

    Its end, an error and `close` all wait for the threads. If it is dropped, they end on their own.
    """

    def __init__(
        self, calls: Iterator[Callable[[], R]], threads: int, ahead: int, spare: int
    ) -> None:
        self.ahead = ahead
        self._calls = calls
        self._pool = _Pool(self, threads, spare)
        self._pending: deque[SimpleQueue[tuple[R] | BaseException]] = deque()

    def __next__(self) -> R:
        try:
            for call in islice(self._calls, max(0, self.ahead + 1 - len(self._pending))):
                self._pending.append(SimpleQueue())
                self._pool.submit(partial(_report, call, self._pending[-1]))
            if not self._pending:
                raise StopIteration
            outcome = self._pending.popleft().get()
            if isinstance(outcome, BaseException):
                raise outcome
            return outcome[0]
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._pool.stop()
        self._calls = iter(())
        self._pending.clear()
        self._pool.join()


def _report(call: Callable[[], R], outcome: SimpleQueue[tuple[R] | BaseException]) -> None:
    try:
        stop_if_abandoned()
        outcome.put((call(),))
    except CancelledError:
        # With no traceback, which would leave this Thread and its finalizer to the collector.
        outcome.put(CancelledError())
    except StopIteration as error:  # the caller would take it for the end
        failure = RuntimeError("A function that was called for one item raised StopIteration.")
        failure.__cause__ = error
        outcome.put(failure)
    except BaseException as error:
        outcome.put(error)


class _Pool:
    """Threads that run tasks until they are stopped or their owner is dropped."""

    def __init__(self, owner: object, threads: int, spare: int) -> None:
        self._tasks: deque[Callable[[], None]] = deque()
        #: True for each task. Anything else ends the threads.
        self._signals: SimpleQueue[object] = SimpleQueue()
        self._owner = weakref.ref(owner, self._signals.put)
        self._stopped = False
        #: For each thread, a lock that is held until it ends.
        self._running: list[_thread.LockType] = []
        self._unstarted, self._spares = threads, iter(range(spare))
        self.turns: SimpleQueue[None] = SimpleQueue()
        for _ in range(threads):
            self.turns.put(None)

    @property
    def abandoned(self) -> bool:
        return self._stopped or self._owner() is None

    def submit(self, task: Callable[[], None]) -> None:
        if self._stopped:
            raise CancelledError
        self._tasks.append(task)
        self._signals.put(True)
        if self._unstarted:
            self._unstarted -= 1
            self._start_thread()

    def start_spare(self) -> None:
        if not self.abandoned and next(self._spares, None) is not None:
            self._start_thread()

    def stop(self) -> None:
        self._stopped = True
        self._signals.put(False)

    def join(self) -> None:
        for running in self._running:
            with running:
                pass

    def _start_thread(self) -> None:
        running = threading.Lock()
        running.acquire()
        _pools.add(self)
        # Thread.start waits on a lock written in Python, so a bare thread calls it for us.
        _thread.start_new_thread(self._launch, (running,))
        self._running.append(running)

    def _launch(self, running: _thread.LockType) -> None:
        try:
            threading.Thread(target=self._serve, args=[running], name="ccgr", daemon=False).start()
        except RuntimeError:  # the system allows no more threads
            self._serve(running)

    def _serve(self, running: _thread.LockType) -> None:
        _this_thread.pool = self
        while self._signals.get() is True:
            self.turns.get()
            self._tasks.popleft()()  # only now, so that the oldest task goes first
            self.turns.put(None)
        self._signals.put(False)  # for the next thread
        _pools.discard(self)
        running.release()


@contextmanager
def waiting() -> Iterator[None]:
    """On a thread of `read_ahead`, let another have the core during this block."""
    pool: _Pool | None = getattr(_this_thread, "pool", None)
    if pool:
        pool.start_spare()
        pool.turns.put(None)
    try:
        yield
    finally:
        if pool:
            pool.turns.get()


def stop_if_abandoned() -> None:
    """Raise if this is a thread of `read_ahead` whose caller has left."""
    pool: _Pool | None = getattr(_this_thread, "pool", None)
    if pool and pool.abandoned:
        raise CancelledError


def _stop_every_pool() -> None:
    for pool in _pools.copy():
        pool.stop()


before_threads_are_joined(_stop_every_pool)
