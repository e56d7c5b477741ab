"""Ingest from start to finish: list the sources, build shards on all cores, commit."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any

from ccgr_data._runtime.cores import cores
from ccgr_data._runtime.files import AnyPath
from ccgr_data._runtime.progress import progress, stderr
from ccgr_data._runtime.ranks import Rank
from ccgr_data._runtime.threads import read_ahead
from ccgr_data.catalog.names import choose
from ccgr_data.catalog.subjects import Person
from ccgr_data.errors import CCGRError, DataError, UsageError
from ccgr_data.ingest import compatibility
from ccgr_data.ingest.report import IncompleteIngestError, IngestReport
from ccgr_data.ingest.source.archives import open_source
from ccgr_data.ingest.source.faults import describe_faults
from ccgr_data.ingest.source.listing import Listing
from ccgr_data.ingest.subject_table import read_demographics
from ccgr_data.ingest.survey import Survey, from_all, survey
from ccgr_data.ingest.write.commit import Facts, commit, existing_store
from ccgr_data.ingest.write.lock import locked
from ccgr_data.ingest.write.repair import repair
from ccgr_data.ingest.write.shards import Builder, Outcome
from ccgr_data.modalities import MODALITIES
from ccgr_data.store import Location, Store
from ccgr_data.store.format.codecs import CODECS
from ccgr_data.store.format.manifest import FORMAT_VERSION, Gap
from ccgr_data.store.partition import Partition, read_partition
from ccgr_data.store.urls import DEMO, Root, root_url

_ALONE = Rank(0, 1)


def ingest(
    sources: AnyPath | Iterable[AnyPath],
    root: Root | Location = None,
    *,
    people: AnyPath | Mapping[int, Person] | None = None,
    encoding: str | None = None,
    partition: AnyPath | Partition | None = None,
    codec: str | None = None,
    mini: bool | None = None,
    replace: bool = False,
    trust_folders: bool = False,
    skip_bad: bool = False,
    list_ignored: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    rank: Rank = _ALONE,
) -> IngestReport:
    """Add the sources' sequences to the store at `root`, making it if need be.

        report = ingest("CCGR-MINI", "s3://lab/ccgr", partition="CCGR-MINI.json")

    The options are those of `ccgr ingest`, with `people` for the subject table. If files are
    faulty, the rest is stored and `IncompleteIngestError` is raised, unless `skip_bad` accepts the
    gaps. With a `rank`, every rank of the process group must make this call.
    """
    leader = rank.rank == 0
    paths = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    location = _writable(root, storage_options)
    codec = None if codec is None else choose("codec", codec, CODECS)
    if isinstance(people, str | os.PathLike):
        table = read_demographics(people, encoding)
        people = table.people
        if leader:
            stderr.print(str(table))
    if isinstance(partition, str | os.PathLike):
        partition = read_partition(partition)
    if partition:
        compatibility.check_split(partition)

    with ExitStack() as stack:
        opened = [stack.enter_context(closing(open_source(path))) for path in paths]
        for source in opened:
            if location.folder and location.folder.is_relative_to(source.path):
                raise UsageError(f"The store {location} cannot be inside the source {source.path}.")
        listing = stack.enter_context(closing(Listing(opened, rank, trust_folders=trust_folders)))
        found = survey(listing, rank, list_ignored=list_ignored)
        if not found.files and (paths or not existing_store(location)):
            raise _nothing_stored(paths, location, found.faults)

        lost = []
        if leader:
            location = stack.enter_context(locked(location))
            lost = repair(location)
        lost = from_all(rank, lost)[0]  # and no rank writes before the root is locked
        store = existing_store(location)
        compatibility.check_modalities(store, found.modalities)
        codec = compatibility.codec_for(store, codec)
        facts = _facts(store, found, people or {}, partition, mini)

        threads = cores() * (1 if location.folder else 2)  # uploads leave the cores idle
        with progress("Converting", listing.size, show=leader) as advance:
            build = Builder(location, store, CODECS[codec], advance, replace=replace).build
            built = list(read_ahead(build, listing.shards(), threads, 4 * threads))
        outcomes = [outcome for own in from_all(rank, built) for outcome in own]
        changed = sum(outcome.changed for outcome in outcomes)
        faults = [
            *found.faults,
            *(fault for outcome in outcomes for fault in outcome.left_out.faults),
        ]
        faults += [gap for own in from_all(rank, listing.without_copy(lost)) for gap in own]
        faults.sort(key=lambda gap: gap.source)
        if store is None and not changed:
            raise _nothing_stored(paths, location, faults)
        needed = (MODALITIES[o.modality].since_format for o in outcomes if o.changed)
        facts["version"] = max([facts["version"], *needed])
        if leader:
            commit(location, outcomes, faults if skip_bad else (), codec, facts)
        from_all(rank, None)

    if leader and faults:
        stderr.print("\n".join(describe_faults(faults)))
    other_forms = [path for outcome in outcomes for path in outcome.left_out.ignored]
    if leader and other_forms:
        stderr.print(_describe_other_forms(outcomes))
    report = IngestReport(
        root=str(location),
        mini=facts["mini"],
        files=found.files - len(other_forms),
        size=found.size,
        changed=changed,
        unchanged=len(outcomes) - changed,
        faults=tuple(faults),
        ignored=found.ignored + len(other_forms),
        ignored_files=tuple(sorted([*found.ignored_files, *other_forms]) if list_ignored else ()),
    )
    if faults and not skip_bad:
        raise IncompleteIngestError(report)
    return report


def _describe_other_forms(outcomes: Sequence[Outcome]) -> str:
    first = next(outcome for outcome in outcomes if outcome.left_out.ignored)
    return (
        f"Ignored {sum(len(outcome.left_out.ignored) for outcome in outcomes):,} file(s) that do "
        f"not hold {first.modality} as an array of {MODALITIES[first.modality].expected}, "
        f"such as {first.left_out.ignored[0]}."
    )


def _writable(root: Root | Location, storage_options: Mapping[str, Any] | None) -> Location:
    if isinstance(root, Location):
        return root
    if (url := root_url(root)) == DEMO:
        raise UsageError(f"{DEMO} is read-only. Name another root with --to.")
    return Location(url, storage_options)


def _facts(
    store: Store | None,
    found: Survey,
    people: Mapping[int, Person],
    partition: Partition | None,
    mini: bool | None,
) -> Facts:
    old = store.manifest if store else None
    # Format 1 stays as it is, for older releases, until it is told to record something new.
    version = old.version if old and mini is None else FORMAT_VERSION
    origin = compatibility.origin_for(store, found.synthetic)
    mini = compatibility.mini_for(store, found.codes, mini)
    return Facts(
        version=version,
        origin=origin,
        mini=mini if version > 1 else None,
        people=dict(sorted({**(old.people if old else {}), **people}.items())),
        gallery=(partition.gallery if partition else ()) or (old.gallery if old else ()),
    )


def _nothing_stored(sources: Sequence[AnyPath], root: Location, faults: Sequence[Gap]) -> CCGRError:
    if not sources:
        return UsageError(f"There is no store at {root} yet. Name a source to make one from.")
    message = (
        f"Found no sequences to store in {', '.join(map(str, sources))}. Expected files like "
        "1/AS1/180_1.avi/180_1sil-1-AS1.pkl. Archives must be named one by one."
    )
    if not faults:
        return UsageError(message)
    return DataError("\n".join([message, *describe_faults(faults)]))
