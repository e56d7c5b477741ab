"""Ingest from start to finish: list the sources, build shards on all cores, commit."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ccgr_data._runtime.cores import cores
from ccgr_data._runtime.progress import progress
from ccgr_data._runtime.ranks import Rank, gather
from ccgr_data._runtime.threads import read_ahead
from ccgr_data.catalog.names import choose
from ccgr_data.catalog.subjects import Person
from ccgr_data.errors import CCGRError, DataError, UsageError
from ccgr_data.ingest import compatibility
from ccgr_data.ingest.builder import Builder
from ccgr_data.ingest.commit import claimed, commit, existing_store
from ccgr_data.ingest.listing import Listing
from ccgr_data.ingest.sources import open_source
from ccgr_data.store import Location
from ccgr_data.store.codecs import CODECS
from ccgr_data.store.manifest import FORMAT_VERSION, Gap
from ccgr_data.store.partition import Partition

T = TypeVar("T")
_ALONE = Rank(0, 1)


@dataclass(frozen=True)
class IngestReport:
    files: int  #: data files in the sources
    size: int  #: their bytes
    ignored: int  #: other files
    changed: int  #: shards that are new or different
    unchanged: int
    faults: tuple[Gap, ...]


def ingest(
    sources: Sequence[str | os.PathLike[str]],
    root: Location,
    *,
    people: Mapping[int, Person] | None = None,
    partition: Partition | None = None,
    codec: str | None = None,
    mini: bool | None = None,
    skip_bad: bool = False,
    rank: Rank = _ALONE,
) -> IngestReport:
    """Add the sources' sequences to the store at `root`, making it if need be.

    Faulty files are left out and reported; `skip_bad` records them in the manifest too.
    With a `rank`, every rank of the process group must make this call.
    """

    def everyone(value: T) -> list[T]:
        return gather(value) if rank.world_size > 1 else [value]

    codec = None if codec is None else choose("codec", codec, CODECS)
    leader = rank.rank == 0
    fields: dict[str, Any] = {}
    if partition:
        compatibility.check_split(partition)
        fields |= {"gallery": partition.gallery} if partition.gallery else {}
    with ExitStack() as stack:
        opened = [stack.enter_context(closing(open_source(source))) for source in sources]
        for source in opened:
            if root.folder and root.folder.is_relative_to(source.path):
                raise UsageError(f"The store {root} cannot be inside the source {source.path}.")
        listing = stack.enter_context(closing(Listing(opened, rank)))
        with progress("Listing", None, show=leader) as advance:
            listing.scan(advance)
        files, size, ignored, marks, unplaced = zip(
            *everyone(
                (listing.files, listing.size, listing.ignored, listing.synthetic, listing.faults)
            ),
            strict=True,
        )
        faults = list({name: gap for own in unplaced for name, gap in own.items()}.values())
        if not sum(files) and (sources or not existing_store(root)):
            raise _nothing_found(sources, root, faults)

        if leader:
            stack.enter_context(claimed(root))
        everyone(None)  # no rank writes before the root is claimed
        store = existing_store(root)
        fields["origin"] = compatibility.origin_for(store, set().union(*marks))
        compatibility.check_modalities(store, set().union(*everyone(listing.modalities())))
        codec = compatibility.codec_for(store, codec)
        offered = np.concatenate(everyone(listing.codes()))
        recorded = compatibility.mini_for(store, offered, mini)
        # Format 1 stays as it is, for older releases, until it is told to record something new.
        fields["version"] = store.manifest.version if store and mini is None else FORMAT_VERSION
        fields["mini"] = recorded if fields["version"] > 1 else None
        if people:
            known = store.manifest.people if store else {}
            fields["people"] = dict(sorted({**known, **people}.items()))

        threads = cores() * (1 if root.folder else 2)  # uploads leave the cores idle
        with progress("Converting", listing.size, show=leader) as advance:
            build = Builder(root, store, CODECS[codec], advance).build
            built = list(read_ahead(build, listing.plans(), threads, 4 * threads))
        outcomes = [outcome for own in everyone(built) for outcome in own]
        faults += [fault for outcome in outcomes for fault in outcome.faults]
        if leader:
            commit(root, outcomes, faults if skip_bad else (), **fields)
        everyone(None)

    changed = sum(outcome.changed for outcome in outcomes)
    faults.sort(key=lambda gap: gap.source)
    return IngestReport(
        sum(files), sum(size), max(ignored), changed, len(outcomes) - changed, tuple(faults)
    )


def _nothing_found(sources: Sequence[object], root: Location, faults: Sequence[Gap]) -> CCGRError:
    if not sources:
        return UsageError(f"There is no store at {root} yet. Name a source to make one from.")
    message = (
        f"Found no sequences in {', '.join(map(str, sources))}. Expected files like "
        "1/AS1/180_1.avi/180_1sil-1-AS1.pkl. Archives must be named one by one."
    )
    listed = "".join(f"\n{fault.source} {fault.cause}." for fault in faults[:20])
    return DataError(message + listed) if faults else UsageError(message)
