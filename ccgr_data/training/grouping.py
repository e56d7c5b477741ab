"""Gathering whole sequences into groups of like length, which waste little work on padding."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ccgr_data.loading import Sample
from ccgr_data.loading.clips import same_moments
from ccgr_data.training.inputs import ByModality
from ccgr_data.training.models.timeline import LENGTH_ROUNDING

# A window is sorted by length, so the larger it is, the more alike its groups are.
_WINDOW_BYTES, _WINDOW_SEQUENCES = 2**28, 2048
# A group has this many frames of 64 x 64. Of smaller frames it may have up to 8 times as many.
_FRAMES = {"cpu": 256, "cuda": 2048}


class WholeSequence(NamedTuple):
    key: str
    length: int
    clips: ByModality


Sequences = Sequence[WholeSequence]


def windows(
    samples: Iterable[Sample], modalities: Sequence[str], longest: int | None
) -> Iterator[Sequences]:
    """Consecutive samples, cut at `longest`. A sample's modalities get one length, as in a clip."""
    window, size = [], 0
    for sample in samples:
        clips = {name: torch.as_tensor(sample[name]) for name in modalities}
        shortest = min(map(len, clips.values()))
        for name, clip in clips.items():
            if len(clip) > shortest:
                clip = clip[same_moments(np.arange(shortest), len(clip), shortest)]
            clips[name] = clip[:longest]
            size += clip.nbytes
        window.append(WholeSequence(sample["key"], min(shortest, longest or shortest), clips))
        if size >= _WINDOW_BYTES or len(window) == _WINDOW_SEQUENCES:
            yield window
            window, size = [], 0
    if window:
        yield window


def groups_of(window: Sequences, device: torch.device, may_pad: bool) -> Iterator[list[int]]:
    """The places of each group's sequences. Without padding, a group has one length."""
    forms = [tuple(clip.shape[1:] for clip in one.clips.values()) for one in window]
    values = sum(shape.numel() for shape in forms[0])
    budget = _FRAMES[device.type] * min(8, 64 * 64 / values)
    group: list[int] = []
    for place in sorted(range(len(window)), key=lambda n: (forms[n], -window[n].length)):
        if group:
            longest = window[group[0]].length
            fits = (len(group) + 1) * _room(longest, device, may_pad) <= budget
            alike = forms[place] == forms[group[0]] and (may_pad or window[place].length == longest)
            if not (fits and alike):
                yield group
                group = []
        group.append(place)
    yield group


def padded(group: Sequences, device: torch.device, may_pad: bool) -> tuple[ByModality, ByModality]:
    """A group's clips, on their way to the device, and their lengths."""
    lengths = torch.tensor([sequence.length for sequence in group])
    room, clips = _room(int(lengths.max()), device, may_pad), {}
    for name, first in group[0].clips.items():
        shape = (len(group), room, *first.shape[1:])
        batch = torch.empty(shape, dtype=first.dtype, pin_memory=device.type == "cuda")
        for slot, sequence in zip(batch.numpy(), group, strict=True):
            slot[: sequence.length], slot[sequence.length :] = sequence.clips[name].numpy(), 0
        clips[name] = batch.to(device, non_blocking=True)
    return clips, dict.fromkeys(clips, lengths)


def _room(longest: int, device: torch.device, may_pad: bool) -> int:
    return longest + -longest % LENGTH_ROUNDING.get(device.type, 1) if may_pad else longest
