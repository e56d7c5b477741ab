"""Ingest from start to finish: survey the sources, build shards on all cores, commit."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any

from ccgr_data._runtime.cores import cores
from ccgr_data._runtime.files import AnyPath
from ccgr_data._runtime.filters import Names
from ccgr_data._runtime.progress import progress, stderr
from ccgr_data._runtime.ranks import ALONE, Rank
from ccgr_data._runtime.threads import read_ahead
from ccgr_data.catalog.names import choose
from ccgr_data.catalog.selection import as_list
from ccgr_data.catalog.subjects import Person
from ccgr_data.errors import CCGRError, DataError, UsageError
from ccgr_data.ingest import compatibility
from ccgr_data.ingest.from_files import FileSource
from ccgr_data.ingest.from_store import StoreSource, as_store
from ccgr_data.ingest.listing import Listing
from ccgr_data.ingest.report import IncompleteIngestError, IngestReport
from ccgr_data.ingest.subject_table import read_demographics
from ccgr_data.ingest.write.commit import existing_store
from ccgr_data.ingest.write.shards import Builder, Outcome, ShardJob
from ccgr_data.ingest.write.update import is_filled, updating
from ccgr_data.modalities import MODALITIES, Modality, modalities_named
from ccgr_data.sources.archives import open_source
from ccgr_data.sources.faults import describe_faults
from ccgr_data.store import Location, Store
from ccgr_data.store.format.codecs import CODECS, Codec
from ccgr_data.store.format.manifest import Gap, Manifest
from ccgr_data.store.io.location import without_secrets
from ccgr_data.store.partition import Partition, read_partition
from ccgr_data.store.urls import DEMO, Root, root_url

AnySource = AnyPath | Location


def ingest(
    sources: AnySource | Iterable[AnySource],
    root: Root | Location = None,
    *,
    people: AnyPath | Mapping[int, Person] | None = None,
    encoding: str | None = None,
    partition: AnyPath | Partition | None = None,
    modality: Names = (),
    codec: str | None = None,
    mini: bool | None = None,
    replace: bool = False,
    trust_folders: bool = False,
    skip_bad: bool = False,
    list_ignored: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    rank: Rank = ALONE,
) -> IngestReport:
    """Add the sources' sequences to the store at `root`, creating it if need be.

        report = ingest("CCGR-MINI", "s3://lab/ccgr", partition="CCGR-MINI.json")

    The sources are folders and archives, or one other store. The options are those of
    `ccgr ingest`, with `people` for the subject table. If files are faulty, the rest is stored and
    `IncompleteIngestError` is raised, unless `skip_bad` accepts the gaps. With a `rank`, every rank
    of the process group must make this call.
    """
    is_rank0 = rank.rank == 0
    given = [sources] if isinstance(sources, str | os.PathLike | Location) else list(sources)
    location = writable(root, storage_options)
    codec = None if codec is None else choose("codec", codec, CODECS)
    extra = modalities_named(map(str, as_list(modality)))
    if isinstance(people, str | os.PathLike):
        table = read_demographics(people, encoding)
        people = table.people
        if is_rank0:
            stderr.print(str(table))
    if isinstance(partition, str | os.PathLike):
        partition = read_partition(partition)
    if partition:
        compatibility.check_split(partition)

    with ExitStack() as stack:
        source: FileSource | StoreSource
        if original := _source_store(given, location, extra, storage_options):
            source = StoreSource(original, rank)
            mini = original.manifest.mini if mini is None else mini
        else:
            listing = _list_files(stack, given, location, rank, trust_folders, extra)
            source = FileSource(listing, rank, list_ignored=list_ignored)
        found = source.survey
        if not found.files and (given or not existing_store(location)):
            raise _nothing_stored(given, location, found.faults)
        if absent := set(extra) - found.modalities - {gap.modality for gap in found.faults}:
            raise UsageError(
                f"The sources have no files of {min(absent)}. Expected names like "
                f"1/AS1/180_1.avi/180_1{min(absent)}-1-AS1.npy, or the same with .pkl."
            )

        update = stack.enter_context(updating(location, rank))
        store = update.store
        compatibility.check_modalities(store, found.modalities)
        modalities = source.modalities(store)
        chosen = compatibility.codec_for(location, store, codec)
        facts = {
            "origin": compatibility.origin_for(store, found.synthetic),
            "mini": compatibility.mini_for(store, found.codes, mini),
            **_tables(
                [store.manifest if store else None, source.manifest], people or {}, partition
            ),
        }

        builder = Builder(update.location, store, chosen, replace=replace)
        built = _build(source, modalities, chosen, builder, location, show=is_rank0)
        outcomes = [outcome for own in rank.gather(built) for outcome in own]
        changed = sum(outcome.shard is not None for outcome in outcomes)
        faults = [*found.faults, *(fault for one in outcomes for fault in one.left_out.faults)]
        faults += [gap for own in rank.gather(source.without_copy(update.lost)) for gap in own]
        faults.sort(key=lambda gap: gap.source)
        if store is None and not changed:
            raise _nothing_stored(given, location, faults)
        if is_rank0:
            gaps = [*_copied_gaps(source.manifest, store), *(faults if skip_bad else ())]
            update.commit(modalities, chosen, outcomes, gaps=gaps, **facts)

    if is_rank0 and faults:
        stderr.print("\n".join(describe_faults(faults)))
    other_forms = [path for outcome in outcomes for path in outcome.left_out.ignored]
    if is_rank0 and other_forms:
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


def writable(root: Root | Location, storage_options: Mapping[str, Any] | None) -> Location:
    if isinstance(root, Location):
        return root
    if (url := root_url(root)) == DEMO:
        raise UsageError(
            f"{DEMO} is read-only. Name another root; `ccgr ingest {DEMO} --to FOLDER` copies it."
        )
    return Location(url, storage_options)


def _source_store(
    sources: Sequence[AnySource],
    root: Location,
    extra: Sequence[str],
    storage_options: Mapping[str, Any] | None,
) -> Store | None:
    store = next(filter(None, (as_store(source, storage_options) for source in sources)), None)
    if store is None:
        return None
    if len(sources) > 1:
        raise UsageError(f"{store.location} is a store. Ingest it alone, and then the others.")
    if extra:
        raise UsageError("--modality is for files. A store is copied with all its modalities.")
    if store.location.is_same(root):
        raise UsageError(f"{root} cannot be copied onto itself. Name another root with --to.")
    return store


def _list_files(
    stack: ExitStack,
    sources: Sequence[AnySource],
    root: Location,
    rank: Rank,
    trust_folders: bool,
    extra: Sequence[str],
) -> Listing:
    paths = [source for source in sources if not isinstance(source, Location)]
    opened = [stack.enter_context(closing(open_source(path))) for path in paths]
    for source in opened:
        if root.folder and root.folder.is_relative_to(source.path):
            raise UsageError(f"The store {root} cannot be inside the source {source.path}.")
    listing = Listing(opened, rank, trust_folders=trust_folders, extra=extra)
    return stack.enter_context(closing(listing))


def _build(
    source: FileSource | StoreSource,
    modalities: Mapping[str, Modality],
    codec: Codec,
    builder: Builder,
    root: Location,
    *,
    show: bool,
) -> list[Outcome]:
    def run(job: ShardJob) -> Outcome:
        if outcome := builder.finished(job):
            advance(job.size)
        return outcome or builder.build(job)

    threads = cores() * (1 if root.folder else 2)  # uploads leave the cores idle
    with progress("Converting", source.size, show=show) as advance:
        return list(read_ahead(run, source.jobs(modalities, codec, advance), threads, 4 * threads))


def _tables(
    manifests: Sequence[Manifest | None], people: Mapping[int, Person], partition: Partition | None
) -> dict[str, Any]:
    """The subject table and the gallery. Later manifests win, and what the user gave wins last."""
    everyone: dict[int, Person] = {}
    gallery: Sequence[str] = ()
    for manifest in filter(None, manifests):
        everyone |= manifest.people
        gallery = manifest.gallery or gallery
    return {
        "people": dict(sorted({**everyone, **people}.items())),
        "gallery": (partition.gallery if partition else ()) or gallery,
    }


def _copied_gaps(source: Manifest | None, store: Store | None) -> list[Gap]:
    """A source store's gaps, except those that the destination has already filled."""
    gaps = list(source.gaps) if source else []
    if store and gaps:
        for modality in store.shards:
            codes = store.rows(modality)["code"].copy()
            gaps = [gap for gap in gaps if not is_filled(gap, modality, codes)]
    return gaps


def _describe_other_forms(outcomes: Sequence[Outcome]) -> str:
    first = next(outcome for outcome in outcomes if outcome.left_out.ignored)
    return (
        f"Ignored {sum(len(outcome.left_out.ignored) for outcome in outcomes):,} file(s) that do "
        f"not hold {first.modality} as an array of {MODALITIES[first.modality].expected}, "
        f"such as {first.left_out.ignored[0]}."
    )


def _nothing_stored(
    sources: Sequence[AnySource], root: Location, faults: Sequence[Gap]
) -> CCGRError:
    if not sources:
        return UsageError(f"There is no store at {root} yet. Name a source to make one from.")
    names = (without_secrets(source) for source in sources)
    message = (
        f"Found no sequences to store in {', '.join(names)}. Expected files like "
        "1/AS1/180_1.avi/180_1sil-1-AS1.pkl. Archives must be named one by one."
    )
    if not faults:
        return UsageError(message)
    return DataError("\n".join([message, *describe_faults(faults)]))
