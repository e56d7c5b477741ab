"""Samples into a batch, for a user's own DataLoader."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import default_collate

from ccgr_data.errors import UsageError
from ccgr_data.loading.memory import Memory
from ccgr_data.modalities import MODALITIES

Sample = dict[str, Any]
Batch = dict[str, Any]


def collate(samples: Sequence[Mapping[str, Any]]) -> Batch:
    """Like torch's default, but zero-pads sequences and adds `<modality>_length`.

    DataLoader(ds, batch_size=16, collate_fn=collate)
    """
    if not isinstance(samples[0], Mapping):
        raise UsageError(f"A transform must return a dict; got {type(samples[0]).__name__}.")
    batch = {}
    for name, first in samples[0].items():
        values = [sample[name] for sample in samples]
        if name not in MODALITIES:
            batch[name] = default_collate(values)
            continue
        for sample, value in zip(samples, values, strict=True):
            check_frame_size(name, sample.get("key"), value.shape, first.shape)
        lengths = [len(value) for value in values]
        padded = len(set(lengths)) > 1
        batch[name] = (
            _pad(list(map(torch.as_tensor, values))) if padded else default_collate(values)
        )
        batch[f"{name}_length"] = torch.tensor(lengths)
    return batch


def _pad(clips: list[torch.Tensor]) -> torch.Tensor:
    longest = max(clips, key=len)
    batch = Memory().empty((len(clips), *longest.shape), longest.dtype)
    for number, clip in enumerate(clips):
        batch[number, : len(clip)] = clip
        batch[number, len(clip) :] = 0
    return batch


def check_frame_size(
    modality: str, key: object, shape: tuple[int, ...], expected: tuple[int, ...]
) -> None:
    if shape[1:] != expected[1:]:
        resizable = MODALITIES[modality].may_be_video
        fix = "Set rgb_size" if resizable else "Give them one size with a transform"
        raise UsageError(
            f"{key} has {modality} frames of {tuple(shape[1:])} in a batch of "
            f"{tuple(expected[1:])}. {fix}."
        )
