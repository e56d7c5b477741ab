"""Working ahead on threads, in order, with bounded memory."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from ccgr_data._runtime.private import before_threads_are_joined

T = TypeVar("T")
R = TypeVar("R")

_this_thread = threading.local()
_exiting = threading.Event()
before_threads_are_joined(_exiting.set)


def read_ahead(
    work: Callable[[T], R], items: Iterable[T], threads: int, ahead: int, spare: int = 0
) -> Generator[R, None, None]:
    """`map(work, items)` on threads, at most `ahead` items in front of the caller.

    `threads` run at a time; `spare` more take over from those that are `waiting`. No thread
    outlives the generator. Slow work should call `stop_if_abandoned` now and then.
    """
    abandoned, turns = threading.Event(), threading.Semaphore(threads)
    line: deque[tuple[T, Future[R]]] = deque()

    def serve() -> None:
        _this_thread.abandoned, _this_thread.turns = abandoned, turns
        with turns:
            item, result = line.popleft()  # only now, so that the oldest item goes first
            try:
                stop_if_abandoned()
                result.set_result(work(item))
            except BaseException as error:
                result.set_exception(error)

    pool = ThreadPoolExecutor(threads + spare, "ccgr")
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(Future())
            line.append((item, pending[-1]))
            pool.submit(serve)
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        abandoned.set()
        # The garbage collector may run this on one of the pool's threads, which cannot join itself.
        inside = getattr(_this_thread, "abandoned", None) is abandoned
        pool.shutdown(wait=not inside, cancel_futures=True)


@contextmanager
def waiting() -> Iterator[None]:
    """On a thread of `read_ahead`, let another have the core during this block."""
    turns = getattr(_this_thread, "turns", None) or threading.Semaphore(0)
    turns.release()
    try:
        yield
    finally:
        turns.acquire()


def stop_if_abandoned() -> None:
    """Raise if this is a thread of `read_ahead` whose caller has left."""
    abandoned = getattr(_this_thread, "abandoned", None)
    if abandoned and (abandoned.is_set() or _exiting.is_set()):
        raise CancelledError
