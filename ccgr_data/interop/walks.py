"""One walk from outside CCGR, prepared as a model's training data was."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ccgr_data._runtime.files import user_path
from ccgr_data.errors import DataError, UsageError
from ccgr_data.loading import transforms
from ccgr_data.loading.arguments import height_and_width
from ccgr_data.modalities import MODALITIES, Fit, Modality, make_fit, modality_name
from ccgr_data.modalities.base import Array
from ccgr_data.modalities.derived import Undescribed
from ccgr_data.modalities.images import GreyImages
from ccgr_data.modalities.parsing import Parsing
from ccgr_data.sources.convert import checked_array
from ccgr_data.sources.unpickle import load_array
from ccgr_data.sources.walk_files import (
    blaming,
    candidates,
    describe_candidates,
    is_picture_file,
    read_file,
    read_pictures,
)
from ccgr_data.store.format.video import count_frames, decode_video

Size = int | tuple[int, int]

# OpenGait drops a raw mask whose pixels sum to this or less: under 40 white pixels.
_NEARLY_EMPTY = 10_000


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
        prepare_walk("walks/anna")      a folder of pictures, or a pickle or .npy file

    The other arguments are those of `SequenceFolder`.
    """
    preparation = Preparation.of(modality, frame_size, rgb_size, rgb_fit, align)
    if not isinstance(walk, str | os.PathLike):
        with blaming("The walk"):
            return preparation.from_frames(_arrays(walk))
    if not (path := user_path(walk)).exists():
        raise UsageError(f"There is no file or folder at {path}.")
    if path.is_dir():
        return preparation.from_folder(path, files)
    return preparation.from_files(path.parent, [path.name])


@dataclass(frozen=True)
class Preparation:
    """How a walk's files or arrays become the frames that a model takes."""

    modality: Modality
    frame_size: tuple[int, int]
    fit: Fit | None
    align: bool | None

    @classmethod
    def of(
        cls,
        modality: str | None = None,
        frame_size: Size | None = None,
        rgb_size: Size | None = None,
        rgb_fit: str | None = None,
        align: bool | None = None,
    ) -> "Preparation":
        name = modality_name(modality or "silhouette")
        return cls(
            MODALITIES.get(name) or Undescribed(name),
            height_and_width("frame_size", frame_size) or (64, 64),
            make_fit(height_and_width("rgb_size", rgb_size), rgb_fit or "stretch"),
            align,
        )

    def agrees_with(self, other: "Preparation") -> bool:
        """Whether a model sees the same frames either way, after its own cut."""
        shapes = {
            transforms.crop(np.empty(own.frame_size, np.uint8)).shape for own in (self, other)
        }
        return len(shapes) == 1 and (self.modality.name, self.fit) == (
            other.modality.name,
            other.fit,
        )

    def from_folder(self, folder: Path, pattern: str | None) -> Tensor:
        with blaming(folder):
            names = (entry.name for entry in os.scandir(folder) if not entry.is_dir())
            found = candidates(names, pattern, self.modality)
            if not found:
                raise DataError(f"has no {pattern or 'pictures, pickle or .npy file'}")
        if len(found) > 1:
            raise UsageError(describe_candidates(folder, found))
        return self.from_files(folder, found[0])

    def from_files(self, folder: Path, names: Sequence[str]) -> Tensor:
        if is_picture_file(names[0]):
            with blaming(folder):
                return self.from_frames(read_pictures(folder, names, self.modality))
        with blaming(folder / names[0]):
            data = read_file(folder / names[0])
            if self.modality.may_be_video and names[0].lower().endswith(".avi"):
                count = count_frames(data)
                return torch.from_numpy(decode_video(data, range(count), self.fit, frames=count))
            return self.from_frames(load_array(data))

    def from_frames(self, frames: Array | list[Array]) -> Tensor:
        """`frames` is one array, or a list of frames whose sizes may differ."""
        if isinstance(frames, list) and len({frame.shape for frame in frames}) <= 1:
            frames = np.array(frames)
        if isinstance(self.modality, GreyImages):
            return self._masks(frames)
        if isinstance(frames, np.ndarray):
            return self._fitted(frames)
        if not (self.fit and self.modality.may_be_video):
            fix = ". Set rgb_size" * self.modality.may_be_video
            raise DataError(f"has frames of differing sizes{fix}")
        return torch.cat([self._fitted(frame[None]) for frame in frames])

    def _fitted(self, frames: Array) -> Tensor:
        channels_last = frames.ndim == 4 and frames.shape[1] != frames.shape[3] == 3
        if self.modality.may_be_video and channels_last:
            frames = frames.transpose(0, 3, 1, 2)
        frames = self.modality.as_loaded(checked_array(self.modality, frames))
        if self.fit:
            frames = self.modality.resize(frames, self.fit)
        return torch.from_numpy(np.array(frames, getattr(self.modality, "dtype", None), order="C"))

    def _masks(self, frames: Array | list[Array]) -> Tensor:
        masks = self._on_one_scale(frames)
        height, width = self.frame_size
        is_raw = any(
            mask.shape[0] != height or mask.shape[1] > max(height, width) for mask in masks
        )
        if self.align or (self.align is None and (is_raw or isinstance(masks, list))):
            has_classes = isinstance(self.modality, Parsing)
            masses = (255 * np.count_nonzero(m) if has_classes else m.sum() for m in masks)
            kept = [mask for mask, mass in zip(masks, masses, strict=True) if mass > _NEARLY_EMPTY]
            if not kept:
                raise DataError("shows no person: each of its masks has under 40 white pixels")
            aligned = transforms.align(kept, height, nearest=has_classes)
        elif isinstance(masks, list):
            raise DataError("has masks of differing sizes, so align=False cannot apply")
        else:
            aligned = torch.from_numpy(np.array(masks, order="C"))
        extra = width - aligned.shape[-1] if aligned.shape[-2] == height else 0
        return pad(aligned, (extra // 2, extra - extra // 2))  # negative padding cuts

    def _on_one_scale(self, frames: Array | list[Array]) -> Array | list[Array]:
        """Masks as a store would hold them. The whole walk decides if they are 0 and 1."""
        if isinstance(frames, np.ndarray):
            return checked_array(self.modality, frames)
        if shape := next((frame.shape for frame in frames if frame.ndim != 2), None):
            raise DataError(f"has a mask of shape {shape}, where masks are (H, W)")
        pixels = np.concatenate([frame.ravel() for frame in frames])
        pixels = checked_array(self.modality, pixels[None, None]).ravel()
        parts = np.split(pixels, np.cumsum([frame.size for frame in frames])[:-1])
        return [part.reshape(frame.shape) for part, frame in zip(parts, frames, strict=True)]


def _arrays(walk: Any) -> Array | list[Array]:
    if isinstance(walk, Tensor):
        return walk.numpy(force=True)
    if isinstance(walk, np.ndarray) and not walk.dtype.hasobject:
        return walk
    if not isinstance(walk, Iterable):
        raise UsageError(
            f"A walk is an array, a list of frames or a folder; got a {type(walk).__name__}."
        )
    return [np.asarray(_arrays(frame) if torch.is_tensor(frame) else frame) for frame in walk]
