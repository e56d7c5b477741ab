"""How much of its time some work holds the GIL."""

import random
import resource
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor


def share_under_the_gil(work: Callable[[], object]) -> float:
    """Wake up at random times while `work` runs on a thread, and see how often the GIL is taken.

    A sleep is one voluntary context switch, and waiting for the GIL after it is another.
    """
    waited = []
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(work)
        while not running.done():
            before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
            time.sleep(random.uniform(0.0005, 0.0015))
            waited.append(resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw > before + 1)
        running.result()
    return sum(waited) / len(waited)
