"""Putting clips together: into a zero-padded batch, or a list of tensors."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial, reduce
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import default_collate

from ccgr_data._runtime.processes import PerProcess
from ccgr_data.errors import UsageError
from ccgr_data.loading.buffers import Memory
from ccgr_data.modalities import MODALITIES
from ccgr_data.modalities.base import Array, Shape

#: Fields by name. A transform may add any value.
Sample = dict[str, Any]
Batch = dict[str, Any]

_memory = PerProcess(partial(Memory, largest_reused=2**26))  # it lasts as long as the process


class DerivedSample(dict[str, Any]):
    """A sample that says which of its fields are derived modalities, so that they get lengths."""

    derived: frozenset[str] = frozenset()


def declared(sample: Sample, modalities: Iterable[str]) -> Sample:
    """The sample, in a form from which `collate` can tell these modalities."""
    if (derived := frozenset(modalities) - MODALITIES.keys()) and type(sample) is dict:
        sample = DerivedSample(sample)
        sample.derived = frozenset(derived)
    return sample


def collate(samples: Sequence[Mapping[str, Any]]) -> Batch:
    """Like torch's default, but zero-pads sequences and adds `<modality>_length`.

        DataLoader(ds, batch_size=16, collate_fn=collate)

    A transform's own tensors and arrays are padded too. Where their lengths differ and are not a
    modality's, the batch has those as `<field>_length`.
    """
    if not isinstance(samples[0], Mapping):
        raise UsageError(f"A transform must return a dict; got {type(samples[0]).__name__}.")
    of_modalities = {
        name: [len(sample[name]) for sample in samples]
        for name in samples[0]
        if name in MODALITIES or name in getattr(samples[0], "derived", ())
    }
    return _collate(samples, [sample.get("key") for sample in samples], of_modalities)


def _collate(
    samples: Sequence[Mapping[str, Any]], keys: list[object], of_modalities: dict[str, list[int]]
) -> Batch:
    batch: Batch = {}
    for name, first in samples[0].items():
        values = [sample[name] for sample in samples]
        is_array = isinstance(first, torch.Tensor | np.ndarray) and first.ndim > 0
        lengths = list(map(len, values)) if is_array or isinstance(first, list | tuple) else []
        unequal = len(set(lengths)) > 1
        if isinstance(first, Mapping):
            batch[name] = _collate(values, keys, of_modalities)
        elif is_array and (unequal or name in of_modalities):
            batch[name] = _pad(name, keys, lengths, list(map(torch.as_tensor, values)))
            has_lengths = lengths in of_modalities.values() or f"{name}_length" in samples[0]
            if name in of_modalities or not has_lengths:
                batch[f"{name}_length"] = torch.tensor(lengths, dtype=torch.int64)
        elif unequal:
            raise UsageError(
                f"Only tensors and arrays are padded; got {name} as a {type(first).__name__} of "
                f"{min(lengths)} to {max(lengths)} values. Make it a tensor in the transform."
            )
        else:
            batch[name] = default_collate(values)
    return batch


def _pad(
    name: str, keys: list[object], lengths: list[int], clips: list[torch.Tensor]
) -> torch.Tensor:
    dtype = reduce(torch.promote_types, {clip.dtype for clip in clips})
    padded = PaddedClips(name, keys, lengths, partial(_memory.get().empty, dtype=dtype))
    for clip in clips:
        padded.add(as_numpy(clip if clip.dtype == dtype else clip.to(dtype))[None])
    return padded.finish().to(clips[0].device)


class Clips(Protocol):
    """Collects one field's clips, in order."""

    def allocate(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        """Memory to decode the next clip into, which `add` may then not have to copy."""

    def add(self, group: Array) -> None:
        """Take the next few clips, `(n, t, ...)`. Frames past a clip's length are ignored."""


class ClipList:
    """Clips as tensors with memory of their own, so that keeping one does not keep the others."""

    def __init__(self, lengths: Sequence[int], dtype: type[np.generic]) -> None:
        self._lengths, self._dtype = lengths, dtype
        self.tensors: list[torch.Tensor] = []

    def allocate(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        return np.empty(shape, dtype)

    def add(self, group: Array) -> None:
        is_usable = len(group) == 1 and group.dtype == self._dtype and group.flags.carray
        for frames in group:
            clip = frames[: self._lengths[len(self.tensors)]]
            if not is_usable:
                clip = _copy(clip, np.empty(clip.shape, self._dtype))
            self.tensors.append(torch.from_numpy(clip))


class PaddedClips:
    """Clips in one zero-padded tensor `(N, T, ...)`. With `scale`, values are divided by 255."""

    def __init__(
        self,
        name: str,
        keys: Sequence[object],
        lengths: Sequence[int],
        empty: Callable[[Shape], torch.Tensor],
        *,
        scale: bool = False,
    ) -> None:
        self.lengths = lengths
        self._name, self._keys, self._empty, self._scale = name, keys, empty, scale
        self._done = 0
        self._slots: Array | None = None

    def allocate(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        [place] = self._next((1, *shape))
        return place if place.dtype == dtype else np.empty(shape, dtype)

    def add(self, group: Array) -> None:
        place = self._next(group.shape)
        if self._scale:
            np.divide(group, np.float32(255), out=place)
        elif not np.may_share_memory(group, place):  # or it was decoded in its place
            _copy(group, place)
        self._done += len(group)

    def finish(self) -> torch.Tensor:
        if min(self.lengths) < (longest := max(self.lengths)):
            as_numpy(self._batch)[np.arange(longest) >= np.array(self.lengths)[:, None]] = 0
        return self._batch

    def _next(self, shape: Shape) -> Array:
        """The place of the next group of clips. The first group decides the size of a frame."""
        if self._slots is None:
            self._batch = self._empty((len(self.lengths), max(self.lengths), *shape[2:]))
            self._slots = as_numpy(self._batch)
        check_frame_size(self._name, self._keys[self._done], shape[2:], self._slots.shape[2:])
        return self._slots[self._done : self._done + shape[0], : shape[1]]


def check_frame_size(name: str, key: object, frame: Shape, expected: Shape) -> None:
    if frame != expected:
        resizable = name in MODALITIES and MODALITIES[name].may_be_video
        fix = "Set rgb_size" if resizable else "Give them one size with a transform"
        raise UsageError(f"{key} has {name} frames of {frame} in a batch of {expected}. {fix}.")


def as_numpy(tensor: torch.Tensor) -> Array:
    """The same memory for NumPy, which copies on one thread where torch would start more."""
    plain = tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor
    return plain.numpy(force=True)


def _copy(source: Array, target: Array) -> Array:
    has_whole_rows = source.dtype == target.dtype and source.strides[-1] == source.itemsize
    if has_whole_rows and not source.flags.c_contiguous:
        # Seen as one item each, the rows of cropped frames are copied twice as fast.
        row = _opaque(source.shape[-1] * source.itemsize)
        target.view(row)[...] = source.view(row)
    else:
        target[...] = source
    return target


@cache
def _opaque(size: int) -> np.dtype[np.void]:
    return np.dtype((np.void, size))
