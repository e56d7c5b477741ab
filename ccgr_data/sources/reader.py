"""From a walk's frames to the array that a store holds or a model takes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from PIL import Image, ImageOps

from ccgr_data.datasets import DatasetInfo
from ccgr_data.errors import DataError
from ccgr_data.modalities.base import Array, Fit, Modality, without_loss
from ccgr_data.modalities.fitting import fit_stretched, needs_true_shape
from ccgr_data.modalities.images import GreyImages
from ccgr_data.modalities.parsing import Parsing
from ccgr_data.modalities.ratios import Ratios
from ccgr_data.sources import masks
from ccgr_data.sources.alignment import resize_mask
from ccgr_data.sources.convert import Video, checked_array, read_sequence, same_sequence
from ccgr_data.sources.faults import blaming
from ccgr_data.sources.frames import Frame, Frames, frames_in, ratios_in, read_bytes
from ccgr_data.sources.walks import Walk
from ccgr_data.store.format.limits import check_limits
from ccgr_data.store.format.video import count_frames, decode_video

Sequence = TypeVar("Sequence", bound=Array | Video)


def read_walk(
    walk: Walk, modality: Modality, dataset: DatasetInfo | None, align: bool | None = None
) -> Array | Video:
    """The sequence as a store holds it. Raises BadFileError."""
    align = dataset.align if dataset and align is None else align
    reader = Reader(modality, align=align, pads=True)

    def read(walk: Walk) -> Array | Video:
        if modality.may_be_video and walk.ending == ".avi":
            return read_sequence(modality, walk.name, read_bytes(walk))
        return reader.read_one(walk)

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
        return _agreed(walk, self.read_one)

    def read_one(self, walk: Walk) -> Array:
        if isinstance(self.modality, Ratios):
            return ratios_in(walk)
        if self.modality.may_be_video and walk.ending == ".avi":  # just as a store does
            count = count_frames(data := read_bytes(walk))
            return decode_video(data, range(count), self.fit, frames=count)
        return self.prepare(frames_in(walk), walk)

    def prepare(self, frames: Frames, walk: Walk | None = None) -> Array:
        if isinstance(self.modality, GreyImages):
            return self._masks(frames, walk)
        if self.modality.may_be_video:
            return self._rgb(frames, walk)
        if not isinstance(frames, np.ndarray):
            frames = _stacked(list(_each(frames, lambda frame: np.asarray(frame.content))))
        return checked_array(self.modality, frames)

    def _rgb(self, frames: Frames, walk: Walk | None) -> Array:
        if not isinstance(frames, np.ndarray):
            if self.fit and not (walk and walk.stretched):  # one by one, as a video may be large
                return _stacked(
                    list(_each(frames, lambda f: self._rgb(_colours(f)[None], None)[0]))
                )
            colours = list(_each(frames, lambda f: self._checked_rgb(_colours(f)[None])[0]))
            frames = _stacked(_on_one_canvas(colours) if self.pads else colours, ". Set rgb_size")
        clip = self._checked_rgb(frames)
        if self.fit and walk and walk.stretched and needs_true_shape(self.fit, clip.shape):
            fix = "rgb_fit='stretch' needs none"
            return fit_stretched(clip, _true_shapes(walk, len(clip), fix), self.fit)
        return self.modality.resize(clip, self.fit) if self.fit else clip

    def _checked_rgb(self, clip: Array) -> Array:
        is_channels_last = clip.ndim == 4 and clip.shape[1] != clip.shape[3] == 3
        return checked_array(
            self.modality, clip.transpose(0, 3, 1, 2) if is_channels_last else clip
        )

    def _masks(self, frames: Frames, walk: Walk | None) -> Array:
        has_classes = isinstance(self.modality, Parsing)
        found = self._classes(frames) if has_classes else self._silhouettes(frames, walk)
        align, is_square = self.align, all(mask.shape[0] == mask.shape[1] for mask in found)
        if walk and walk.stretched and is_square and align is not False:
            ratios = _true_shapes(walk, len(found), "align=False (--no-align) needs none")
            found = [_unstretched(m, r, has_classes) for m, r in zip(found, ratios, strict=True)]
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
            if frames.ndim != 4:
                frames = checked_array(self.modality, frames)
                if self.align is not True and masks.is_prepared(frames, self.frame_size):
                    return frames
            frames = [Frame(frame, walk.name if walk else "The walk") for frame in frames]
        return masks.silhouettes(list(_each(frames, _mask)))

    def _classes(self, frames: Frames) -> Array | list[Array]:
        """Parsing maps as a store holds them. The whole walk decides if they are class numbers."""
        if isinstance(frames, np.ndarray):
            maps: Array | list[Array] = checked_array(self.modality, frames)
            pixels = np.ravel(maps)
        else:
            maps = list(_each(frames, _class_map))
            pixels = self.modality.as_stored(np.concatenate(maps, axis=None))
            parts = np.split(pixels, np.cumsum([one.size for one in maps])[:-1])
            maps = [part.reshape(one.shape) for part, one in zip(parts, maps, strict=True)]
        counts = np.array(Image.fromarray(pixels[None]).histogram()[1:])
        if np.count_nonzero(counts) == 1 or 2 * counts[-7:].sum() > counts.sum():
            raise DataError("looks like silhouettes, where parsing has a class for each body part")
        return maps


def _agreed(walk: Walk, read: Callable[[Walk], Sequence]) -> Sequence:
    """The sequence, if every copy of it is the same."""
    with blaming(walk.name):
        sequence = read(walk)
        if walk.copy and not same_sequence(sequence, _agreed(walk.copy, read)):
            raise DataError(
                f"differs from {walk.copy.name!r}, which is taken for the same sequence. Remove "
                "one or, if it is another modality, give its folder: --files 'MODALITY=FOLDER/*'"
            )
    return sequence


Item = TypeVar("Item", Array, masks.Mask)


def _each(frames: Iterable[Frame], convert: Callable[[Frame], Item]) -> Iterator[Item]:
    """Convert the frames that are not empty, within the limits of one sequence."""
    count = size = 0
    for frame in frames:
        if 0 in getattr(frame.content, "shape", ()):  # what a segmenter gives for no detection
            continue
        with blaming(frame.name):
            item = convert(frame)
        count, size = count + 1, size + (item[0] if isinstance(item, tuple) else item).nbytes
        check_limits(frames=count, size=size)
        yield item
    if not count:
        raise DataError("holds zero frames")


def _stacked(frames: Array | list[Array], fix: str = "") -> Array:
    if isinstance(frames, list) and len({frame.shape for frame in frames}) > 1:
        raise DataError(f"has frames of differing sizes{fix}")
    return np.asarray(frames)


def _picture(frame: Frame) -> Image.Image:
    """The frame as a picture. An array is `(H, W)`, `(1, H, W)`, or `(H, W, C)` with C <= 4."""
    pixels = frame.content
    if isinstance(pixels, Image.Image):
        if not pixels.mode.startswith(("I", "F")):
            return pixels
        pixels = np.asarray(pixels)  # Pillow would clip these values
    if pixels.ndim == 3 and 1 in pixels.shape[::2]:
        pixels = pixels[0] if len(pixels) == 1 else pixels[..., 0]
    if pixels.ndim != 2 and not (pixels.ndim == 3 and pixels.shape[2] <= 4):
        raise DataError(f"has a mask of shape {pixels.shape}, where one person's is (H, W)")
    if pixels.dtype != np.uint8 and (pixels := without_loss(pixels, np.uint8)).dtype != np.uint8:
        raise DataError(f"holds {pixels.dtype}, but masks hold whole numbers from 0 to 255")
    return Image.fromarray(pixels)


def _mask(frame: Frame) -> masks.Mask:
    return masks.Mask(masks.grey_of(_picture(frame)), frame.name, frame.lossy)


def _class_map(frame: Frame) -> Array:
    if masks.has_colour_palette(picture := _picture(frame)):
        return np.asarray(picture)
    is_lossy = frame.lossy and picture.format != "WEBP"  # which may be lossless
    if is_lossy or np.ptp(np.asarray(picture.convert("RGB")), axis=2).any():
        raise DataError("is a JPEG, a video or in colour, which does not keep class numbers")
    return np.asarray(picture.convert("L"))


def _colours(frame: Frame) -> Array:
    content = frame.content
    return np.asarray(content.convert("RGB")) if isinstance(content, Image.Image) else content


def _on_one_canvas(frames: list[Array]) -> list[Array]:
    """Crops `(3, H, W)` scaled to the tallest one's height, and centred on black."""
    height = max(frame.shape[1] for frame in frames)
    width = max(height * frame.shape[2] // frame.shape[1] for frame in frames)
    check_limits(size=len(frames) * 3 * height * width)
    pictures = (Image.fromarray(frame.transpose(1, 2, 0)) for frame in frames)
    return [np.asarray(ImageOps.pad(one, (width, height))).transpose(2, 0, 1) for one in pictures]


def _true_shapes(walk: Walk, frames: int, other_way: str) -> Array:
    if not walk.ratios:
        raise DataError(
            "has crops that were stretched to a square, but no ratios file beside it gives their "
            f"true shape. Add that file; {other_way}"
        )
    if len(ratios := ratios_in(walk.ratios)) != frames:
        raise DataError(f"has {frames:,} frames, but {walk.ratios.name!r} has {len(ratios):,}")
    return ratios


def _unstretched(mask: Array, shape: Array, has_classes: bool) -> Array:
    columns = max(1, len(mask) * int(shape[1]) // int(shape[0]))
    check_limits(size=64 * len(mask) * columns)
    return np.rint(resize_mask(mask, len(mask), columns, nearest=has_classes)).astype(np.uint8)
