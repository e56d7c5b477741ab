"""Cutting clips from sequences, as the paper does."""

from dataclasses import KW_ONLY, dataclass

import numpy as np

from ccgr_data._runtime.hashing import Hashes, mix
from ccgr_data.errors import UsageError
from ccgr_data.loading.arguments import whole_number
from ccgr_data.loading.order import Numbers, below, draw
from ccgr_data.store.format.limits import MAX_FRAMES


@dataclass(frozen=True)
class Frames:
    """How a clip is cut from a sequence.

        Frames(30)                          30 frames in random order
        Frames((20, 40))                    20 to 40 of them, drawn for each sequence
        Frames(30, ordered=True, slack=4)   30 frames, in order, from a random window of 34

    From a sequence that is too short, unordered frames are drawn with replacement, and an ordered
    window loops.
    """

    count: int | tuple[int, int]
    _: KW_ONLY
    ordered: bool = False
    slack: int = 0

    def __post_init__(self) -> None:
        is_range = isinstance(self.count, tuple | list) and len(self.count) == 2
        low, high = self.count if is_range else (self.count, self.count)  # type: ignore[misc]
        low = whole_number("frames", low, 1, MAX_FRAMES)
        high = whole_number("The top of a range of frames", high, low, MAX_FRAMES)
        object.__setattr__(self, "count", (low, high) if is_range else low)
        object.__setattr__(self, "slack", whole_number("slack", self.slack, 0, MAX_FRAMES))
        if self.slack and not self.ordered:
            raise UsageError(f"slack={self.slack} only applies with ordered=True.")

    def pick(self, seeds: Hashes, lengths: Numbers) -> tuple[Numbers, list[int]]:
        """A row of frame numbers for each sequence, padded with 0, and how many each row has.

        They depend on the sequence's own seed and length alone.
        """
        low, high = self.count if isinstance(self.count, tuple) else (self.count, self.count)
        counts = np.full(len(seeds), low)
        if high > low:
            counts += below(mix(seeds, 0), high - low + 1)
        if not self.ordered:
            picks = draw(mix(seeds, 1), lengths, counts)
        else:
            windows = counts + self.slack
            looped = lengths * -(-windows // lengths)
            starts = below(mix(seeds, 2), looped - windows + 1)
            kept = draw(mix(seeds, 1), windows, counts)
            kept[np.arange(kept.shape[1]) >= counts[:, None]] = 2 * MAX_FRAMES  # sorts last
            picks = (starts[:, None] + np.sort(kept, axis=1)) % lengths[:, None]
        if high > low:
            picks[np.arange(picks.shape[1]) >= counts[:, None]] = 0
        return picks.astype(np.intp, copy=False), counts.tolist()


def same_moments(picks: Numbers, length: Numbers | int, shortest: Numbers | int) -> Numbers:
    """Frame numbers in a sequence of `shortest` frames, as the same moments in one of `length`.

        longer[same_moments(np.arange(len(shorter)), len(longer), len(shorter))]

    This is how `unequal="resample"` matches modalities that differ in length.
    """
    return (2 * picks + 1) * length // (2 * shortest)
