"""An estimate of the training time of several runs, from a few steps of each on this machine."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from ccgr_data.roots import Root, open_store
from ccgr_data.training import Recipe, Settings, Trainer, read_log, training_data
from ccgr_data.training.data import training_batches
from ccgr_data.training.distributed import on_first_rank, print_on_rank0

_WARM_STEPS, _TIMED_STEPS = 2, 3


def print_duration(
    runs: Mapping[Path, Recipe],
    root: Root,
    options: Mapping[str, Any],
    settings: Settings,
    device: torch.device,
) -> None:
    """`options` are those of `train`. A run that cannot train, as for lack of memory, fails now."""
    dataset = open_store(root, **settings.access).dataset
    done = on_first_rank(lambda: {run: _last_step(run) for run in runs})
    total = 0.0
    for run, given in runs.items():
        recipe = given.for_dataset(dataset)
        if (left := recipe.steps - done[run]) > 0:
            seconds = left * _seconds_per_step(recipe, root, options, settings, device)
            print_on_rank0(f"{run.name}: {left:,} steps to go, in about {_in_words(seconds)}.")
            total += seconds
    print_on_rank0(
        f"Training will take about {_in_words(total)} in all. Embedding and scoring come on top."
    )


def _last_step(run: Path) -> int:
    return max((line["step"] for line in read_log(run)), default=0)


def _seconds_per_step(
    recipe: Recipe, root: Root, options: Mapping[str, Any], settings: Settings, device: torch.device
) -> float:
    ds = training_data(recipe, root, **{**(options.get("filters") or {}), **settings.loader})
    stream = training_batches(recipe, ds, device, settings.threads, options.get("sampler"))
    trainer = Trainer(
        recipe, ds, device, precision=settings.precision, recompute=settings.recompute
    )
    with closing(trainer):
        batch = next(iter(stream))  # one batch throughout, since each new shape is slow at first
        trainer.fit_memory(batch)
        for count in (_WARM_STEPS, _TIMED_STEPS):
            start = perf_counter()
            losses = [trainer.step(batch)["loss"] for _ in range(count)]
            losses[-1].item()  # waits for the GPU
    return (perf_counter() - start) / _TIMED_STEPS * recipe.accumulate


def _in_words(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} seconds"
