"""The shapes of stored frames, such as (64, 64)."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ccgr_data.keys import Codes
from ccgr_data.modalities import Modality
from ccgr_data.modalities.base import Shape
from ccgr_data.store.format.codecs import Codec, Member
from ccgr_data.store.format.members import array_shape, is_video
from ccgr_data.store.format.video import video_frame_shape


class FrameShapes(NamedTuple):
    """The frame shape of each of some rows, with no Python object for a row."""

    distinct: list[Shape]
    numbers: NDArray[np.int32]  #: for each row, a position in `distinct`

    @classmethod
    def of(cls, shapes: Iterable[Shape]) -> "FrameShapes":
        seen: dict[Shape, int] = {}
        numbers = np.fromiter((seen.setdefault(shape, len(seen)) for shape in shapes), np.int32)
        return cls(list(seen), numbers)

    def take(self, positions: slice | NDArray[np.intp]) -> "FrameShapes":
        return FrameShapes(self.distinct, self.numbers[positions])

    def group(self, codes: Codes) -> dict[Shape, Codes]:
        """The rows' codes by their shape, the commonest shape first."""
        counts = np.bincount(self.numbers)
        groups = np.split(codes[np.argsort(self.numbers, kind="stable")], counts.cumsum()[:-1])
        order = np.argsort(-counts, kind="stable")
        return {self.distinct[number]: groups[number] for number in order if counts[number]}


def frame_shape_of(modality: Modality, member: Member, codec: Codec) -> Shape:
    if modality.may_be_video and is_video(member):
        return video_frame_shape(member)
    return array_shape(modality, member, codec)[1:]


@lru_cache(maxsize=4096)
def format_shape(shape: Shape) -> str:
    return "x".join(map(str, shape))


def describe_sizes(counts: Mapping[str, int], most: int = 4) -> str:
    """`64x64 (1,432), 128x128 (1)`. Each video may have a size of its own."""
    named = [f"{size} ({count:,})" for size, count in list(counts.items())[:most]]
    return ", ".join(named) + (f" and {len(counts) - most:,} more" if len(counts) > most else "")


def parse_shape(text: str) -> Shape:
    return tuple(map(int, text.split("x"))) if text else ()
