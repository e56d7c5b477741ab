"""Tiny recipes, random batches shaped as the loader's are, and stores of noise."""

from itertools import cycle
from pathlib import Path

import numpy as np
import torch

from ccgr_data.ingest import ingest
from ccgr_data.store import Location
from ccgr_data.training import Recipe
from tests import trees

TINY = ("--width=0.0625", "--batch=2x2", "--frames=2-4", "--device=cpu")


def tiny(model="gaitbase", **changes):
    """The full set's recipe, unless `mini=None` leaves that to the store."""
    small = {"width": 1 / 16, "batch": (2, 2), "frames": 4, "mini": False}
    return Recipe.paper(model, **small | changes)


def random_clips(model, lengths, seed=0):
    """Model input whose padding is noise, so that any use of it shows."""
    shape = (17, 3) if tiny(model).modality == "pose" else (64, 44)
    generator = torch.Generator().manual_seed(seed)
    clips = torch.rand(len(lengths), max(lengths), *shape, generator=generator)
    return clips, torch.tensor(lengths)


def random_batch(recipe, lengths, device="cpu"):
    shape = (17, 3) if recipe.modality == "pose" else (64, 64)
    clips = torch.rand(len(lengths), max(lengths), *shape, generator=torch.manual_seed(0))
    return {
        recipe.modality: clips.to(device),
        f"{recipe.modality}_length": torch.tensor(lengths),
        "label": (torch.arange(len(lengths)) // recipe.batch[1]).to(device),
    }


def make_store(folder, keys, lengths=(2, 5, 3, 7), also=(), side=64, **options):
    random = np.random.default_rng(0)
    for key, length in zip(keys, cycle(lengths)):
        frames = random.integers(0, 256, (length, side, side), np.uint8)
        trees.put(folder / "tree", key, "silhouette", frames)
        for modality in also:  # one frame longer, as modalities may be
            trees.put(folder / "tree", key, modality, trees.array_for(key, modality, length + 1))
    ingest([folder / "tree"], Location(folder / "store"), **options)
    return folder / "store"


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))
