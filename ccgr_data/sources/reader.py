"""From a walk's frames to the array that a store holds or a model takes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from PIL import Image, ImageOps

from ccgr_data.catalog.body import PARSING_CLASSES, PARSING_STEP
from ccgr_data.datasets import DatasetInfo
from ccgr_data.errors import DataError
from ccgr_data.modalities.base import Array, Fit, Modality
from ccgr_data.modalities.fitting import bounded, fit_stretched, needs_true_shape
from ccgr_data.modalities.images import GreyImages
from ccgr_data.modalities.parsing import Parsing
from ccgr_data.modalities.ratios import Ratios
from ccgr_data.sources import masks
from ccgr_data.sources.alignment import resize_mask
from ccgr_data.sources.convert import Video, checked_array, read_sequence, same_sequence
from ccgr_data.sources.faults import blaming
from ccgr_data.sources.frames import (
    Frame,
    Frames,
    convert,
    frames_from,
    frames_in,
    ratios_in,
    read_bytes,
)
from ccgr_data.sources.pixels import classes_of, colours_of, grey_of
from ccgr_data.sources.walks import Walk
from ccgr_data.store.format.limits import check_limits
from ccgr_data.store.format.video import count_frames, decode_video

Stored = TypeVar("Stored", bound=Array | Video)

_LAST_CLASS = PARSING_STEP * (len(PARSING_CLASSES) - 1)


def read_walk(
    walk: Walk, modality: Modality, dataset: DatasetInfo | None, align: bool | None = None
) -> Array | Video:
    """The sequence as a store holds it. Raises BadFileError."""
    align = dataset.align if dataset and align is None else align
    reader = Reader(modality, align=align, pads=True)

    def read(walk: Walk) -> Array | Video:
        if modality.may_be_video and walk.ending == ".avi":
            return read_sequence(modality, walk.name, read_bytes(walk))
        return reader.read_copy(walk)

    return _agreed(walk, read)


@dataclass(frozen=True)
class Reader:
    """How walks are read. It holds no state, so threads may share it."""

    modality: Modality
    frame_size: tuple[int, int] = (64, 64)
    fit: Fit | None = None
    align: bool | None = None
    pads: bool = False  #: whether RGB frames of differing sizes are put on one canvas

    def read(self, walk: Walk) -> Array:
        return _agreed(walk, self.read_copy)

    def read_copy(self, walk: Walk) -> Array:
        if isinstance(self.modality, Ratios):
            return ratios_in(walk)
        if self.modality.may_be_video and walk.ending == ".avi":  # just as a store does
            count = count_frames(data := read_bytes(walk))
            return decode_video(data, range(count), self.fit, frames=count)
        return self.prepare(frames_in(walk), walk)

    def prepare(self, frames: Frames, walk: Walk | None = None) -> Array:
        """`walk` has the files that the frames came from, if there are any."""
        if isinstance(self.modality, GreyImages):
            return self._masks(frames, walk)
        if self.modality.may_be_video:
            return self._rgb(frames, walk)
        if not isinstance(frames, np.ndarray):
            frames = _stacked(_arrays(frames, lambda frame: np.asarray(frame.content)))
        return checked_array(self.modality, frames)

    def _rgb(self, frames: Frames, walk: Walk | None) -> Array:
        is_stretched = bool(walk and walk.stretched)
        fit = None if is_stretched else self.fit
        if isinstance(frames, np.ndarray):
            clip = self._planes(frames, fit)
        else:  # fitted one by one, since a video's frames may be many and large
            planes = _arrays(frames, lambda frame: self._planes(colours_of(frame)[None], fit)[0])
            clip = _stacked(_on_one_canvas(planes) if self.pads else planes, ". Set rgb_size")
        if not (walk and is_stretched and self.fit):
            return clip
        if not needs_true_shape(self.fit, clip):
            return self.modality.resize(clip, self.fit)
        return fit_stretched(clip, _true_shapes(walk, len(clip), "rgb_fit='stretch'"), self.fit)

    def _planes(self, clip: Array, fit: Fit | None) -> Array:
        """`(T, 3, H, W)`, from that or from `(T, H, W, 3)`."""
        if clip.ndim == 4 and clip.shape[1] != clip.shape[3] == 3:
            clip = clip.transpose(0, 3, 1, 2)
        clip = checked_array(self.modality, clip)
        return self.modality.resize(clip, fit) if fit else clip

    def _masks(self, frames: Frames, walk: Walk | None) -> Array:
        has_classes, align = isinstance(self.modality, Parsing), self.align
        found = self._classes(frames) if has_classes else self._silhouettes(frames, walk)
        if walk and walk.stretched and align is not False and all(map(_is_square, found)):
            shapes = bounded(_true_shapes(walk, len(found), "align=False (--no-align)"))
            found = [_unstretched(*pair, has_classes) for pair in zip(found, shapes, strict=True)]
            align = True
        elif align is None:
            align = not masks.is_aligned(found, self.frame_size, has_classes=has_classes)
        height, width = self.frame_size
        if align:
            found = masks.aligned(found, height, has_classes=has_classes)
        clip = checked_array(self.modality, _stacked(found, ", so align=False cannot apply"))
        if clip.shape[1] != height or not (extra := width - clip.shape[2]):
            return clip
        if extra < 0:
            return clip[..., -(extra // 2) :][..., :width]
        return np.pad(clip, ((0, 0), (0, 0), (extra // 2, extra - extra // 2)))

    def _silhouettes(self, frames: Frames, walk: Walk | None) -> Array | list[Array]:
        if isinstance(frames, np.ndarray):
            if frames.ndim != 4:  # which has channels
                frames = checked_array(self.modality, frames)
                if not self.align and masks.is_prepared(frames, self.frame_size):
                    return frames
            frames = frames_from(frames, walk.name if walk else "The walk")
        return masks.silhouettes(convert(frames, grey_of))

    def _classes(self, frames: Frames) -> Array | list[Array]:
        """Parsing maps as a store holds them. The whole walk decides if they are class numbers."""
        if isinstance(frames, np.ndarray):
            maps: Array | list[Array] = checked_array(self.modality, frames)
            pixels = np.ravel(maps)
        else:
            maps = _arrays(frames, classes_of)
            pixels = self.modality.as_stored(np.concatenate(maps, axis=None))
            parts = np.split(pixels, np.cumsum([one.size for one in maps])[:-1])
            maps = [part.reshape(one.shape) for part, one in zip(parts, maps, strict=True)]
        counts = np.bincount(pixels[pixels > 0], minlength=256)
        if np.count_nonzero(counts) == 1 or 2 * counts[_LAST_CLASS + 1 :].sum() > counts.sum():
            raise DataError("looks like silhouettes, where parsing has a class for each body part")
        return maps


def _agreed(walk: Walk, read: Callable[[Walk], Stored]) -> Stored:
    """The sequence, if every copy of it is the same."""
    with blaming(walk.name):
        sequence = read(walk)
        if walk.copy and not same_sequence(sequence, _agreed(walk.copy, read)):
            raise DataError(
                f"differs from {walk.copy.name!r}, which is taken for the same sequence. Remove "
                "one or, if it is another modality, give its folder: --files 'MODALITY=FOLDER/*'"
            )
    return sequence


def _arrays(frames: Iterable[Frame], function: Callable[[Frame], Array]) -> list[Array]:
    return [pixels.array for pixels in convert(frames, function)]


def _stacked(frames: Array | list[Array], fix: str = "") -> Array:
    if isinstance(frames, list) and len({frame.shape for frame in frames}) > 1:
        raise DataError(f"has frames of differing sizes{fix}")
    return np.asarray(frames)


def _on_one_canvas(frames: list[Array]) -> list[Array]:
    """Crops `(3, H, W)` scaled to the tallest one's height, and centred on black."""
    height = max(frame.shape[1] for frame in frames)
    width = max(height * frame.shape[2] // frame.shape[1] for frame in frames)
    check_limits(size=len(frames) * 3 * height * width)
    pictures = (Image.fromarray(frame.transpose(1, 2, 0)) for frame in frames)
    return [np.asarray(ImageOps.pad(one, (width, height))).transpose(2, 0, 1) for one in pictures]


def _is_square(mask: Array) -> bool:
    return bool(mask.shape[0] == mask.shape[1])


def _true_shapes(walk: Walk, frames: int, option: str) -> Array:
    if not walk.ratios:
        raise DataError(
            "has crops that were stretched to a square, but no ratios file beside it gives their "
            f"true shape. Add that file, or take them as they are with {option}"
        )
    if len(ratios := ratios_in(walk.ratios)) != frames:
        raise DataError(f"has {frames:,} frames, but {walk.ratios.name!r} has {len(ratios):,}")
    return ratios


def _unstretched(mask: Array, shape: tuple[int, int], has_classes: bool) -> Array:
    width = max(1, len(mask) * shape[1] // shape[0])
    return np.rint(resize_mask(mask, len(mask), width, nearest=has_classes)).astype(np.uint8)
