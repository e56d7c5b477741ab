"""Samples into a batch, for a user's own DataLoader."""

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from ccgr_data._runtime.processes import PerProcess
from ccgr_data.errors import UsageError
from ccgr_data.loading.buffers import Memory
from ccgr_data.loading.padding import as_array, padded
from ccgr_data.modalities import MODALITIES

#: Fields by name. A transform may add any value.
Sample = dict[str, Any]
Batch = dict[str, Any]

_memory = PerProcess(partial(Memory, largest_reused=2**26))  # it lasts as long as the process


def collate(samples: Sequence[Mapping[str, Any]]) -> Batch:
    """Like torch's default, but zero-pads sequences and adds `<modality>_length`.

        DataLoader(ds, batch_size=16, collate_fn=collate)

    A transform's own tensors and arrays are padded too. Where their lengths differ and are not a
    modality's, the batch has those as `<field>_length`.
    """
    if not isinstance(samples[0], Mapping):
        raise UsageError(f"A transform must return a dict; got {type(samples[0]).__name__}.")
    of_modalities = {
        name: [len(sample[name]) for sample in samples] for name in MODALITIES if name in samples[0]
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
        elif is_array and (unequal or name in MODALITIES):
            batch[name] = _pad(name, keys, lengths, list(map(torch.as_tensor, values)))
            has_lengths = lengths in of_modalities.values() or f"{name}_length" in samples[0]
            if name in MODALITIES or not has_lengths:
                batch[f"{name}_length"] = torch.tensor(lengths)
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
    groups = (as_array(clip if clip.dtype == dtype else clip.to(dtype))[None] for clip in clips)
    batch = padded(name, keys, lengths, groups, partial(_memory.get().empty, dtype=dtype))
    return batch.to(clips[0].device)
