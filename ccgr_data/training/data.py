"""The data that a run trains on."""

import math
from collections.abc import Generator
from typing import Any

import numpy as np
import torch

from ccgr_data import CCGR, Frames
from ccgr_data._runtime.ranks import current_rank
from ccgr_data.catalog.keys import format_key
from ccgr_data.errors import DataError, UsageError
from ccgr_data.loading import Batch, Batches, IdentityBatches
from ccgr_data.modalities import MODALITIES
from ccgr_data.roots import Root
from ccgr_data.training.recipe import Recipe

Shapes = dict[str, tuple[int, ...]]


def training_data(recipe: Recipe, root: Root, **arguments: Any) -> CCGR:
    """The dataset that cuts the recipe's clips. `arguments` go to `CCGR`."""
    fewest, most = recipe.frames
    count = most if fewest == most else (fewest, most)
    return CCGR(
        root,
        modality=recipe.modalities,
        frames=Frames(count, ordered=recipe.ordered, slack=recipe.slack),
        rgb_size=recipe.rgb_size,
        seed=recipe.seed,
        **{"unequal": "resample", **arguments, **({} if recipe.balanced else {"shuffle": True})},
    )


def training_batches(
    recipe: Recipe, ds: CCGR, device: torch.device, threads: int | None
) -> IdentityBatches | Batches:
    """A stream whose state resumes the run. `endless` makes its batches."""
    options: dict[str, Any] = {"device": device, "dtype": torch.float32, "threads": threads}
    if recipe.balanced:
        return ds.identity_batches(*recipe.batch, **options)
    if (size := math.prod(recipe.batch)) > len(ds.table):
        raise UsageError(f"A batch needs {size} sequences, but the selection has {len(ds.table)}.")
    return ds.batches(size // current_rank().world_size, **options)


def endless(stream: IdentityBatches | Batches, recipe: Recipe) -> Generator[Batch, None, None]:
    """Pass after pass, without the smaller batch that may end one."""
    size = math.prod(recipe.batch) // current_rank().world_size
    while True:
        yield from (batch for batch in stream if len(batch["label"]) == size)


def frame_shapes(ds: CCGR, *, transformed: bool, what: str) -> Shapes:
    """The shape in which a model sees each modality's frames. Refuses data that has several."""
    subset, shapes = ds._subset, {}
    first = ds[format_key(subset.codes[0])]
    for name, rows in subset.rows.items():
        modality = MODALITIES[name]
        shapes[name] = tuple(modality.crop(first[name]).shape[1:])
        if transformed or modality.may_be_video or name not in subset.stored:
            continue  # these get their size as they are loaded
        stored = subset.store.frame_shapes(name, rows)
        if len({modality.as_loaded(np.empty((1, *shape))).shape for shape in stored}) > 1:
            sizes = (
                f"{len(codes):,} of {_size(shape)}, such as {format_key(codes[0])}"
                for shape, codes in stored.items()
            )
            raise DataError(
                f"A model needs frames of one size, but the {what} has {name} sequences of "
                f"several: {'; '.join(sizes)}. Resize them, and ingest them again with --replace."
            )
    return shapes


def check_shapes(trained: Shapes, tested: Shapes) -> None:
    for name in trained.keys() & tested.keys():
        if trained[name] != tested[name]:
            raise DataError(
                f"The model trains on {name} frames of {_size(trained[name])} once cut, but the "
                f"test set's are {_size(tested[name])}, so a score would mislead. Ingest both at "
                "one size, or give Settings a test_transform that resizes them."
            )


def _size(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))
