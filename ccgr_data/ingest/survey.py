"""What the sources hold, over all ranks."""

from collections import defaultdict
from typing import NamedTuple, TypeVar

import numpy as np

from ccgr_data._runtime.progress import progress
from ccgr_data._runtime.ranks import Rank, gather
from ccgr_data.catalog.keys import Codes
from ccgr_data.ingest.source.listing import Folder, Listing
from ccgr_data.store.format.manifest import Gap

T = TypeVar("T")


class Survey(NamedTuple):
    files: int
    size: int
    codes: Codes
    modalities: set[str]
    synthetic: set[bool]
    faults: list[Gap]
    ignored: int
    ignored_files: list[str]


def from_all(rank: Rank, value: T) -> list[T]:
    """Each rank's value. One process may ingest alone even inside a process group."""
    return gather(value) if rank.world_size > 1 else [value]


def survey(listing: Listing, rank: Rank, *, list_ignored: bool) -> Survey:
    with progress("Listing", None, show=rank.rank == 0) as advance:
        listing.scan(advance)
    subjects: dict[Folder, set[int]] = defaultdict(set)
    for share in from_all(rank, listing.subjects):
        for folder, found in share.items():
            subjects[folder] |= found
    ignored, names = 0, []
    for name in listing.sort_leftovers(subjects):
        ignored += 1
        if list_ignored:
            names.append(name)
    faults = {place: gap for own in from_all(rank, listing.faults) for place, gap in own.items()}
    return Survey(
        files=sum(from_all(rank, listing.files)),
        size=sum(from_all(rank, listing.size)),
        codes=np.concatenate(from_all(rank, listing.codes())),
        modalities=set[str]().union(*from_all(rank, listing.modalities)),
        synthetic=set[bool]().union(*from_all(rank, listing.synthetic)),
        faults=list(faults.values()),
        ignored=sum(from_all(rank, ignored)),
        ignored_files=sorted(name for own in from_all(rank, names) for name in own),
    )
