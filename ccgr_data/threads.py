"""Working ahead on threads, in order, with bounded memory."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_this_thread = threading.local()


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
    if hasattr(_this_thread, "abandoned") and _this_thread.abandoned.is_set():
        raise CancelledError
