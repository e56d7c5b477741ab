"""Timing contenders fairly, and printing results beside their targets."""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice, repeat
from typing import Any

import zstandard

from ccgr_data._runtime.threads import read_ahead

ROUNDS = 5


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def drain(items: Iterable[Any], count: int | None = None) -> int:
    return sum(1 for _ in islice(items, count))


def forever(passes: Iterable[Any]) -> Iterator[Any]:
    return chain.from_iterable(repeat(passes))


def per_item(make: Callable[[], Iterable[Any]], count: int, warm: int = 10) -> Callable[[], float]:
    """A trial: seconds an item over `count` items of a new stream, after `warm` untimed ones."""

    def trial() -> float:
        items = iter(make())
        drain(items, warm)
        return seconds(lambda: drain(items, count)) / count

    return trial


def race(trials: Mapping[str, Callable[[], float]], rounds: int = ROUNDS) -> dict[str, float]:
    """The median of each trial. They take turns, so that the machine's moods touch all alike."""
    results = [{name: trial() for name, trial in trials.items()} for _ in range(rounds)]
    return {name: statistics.median(result[name] for result in results) for name in trials}


def best(times: Mapping[str, float], prefix: str) -> float:
    return min(time for name, time in times.items() if name.startswith(prefix))


def bare_zstd(batches: Iterable[list[Any]], threads: int) -> Iterator[None]:
    """The floor: decompress members that are already in memory, and throw the result away."""

    def decompress(members: list[Any]) -> None:
        decompressor = zstandard.ZstdDecompressor()
        for member in members:
            decompressor.decompress(member)

    return read_ahead(decompress, batches, threads, threads + 1)


def show(times: Mapping[str, float], unit: str = "ms a batch", scale: float = 1e3) -> None:
    for name, value in times.items():
        print(f"    {name:<52}{value * scale:>10,.2f} {unit}", flush=True)


def judge(what: str, value: float, *, at_least: float = 0, at_most: float = 0) -> None:
    met = value >= at_least if at_least else value <= at_most
    target = f"at least {at_least:g}" if at_least else f"at most {at_most:g}"
    print(f"{'met   ' if met else 'MISSED'} {what}: {value:,.2f} ({target})", flush=True)
