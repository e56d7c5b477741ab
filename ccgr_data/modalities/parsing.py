"""Parsing maps: each pixel's grey value says which part of the body or clothing it shows."""

import numpy as np
from PIL import Image, ImageColor

from ccgr_data.catalog.body import PARSING_CLASSES, PARSING_STEP
from ccgr_data.modalities.base import Array
from ccgr_data.modalities.images import GreyImages, in_square
from ccgr_data.modalities.pose import LEFT, RIGHT

CLASS_COLOURS = {
    "background": "#000000", "hat": "#e64980", "hair": "#a9714b", "glove": "#ffe066",
    "sunglasses": "#5f3dc4", "upper clothes": "#f25c54", "dress": "#da77f2", "coat": "#9775fa",
    "socks": "#c0eb75", "pants": "#4c7cf0", "torso skin": "#e0a884", "scarf": "#51cf66",
    "skirt": "#0ca678", "face": "#ffd8b8", "left arm": LEFT, "right arm": RIGHT,
    "left leg": "#f08c00", "right leg": "#22b8cf", "left shoe": "#ffd43b", "right shoe": "#c5f6fa",
}  # fmt: skip

_IGNORE = 255

# A grey value that belongs to no class is drawn white.
_PALETTE = np.full((256, 3), 255, np.uint8)
_PALETTE[::PARSING_STEP] = [ImageColor.getrgb(CLASS_COLOURS[name]) for name in PARSING_CLASSES]

_GREY_OF_CLASS = np.minimum(np.arange(256) * PARSING_STEP, _IGNORE).astype(np.uint8)


def _has_class_numbers(image: Array) -> bool:
    """Whether a whole sequence has no values but 0 to 19 and 255.

    Grey values pass that test only if a hat (13) is all that they show. So a sequence that is
    mostly 13, with nothing above it, is taken as grey values: as classes it would be only a face.
    """
    if image.dtype != np.uint8 or len(PARSING_CLASSES) <= image.max(initial=0) < _IGNORE:
        return False
    if (image + np.uint8(1)).max(initial=0) > len(PARSING_CLASSES):  # 255 wraps round to 0
        return False
    classes = image[(image > 0) & (image < _IGNORE)]
    is_hat = classes.max(initial=0) == PARSING_STEP and np.median(classes) == PARSING_STEP
    return not is_hat


class Parsing(GreyImages):
    name = "parsing"
    tags = ("par", "parsing")

    def as_stored(self, array: Array) -> Array:
        """Class numbers 0 to 19, as parsers write them, become 13 x class. 255 stays "ignore"."""
        image = super().as_stored(array)
        return _GREY_OF_CLASS[image] if _has_class_numbers(image) else image

    def draw(self, frame: Array, size: int) -> Image.Image:
        return in_square(Image.fromarray(_PALETTE[frame]), size, Image.Resampling.NEAREST)
