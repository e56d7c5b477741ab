"""About how long some runs will take, from a few steps of each on this machine."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from ccgr_data.roots import Root, open_store
from ccgr_data.training import Recipe, Settings, Trainer, read_log, training_data
from ccgr_data.training.data import endless, training_batches
from ccgr_data.training.distributed import on_first_rank, say

_WARM_STEPS, _TIMED_STEPS = 2, 3


def say_duration(
    runs: Mapping[Path, Recipe],
    root: Root,
    filters: Mapping[str, Any],
    settings: Settings,
    device: torch.device,
) -> None:
    """Trying each run also shows at once if one cannot train, such as for lack of memory."""
    mini = open_store(root, **settings.access).mini
    done = on_first_rank(lambda: {run: _last_step(run) for run in runs})
    total = 0.0
    for run, given in runs.items():
        recipe = given.for_store(mini=mini)
        if (left := recipe.steps - done[run]) > 0:
            seconds = left * _seconds_a_step(recipe, root, filters, settings, device)
            say(f"{run.name}: {left:,} steps to go, in about {_in_words(seconds)}.")
            total += seconds
    say(f"Training will take about {_in_words(total)} in all. Embedding and scoring come on top.")


def _last_step(run: Path) -> int:
    return max((line["step"] for line in read_log(run)), default=0)


def _seconds_a_step(
    recipe: Recipe, root: Root, filters: Mapping[str, Any], settings: Settings, device: torch.device
) -> float:
    ds = training_data(recipe, root, **{**filters, **settings.loader})
    stream = training_batches(recipe, ds, device, settings.threads)
    trainer = Trainer(recipe, len(ds.subjects), device, precision=settings.precision)
    with closing(trainer), closing(endless(stream, recipe)) as batches:
        batch = next(batches)  # one batch throughout, since each new shape is slow at first
        for count in (_WARM_STEPS, _TIMED_STEPS):
            start = perf_counter()
            losses = [trainer.step(batch)["loss"] for _ in range(count)]
            losses[-1].item()  # waits for the GPU
    return (perf_counter() - start) / _TIMED_STEPS


def _in_words(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} seconds"
