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

# A grey value that is no class is white, and never passes for one.
_PALETTE = np.full((256, 3), 255, np.uint8)
_PALETTE[::PARSING_STEP] = [ImageColor.getrgb(CLASS_COLOURS[name]) for name in PARSING_CLASSES]


class Parsing(GreyImages):
    name = "parsing"
    tags = ("par", "parsing")

    def draw(self, frame: Array, size: int) -> Image.Image:
        return in_square(Image.fromarray(_PALETTE[frame]), size, Image.Resampling.NEAREST)
