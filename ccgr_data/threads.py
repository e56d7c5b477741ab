"""Working ahead on threads, in order, with bounded memory."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_this_thread = threading.local()
# Python joins a pool's threads before it runs `atexit`, so only this hook comes in time.
_exiting = threading.Event()
threading._register_atexit(_exiting.set)  # type: ignore[attr-defined]


def read_ahead(
    work: Callable[[T], R], items: Iterable[T], threads: int, ahead: int
) -> Generator[R, None, None]:
    """`map(work, items)` on threads, at most `ahead` items in front of the caller.

    No thread outlives the generator. Slow work should call `stop_if_abandoned` now and then.
    """
    abandoned = threading.Event()
    pool = ThreadPoolExecutor(threads, "ccgr", setattr, (_this_thread, "abandoned", abandoned))
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        abandoned.set()
        # The garbage collector may run this on one of the pool's threads, which cannot join itself.
        inside = getattr(_this_thread, "abandoned", None) is abandoned
        pool.shutdown(wait=not inside, cancel_futures=True)


def stop_if_abandoned() -> None:
    """Raise if this is a thread of `read_ahead` whose caller has left."""
    abandoned = getattr(_this_thread, "abandoned", None)
    if abandoned and (abandoned.is_set() or _exiting.is_set()):
        raise CancelledError
