"""The way that users load CCGR today, written plainly: one pickle a sequence.

It unpickles the tree, so give it only a tree that you trust.
"""

import pickle
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset


class Pickles(Dataset[tuple[np.ndarray, int]]):
    def __init__(self, paths: list[Path], labels: list[int], delay: float = 0) -> None:
        self.paths, self.labels, self.delay = paths, labels, delay

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        if self.delay:
            time.sleep(self.delay)
        with self.paths[index].open("rb") as file:
            return pickle.load(file), self.labels[index]


@cache
def _listed(tree: Path, delay: float, tag: str) -> Pickles:
    """The training subjects of a tree in CCGR's layout."""
    paths = [p for p in sorted(Path(tree).glob(f"*/*/*/*{tag}*.pkl")) if int(p.parts[-4]) <= 600]
    subjects = sorted({path.parts[-4] for path in paths})
    return Pickles(paths, [subjects.index(path.parts[-4]) for path in paths], delay)


class IdentitySampler:
    def __init__(self, labels: list[int], subjects: int, sequences: int) -> None:
        self.subjects, self.sequences = subjects, sequences
        self.rows = defaultdict(list)
        for row, label in enumerate(labels):
            self.rows[label].append(row)

    def __iter__(self) -> Iterator[list[int]]:
        everyone = list(self.rows.values())
        while True:
            chosen = random.sample(everyone, self.subjects)
            yield [row for rows in chosen for row in pick(rows, self.sequences)]


def pick(population: Any, count: int) -> list[int]:
    if len(population) < count:
        return random.choices(population, k=count)
    return random.sample(population, count)


def collate(items: list[tuple[np.ndarray, int]], floats: bool) -> tuple[torch.Tensor, torch.Tensor]:
    clips = np.stack([frames[pick(range(len(frames)), 30)] for frames, _ in items])
    clips = clips[..., 10:-10] if clips.ndim == 4 else clips
    clips = clips / np.float32(255) if floats else clips
    return torch.from_numpy(clips), torch.tensor([label for _, label in items])


def pickle_loader(
    tree: Path,
    workers: int = 0,
    floats: bool = True,
    delay: float = 0,
    *,
    rgb: bool = False,
    **options: Any,
) -> DataLoader:
    """Endless (clips, labels) for 8 train subjects x 16 sequences (4 of RGB) x 30 frames.

    `delay` is added to the reading of each file.
    """
    dataset = _listed(tree, delay, "rgb" if rgb else "sil")
    return DataLoader(
        dataset,
        batch_sampler=IdentitySampler(dataset.labels, 8, 4 if rgb else 16),
        collate_fn=partial(collate, floats=floats),
        num_workers=workers,
        **options,
    )
