"""Which sequences come when. Everything here is a pure function of its arguments."""

from collections.abc import Iterable, Iterator
from enum import IntEnum
from itertools import islice
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ccgr_data._runtime.hashing import Hashes, mix
from ccgr_data._runtime.ranks import Rank
from ccgr_data.keys import Codes

#: Row numbers, frame numbers or lengths.
Numbers = NDArray[np.integer[Any]]

Items = TypeVar("Items", NDArray[Any], range)

_LAST = np.uint64(2**64 - 1)
# Several batches are drawn at once, since the cost of a small draw is that of its calls to NumPy.
_SUBJECTS_AT_ONCE = 128


class Purpose(IntEnum):
    """Keeps the random choices made from one seed independent of one another."""

    SHUFFLE = 1
    CLIPS = 2
    SUBJECTS = 3
    SEQUENCES = 4
    IDENTITY_CLIPS = 5
    RANKS = 6
    INDEXING = 7


def below(seeds: Hashes, bounds: Numbers | int) -> Numbers:
    """A uniform number from 0 to bound - 1 for each seed."""
    return (seeds % np.asarray(bounds, np.uint64)).astype(np.intp)


def draw(seeds: Hashes, populations: Numbers, counts: Numbers) -> Numbers:
    """Row i starts with `counts[i]` uniform draws from `range(populations[i])`.

    They are without replacement unless the population is too small. Ignore the rest of a row.
    """
    most = int(counts.max())
    items = np.arange(max(int(populations.max()), most), dtype=np.uint64)
    sort_keys = mix(seeds[:, None], items)
    few = np.flatnonzero(populations < counts)
    with_replacement = below(sort_keys[few, :most], populations[few, None]) if len(few) else None
    # Sorting hashes that carry their item in the low bits is quicker than argsort, and has no ties.
    item_bits = np.uint64(2 ** max(16, (len(items) - 1).bit_length()) - 1)
    sort_keys &= ~item_bits
    sort_keys |= items
    absent = items.astype(np.int32) >= populations.astype(np.int32, copy=False)[:, None]
    np.putmask(sort_keys, absent, _LAST)
    sort_keys.sort(axis=1)
    drawn = (sort_keys[:, :most] & item_bits).view(np.int64)
    if with_replacement is not None:
        drawn[few] = with_replacement
    return drawn


def pass_order(ids: Codes, rank: Rank, shuffle: bool, seed: int, epoch: int) -> Numbers:
    """One rank's rows for one pass.

    Unshuffled, each row goes to exactly one rank, in blocks that keep neighbours together.
    Shuffled, a few rows are repeated so that all ranks get as many. A rank's rows do not depend on
    the epoch, so ranks never overlap, even if one has made an extra pass.
    """
    rows = np.arange(len(ids))
    if not shuffle:
        return share(rows, rank)
    if rank.world_size > 1:
        permutation = np.argsort(mix(seed, Purpose.RANKS, ids))
        rows = share(
            np.resize(permutation, pass_length(len(ids), rank, shuffle) * rank.world_size), rank
        )
    return rows[np.argsort(mix(seed, Purpose.SHUFFLE, epoch, ids[rows]))]


def pass_length(count: int, rank: Rank, shuffle: bool) -> int:
    """`len(pass_order(...))`."""
    return -(-count // rank.world_size) if shuffle else len(share(range(count), rank))


def identity_draws(
    starts: Numbers, subjects: int, sequences: int, seed: int, epoch: int, numbers: Iterable[int]
) -> Iterator[tuple[Numbers, Hashes]]:
    """The rows of each numbered identity batch, and the seeds of their clips.

    Subject s has rows `starts[s]` up to `starts[s + 1]`. Clips are seeded by their place in the
    batch, so that a sequence drawn twice gives two different ones.
    """
    purposes = np.array([Purpose.SUBJECTS, Purpose.SEQUENCES, Purpose.IDENTITY_CLIPS])
    origins, sizes = mix(seed, purposes, epoch)[:, None], np.diff(starts)
    remaining = iter(numbers)
    while some := list(islice(remaining, max(1, _SUBJECTS_AT_ONCE // subjects))):
        for_subjects, for_sequences, for_clips = mix(origins, np.array(some))
        chosen = draw(for_subjects, np.full(len(some), len(sizes)), np.full(len(some), subjects))
        seeds, chosen = mix(for_sequences[:, None], chosen).ravel(), chosen.ravel()
        within = draw(seeds, sizes[chosen], np.full(len(chosen), sequences))
        rows = (starts[chosen, None] + within).reshape(len(some), -1)
        yield from zip(rows, mix(for_clips[:, None], np.arange(rows.shape[1])), strict=True)


def sampled_clip_seeds(seed: int, epoch: int, step: int, size: int) -> Hashes:
    """The seeds of the clips in a user's batch, by their place in it as in an identity batch."""
    return mix(seed, Purpose.IDENTITY_CLIPS, epoch, step, np.arange(size))


def share(items: Items, rank: Rank) -> Items:
    """A rank's contiguous block of `items`."""
    each, extra = divmod(len(items), rank.world_size)
    start, stop = (each * number + min(number, extra) for number in (rank.rank, rank.rank + 1))
    return items[start:stop]
