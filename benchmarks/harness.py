"""Timing contenders fairly, and printing results beside their targets."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice, repeat
from typing import Any, TypeVar

import numpy as np

ROUNDS = 5

T = TypeVar("T")
#: Does some work, and returns the seconds that count.
Trial = Callable[[], float]


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def drain(items: Iterable[Any], count: int | None = None) -> int:
    return sum(1 for _ in islice(items, count))


def forever(passes: Iterable[Any]) -> Iterator[Any]:
    return chain.from_iterable(repeat(passes))


def wall_and_cpu(make: Callable[[], Iterable[Any]], count: int, warm: int) -> tuple[float, float]:
    """Seconds an item over `count` items of a new stream, after `warm` untimed ones.

    The second figure is the CPU time of all of this process's threads.
    """
    items = chain.from_iterable(make() for _ in range(1))  # with no warming, making it is timed
    drain(items, warm)
    start = time.process_time()
    taken = seconds(lambda: drain(items, count))
    return taken / count, (time.process_time() - start) / count


def per_item(make: Callable[[], Iterable[Any]], count: int, warm: int = 10) -> Trial:
    return lambda: wall_and_cpu(make, count, warm)[0]


def _touch_free_memory() -> None:
    """A virtual machine's host takes back idle memory, and the first trial to use it would pay."""
    np.ones(2**30, np.uint8)


def take_turns(
    trials: Mapping[str, Callable[[], T]], rounds: int, budget: float = math.inf
) -> dict[str, list[T]]:
    """Each trial's results. They take turns, so that the machine's moods touch all alike.

    After the first, no round starts that would end more than `budget` seconds from now.
    """
    results: dict[str, list[T]] = {name: [] for name in trials}
    start = time.perf_counter()
    for done in range(1, rounds + 1):
        for name, trial in trials.items():
            _touch_free_memory()
            results[name].append(trial())
        if done < rounds and (time.perf_counter() - start) * (done + 1) / done > budget:
            print(f"    Time allowed {done} of {rounds} rounds.")
            break
    return results


def race(
    trials: Mapping[str, Trial], rounds: int = ROUNDS, budget: float = math.inf
) -> dict[str, float]:
    """The median of each trial."""
    results = take_turns(trials, rounds, budget)
    return {name: statistics.median(times) for name, times in results.items()}


def best(times: Mapping[str, float], prefix: str) -> float:
    return min(time for name, time in times.items() if name.startswith(prefix))


def show(times: Mapping[str, float], unit: str = "ms a batch", scale: float = 1e3) -> None:
    for name, value in times.items():
        print(f"    {name:<52}{value * scale:>10,.2f} {unit}", flush=True)


def judge(what: str, value: float, *, at_least: float = 0, at_most: float = 0) -> None:
    met = value >= at_least if at_least else value <= at_most
    target = f"at least {at_least:g}" if at_least else f"at most {at_most:g}"
    print(f"{'met   ' if met else 'MISSED'} {what}: {value:,.2f} ({target})", flush=True)


def judge_speed(times: Mapping[str, float], ours: str, peer: str, at_least: float) -> None:
    """How many times as fast `ours` is as the best of the trials whose names start with `peer`."""
    if any(name.startswith(peer) for name in times):
        judge(f"{ours} / {peer}", best(times, peer) / times[ours], at_least=at_least)
    else:
        print(f"not run {ours} / {peer}")
