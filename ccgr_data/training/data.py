"""The data that a run trains, validates and is tested on, through the loader's public names."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ccgr_data import Frames, GaitDataset
from ccgr_data._runtime.filters import FILTERS
from ccgr_data.errors import DataError, UsageError
from ccgr_data.loading import EndlessBatches, Sampler, open_dataset
from ccgr_data.roots import Root
from ccgr_data.training.recipe import Recipe
from ccgr_data.training.settings import Settings

Shapes = dict[str, tuple[int, ...]]


def training_data(recipe: Recipe, root: Root, **arguments: Any) -> GaitDataset:
    """The dataset that cuts the recipe's clips. `arguments` go to the dataset."""
    if recipe.depends_on_store:
        recipe = recipe.for_dataset(_open(recipe, root, **arguments).dataset)
    fewest, most = recipe.frames
    count = most if fewest == most else (fewest, most)
    frames = Frames(count, ordered=recipe.ordered, slack=recipe.slack)
    defaults = {"unequal": "resample", "shuffle": not recipe.balanced}
    return _open(recipe, root, frames=frames, seed=recipe.seed, **defaults | arguments)


def some_training_data(
    recipe: Recipe, root: Root, settings: Settings, keys: list[str] | None
) -> GaitDataset:
    """These sequences, or all that the store has, whatever filters `settings.loader` holds."""
    arguments = {name: value for name, value in settings.loader.items() if name not in FILTERS}
    return training_data(recipe, root, **arguments, split="all", keys=keys)


def keys_of(ds: GaitDataset, ids: NDArray[np.int64]) -> list[str]:
    return ds.table["key"].filter(np.isin(ds.ids, ids)).to_pylist()


def whole_sequences(recipe: Recipe, root: Root, settings: Settings, **filters: Any) -> GaitDataset:
    """A selection as it is tested. Nothing that is meant for training applies to it."""
    return _open(recipe, root, transform=settings.test_transform, **settings.access, **filters)


def _open(recipe: Recipe, root: Root, **arguments: Any) -> GaitDataset:
    rgb: dict[str, Any] = {"rgb_size": recipe.rgb_size, "rgb_fit": recipe.rgb_fit}
    return open_dataset(root, modality=recipe.modalities, **rgb, **arguments)


def training_batches(
    recipe: Recipe,
    ds: GaitDataset,
    device: torch.device,
    threads: int | None,
    sampler: Sampler | None = None,
) -> EndlessBatches:
    """The run's batches. Batch n depends on the seed and n alone, so `seek` resumes them."""
    options: dict[str, Any] = {"device": device, "dtype": torch.float32, "threads": threads}
    ds.set_epoch(0)  # or each further stream of the dataset would have other batches
    if sampler is None and recipe.balanced:
        return ds.identity_batches(*recipe.batch, **options)
    return ds.sampled_batches(sampler or partial(_uniform, math.prod(recipe.batch)), **options)


def _uniform(size: int, ds: GaitDataset, step: int, rng: np.random.Generator) -> NDArray[Any]:
    if size > len(ds.table):
        raise UsageError(f"A batch needs {size} sequences, but the selection has {len(ds.table)}.")
    return rng.choice(len(ds.table), size, replace=False)


def frame_shapes(ds: GaitDataset, *, transformed: bool, what: str) -> Shapes:
    """The shape in which a model sees each modality's frames. Refuses data that has several."""
    for name, shapes in () if transformed else ds.frame_shapes().items():
        if len(shapes) > 1:
            sizes = (
                f"{count:,} of {_size(shape)}, such as {key}"
                for shape, (count, key) in shapes.items()
            )
            raise DataError(
                f"A model needs frames of one size, but the {what} has {name} sequences of "
                f"several: {'; '.join(sizes)}. Resize them, and ingest them again with --replace."
            )
    first = ds[ds.table["key"][0].as_py()]
    if absent := [name for name in ds.modalities if name not in (first or ())]:
        raise UsageError(f"A transform returns the sample as a dict, but {absent[0]} is missing.")
    return {name: tuple(kind.crop(first[name]).shape[1:]) for name, kind in ds.modalities.items()}


def _size(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))
