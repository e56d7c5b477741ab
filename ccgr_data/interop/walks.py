"""One walk from outside a store, prepared as a model's training data was."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ccgr_data._runtime.files import user_path
from ccgr_data.errors import UsageError
from ccgr_data.loading.arguments import height_and_width
from ccgr_data.modalities import MODALITIES, make_fit, modality_name
from ccgr_data.modalities.base import Array
from ccgr_data.modalities.derived import Undescribed
from ccgr_data.sources.archives import Source
from ccgr_data.sources.faults import blaming
from ccgr_data.sources.frames import as_array, frame_in, frames_from
from ccgr_data.sources.reader import Reader
from ccgr_data.sources.walks import file_entry, walk_at

Size = int | tuple[int, int]


def prepare_walk(
    walk: Any,
    *,
    modality: str = "silhouette",
    frame_size: Size | None = None,
    rgb_size: Size | None = None,
    rgb_fit: str | None = None,
    align: bool | None = None,
    files: str | None = None,
) -> Tensor:
    """One walk's frames `(T, ...)`, as `SequenceFolder` would give them.

        prepare_walk(masks)             an array (T, H, W), or a list of masks of any sizes
        prepare_walk("walks/anna")      a folder of frames, or a video, pickle or .npy file

    A list may also hold paths, and None for a frame with no detection. The other arguments are
    those of `SequenceFolder`.
    """
    reader = make_reader(modality, frame_size, rgb_size, rgb_fit, align)
    if isinstance(walk, str | os.PathLike):
        return as_tensor(reader, reader.read(walk_at(_existing(walk), reader.modality.name, files)))
    if not isinstance(walk, Iterable):
        raise UsageError(
            f"A walk is an array, a list of frames or a folder; got a {type(walk).__name__}."
        )
    with blaming("The walk"):
        is_array = isinstance(walk, Tensor | np.ndarray) and walk.dtype != np.dtype(object)
        frames = as_array(walk) if is_array else frames_from(map(_opened, walk), "The walk")
        return as_tensor(reader, reader.prepare(frames))


def make_reader(
    modality: str | None = None,
    frame_size: Size | None = None,
    rgb_size: Size | None = None,
    rgb_fit: str | None = None,
    align: bool | None = None,
) -> Reader:
    name = modality_name(modality or "silhouette")
    return Reader(
        MODALITIES.get(name) or Undescribed(name),
        height_and_width("frame_size", frame_size) or (64, 64),
        make_fit(height_and_width("rgb_size", rgb_size), rgb_fit or "stretch"),
        align,
    )


def as_tensor(reader: Reader, stored: Array) -> Tensor:
    dtype = getattr(reader.modality, "dtype", None)
    return torch.from_numpy(np.array(reader.modality.as_loaded(stored), dtype, order="C"))


def _existing(given: Any) -> Path:
    if not (path := user_path(given)).exists():
        raise UsageError(f"There is no file or folder at {path}.")
    return path


def _opened(frame: Any) -> Any:
    if not isinstance(frame, str | os.PathLike):
        return frame
    path = _existing(frame)
    return frame_in(Source(path.parent), file_entry(path))
