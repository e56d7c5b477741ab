"""Finding the person in masks, however they were saved, and aligning those that are raw."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageChops, ImageFilter

from ccgr_data.errors import DataError
from ccgr_data.modalities.base import Array
from ccgr_data.sources.alignment import align_mask
from ccgr_data.sources.faults import BadFileError
from ccgr_data.sources.frames import Pixels

_NEARLY_EMPTY = 10_000  # OpenGait drops a raw mask whose pixels sum to this or less
_FEWEST_PIXELS = _NEARLY_EMPTY // 255 + 1
_FAINT, _HALF, _WHITE = 32, 127, 224  # shades of grey
_MOST_INDEXES = 16  # a mask with more shades than this has soft edges
_BLURS = (0, 1 / 64, 1 / 32, 1 / 20)  # of the person's height
_MOST_SHADED = 1 / 3  # of the person's area


def silhouettes(masks: Sequence[Pixels]) -> list[Array]:
    """A walk's masks as white on black. The person is what differs from the border's shade."""
    background = _background([mask.array for mask in masks])
    contrast = np.abs(np.arange(256) - background)
    counts = np.array([Image.fromarray(mask.array).histogram() for mask in masks])
    total = np.bincount(contrast, counts.sum(axis=0), 256)
    shades = np.flatnonzero(total)
    if not (peak := shades[-1]):
        raise DataError("shows no person: all of its pixels have one colour")
    bright = np.where(np.arange(256) > peak // 2, total, 0).cumsum()
    person = bright.searchsorted(0.9 * bright[-1])  # not the peak, which may be a codec's overshoot
    is_soft = not background and peak >= _WHITE and len(shades) > 2  # so it keeps its values
    scaled = contrast if is_soft else np.rint(contrast * 255 / person)
    table = scaled.clip(max=255).astype(np.uint8).tolist()
    frames = [np.asarray(Image.fromarray(mask.array).point(table)) for mask in masks]
    if len(shades) > 2:
        _refuse_several_people(masks, counts, contrast / person)
        _refuse_photographs(masks, frames)
    # Lossy codecs leave ripples around a mask, which alignment would take for the person.
    return [
        (frame > _HALF) * np.uint8(255) if mask.lossy else frame
        for mask, frame in zip(masks, frames, strict=True)
    ]


def is_prepared(masks: Array, size: tuple[int, int]) -> bool:
    """Whether an array is aligned and white on black, as datasets' pickles are. It is quick."""
    if not is_aligned(masks, size) or masks.max() < _WHITE or _background([masks]):
        return False
    shades = np.count_nonzero(Image.fromarray(masks[len(masks) // 2]).histogram())
    return not 2 < shades <= _MOST_INDEXES  # such as a parsing map's classes


def is_aligned(
    masks: Sequence[Array] | Array, size: tuple[int, int], *, has_classes: bool = False
) -> bool:
    """Whether frames have one size that suits `size`, and the person fills the height of most."""
    height, width = masks[0].shape
    if height != size[0] or width > max(size) or any(m.shape != (height, width) for m in masks):
        return False
    rows = np.max(masks, axis=2) > (0 if has_classes else _FAINT)
    return bool(2 * (rows[:, 0] & rows[:, -1]).sum() > rows.any(axis=1).sum())


def aligned(masks: Sequence[Array] | Array, height: int, *, has_classes: bool) -> Array:
    """Raw masks as OpenGait prepares them: the nearly empty dropped, and the rest aligned."""
    kept = []
    for mask in masks if has_classes else map(_without_specks, masks):
        if (255 * np.count_nonzero(mask) if has_classes else mask.sum()) > _NEARLY_EMPTY:
            kept.append(align_mask(mask, height, nearest=has_classes))
    if not kept:
        raise DataError("shows no person: each of its masks has under 40 white pixels")
    return np.array(kept, np.uint8)


def _border(pixels: Array) -> Array:
    return np.concatenate([pixels[..., [0, -1], :].ravel(), pixels[..., [0, -1]].ravel()])


def _background(frames: Sequence[Array]) -> int:
    """The commonest shade of the border, if most of the border is close to it. Otherwise black."""
    counts = np.bincount(np.concatenate(list(map(_border, frames))), minlength=256)
    shade = int(counts.argmax())
    is_flat = 2 * counts[max(0, shade - 8) : shade + 9].sum() > counts.sum()
    return shade if is_flat else 0


def _refuse_several_people(masks: Sequence[Pixels], counts: Array, contrast: Array) -> None:
    """A picture of few shades holds indexes, and a solid area of a second one is someone else.

    `counts` has each mask's histogram. `contrast` is 0 for the background and 1 for the person.
    """
    person = counts[:, contrast == 1].sum(axis=1).max()
    smallest = np.where(contrast > _FAINT / 255, _FEWEST_PIXELS, max(_FEWEST_PIXELS, person // 10))
    is_other = (counts >= smallest) & (contrast != 0) & (contrast != 1)
    for mask, count, others in zip(masks, counts, is_other, strict=True):
        if mask.lossy or np.count_nonzero(count) > _MOST_INDEXES:
            continue
        for shade in np.flatnonzero(others):
            area = Image.fromarray((mask.array == shade) * np.uint8(255))
            if 3 * area.filter(ImageFilter.BoxBlur(1)).histogram()[255] > count[shade]:
                raise BadFileError(
                    mask.name,
                    "has a second index or colour, which may be another person. Keep one in the "
                    "whole walk, as in `labels == 1`, or read body parts as the modality parsing",
                )


def _refuse_photographs(masks: Sequence[Pixels], frames: Sequence[Array]) -> None:
    """A soft mask is close to a blurred black-and-white picture. A photograph is not."""
    areas = [int(np.count_nonzero(frame > _FAINT)) for frame in frames]
    shaded = list(map(_shaded_area, frames, areas))
    if sum(shaded) > _MOST_SHADED * sum(areas):
        raise BadFileError(
            masks[shaded.index(max(shaded))].name,
            "has areas of many colours or greys, so it is a photograph and not a mask. Segment "
            "the person first, or read it as the modality rgb",
        )


def _shaded_area(frame: Array, area: int) -> int:
    """How many pixels differ from the frame's blurred outline, at the blur that suits it best."""
    height, least = int((frame.max(axis=1) > _FAINT).sum()), frame.size
    solid = Image.fromarray((frame > _WHITE // 2) * np.uint8(255))
    for blur in _BLURS:
        blurred = solid.filter(ImageFilter.GaussianBlur(blur * height)) if blur else solid
        errors = ImageChops.difference(blurred, Image.fromarray(frame)).histogram()
        if (least := min(least, sum(errors[_FAINT + 1 :]))) <= _MOST_SHADED * area:
            break
    return least


def _without_specks(frame: Array) -> Array:
    """The frame, cleared outside the box in which the person fades out."""
    cleared = np.zeros_like(frame)
    if (rows := frame.max(axis=1)).max() > _FAINT:
        box = _extent(rows), _extent(frame.max(axis=0))
        cleared[box] = frame[box]
    return cleared


def _extent(peaks: Array) -> slice:
    """From the first bright row or column to the last, and on outwards while they fade."""
    first, last = np.flatnonzero(peaks > peaks.max() // 2)[[0, -1]]
    margin = max(8, (last - first) // 8)
    far = np.delete(peaks, slice(max(0, first - margin), last + margin))
    noise = np.median(far) if len(far) else 0

    def fading(outwards: Array) -> int:
        inner, outer = outwards[:-1], outwards[1:]
        goes_on = (outer > _FAINT) | ((outer > noise) & (outer <= inner))
        return int(np.append(goes_on, False).argmin())

    return slice(first - fading(peaks[first::-1]), last + 1 + fading(peaks[last:]))
