"""Ingest from start to finish: survey the sources, build shards on all cores, commit."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Annotated, Any

import numpy as np

from ccgr_data._runtime.cores import cores
from ccgr_data._runtime.files import AnyPath
from ccgr_data._runtime.filters import Names
from ccgr_data._runtime.names import choose
from ccgr_data._runtime.progress import progress, stderr
from ccgr_data._runtime.ranks import ALONE, Rank
from ccgr_data.catalog.subjects import Person
from ccgr_data.datasets import DATASETS, Partition, Protocol, read_partition
from ccgr_data.errors import CCGRError, DataError, UsageError
from ccgr_data.ingest import facts
from ccgr_data.ingest.ccgr.listing import DownloadListing
from ccgr_data.ingest.ccgr.subject_table import read_demographics
from ccgr_data.ingest.choices import (
    choose_dataset,
    file_patterns,
    given_protocol,
    refuse_options,
    stored_name,
)
from ccgr_data.ingest.from_files import FileSource, Listing
from ccgr_data.ingest.from_stores import StoreSource, as_store
from ccgr_data.ingest.report import IncompleteIngestError, IngestReport
from ccgr_data.ingest.source import JobSource
from ccgr_data.ingest.tree_listing import TreeListing
from ccgr_data.ingest.write.builder import Outcome
from ccgr_data.ingest.write.commit import existing_store
from ccgr_data.ingest.write.update import Update, updating
from ccgr_data.modalities import MODALITIES, modalities_named
from ccgr_data.selection import as_list
from ccgr_data.sources.archives import Source, open_source
from ccgr_data.sources.faults import describe_faults
from ccgr_data.sources.tree import is_tree
from ccgr_data.store import Location, Store
from ccgr_data.store.format.codecs import CODECS
from ccgr_data.store.format.manifest import SkippedFile
from ccgr_data.store.io.location import without_secrets
from ccgr_data.store.layout import with_keys
from ccgr_data.store.urls import DEMO, Root, root_url

AnySource = AnyPath | Location
_OTHERS = ", ".join(name for name in DATASETS if not name.startswith("ccgr"))


# Each annotated keyword is also an option of `ccgr ingest`: its help, and any other flags.
def ingest(
    sources: AnySource | Iterable[AnySource],
    root: Root | Location = None,
    *,
    dataset: Annotated[
        str | None, f"One of {_OTHERS}, or a name of your own. Default: the store's, or CCGR."
    ] = None,
    partition: Annotated[
        AnyPath | Partition | None,
        "A JSON file with the subjects of TRAIN_SET and TEST_SET, or with Mini's gallery.",
    ] = None,
    protocol: Annotated[
        AnyPath | Protocol | None, "How to score the dataset: a JSON file, or a protocol's name."
    ] = None,
    files: Annotated[
        Names | Mapping[str, str],
        "Which files to take, such as '*-sils.pkl' for silhouettes, or 'pose=*.pkl'.",
    ] = (),
    align: Annotated[
        bool | None, "Whether to align masks. Default: those that are raw.", "--align/--no-align"
    ] = None,
    people: Annotated[
        AnyPath | Mapping[int, Person] | None,
        "CCGR's ages and genders: CSV, TSV or XLSX.",
        "--demographics",
    ] = None,
    encoding: Annotated[str | None, "That table's text encoding. Default: detected."] = None,
    modality: Annotated[Names, "Also take the files that have this name, as a modality."] = (),
    picture: Annotated[
        bool | None, "Whether that modality's frames are images.", "--picture/--no-picture"
    ] = None,
    codec: Annotated[
        str | None,
        "Compression for a new store: lz4 (faster to load; the default in a folder) or zstd "
        "(smaller; the default for a URL).",
    ] = None,
    mini: Annotated[
        bool | None, "CCGR-Mini or the full set. Default: from the keys.", "--mini/--full"
    ] = None,
    replace: Annotated[bool, "Overwrite stored sequences that differ from the sources'."] = False,
    trust_folders: Annotated[bool, "Accept file names that contradict their folders."] = False,
    skip_bad: Annotated[bool, "Accept faulty files as gaps, and record them."] = False,
    list_ignored: Annotated[bool, "Write each ignored file's path to stdout."] = False,
    storage_options: Mapping[str, Any] | None = None,
    rank: Rank = ALONE,
) -> IngestReport:
    """Add the sources' sequences to the store at `root`, creating it if need be.

        ingest("CCGR-MINI", "s3://lab/ccgr", partition="CCGR-MINI.json")
        ingest("CASIA-B", "casia", dataset="casia-b")
        ingest(["casia", "s3://lab/ccgr"], "both", dataset="both")  # their training subjects

    The sources are folders and archives, or stores. If files are faulty, the rest is stored and
    `IncompleteIngestError` is raised, unless `skip_bad` accepts the gaps. With a `rank`, every rank
    of the process group must make this call.
    """
    say = stderr.print if rank.rank == 0 else lambda _: None
    given = [sources] if isinstance(sources, str | os.PathLike | Location) else list(sources)
    location, patterns = writable(root, storage_options), file_patterns(files)
    codec = None if codec is None else choose("codec", codec, CODECS)
    extra = modalities_named(map(str, [*as_list(modality), *patterns]))
    if isinstance(partition, str | os.PathLike):
        partition = read_partition(partition)
    elif not isinstance(partition, Partition | None):
        raise UsageError(f"partition is a JSON file, or a Partition; got {partition!r:.80}.")
    stores, existing = _source_stores(given, location, storage_options), existing_store(location)
    info = choose_dataset(dataset, stores, existing, partition)
    if is_ccgr := stored_name(info) == "ccgr":
        refuse_options("CCGR", protocol=protocol, files=patterns or None, align=align)
        mini = True if info.name == "ccgr-mini" else mini
    else:
        refuse_options(info.title, demographics=people, mini=mini)
    if stores:
        refuse_options("A store", modality=extra or None, picture=picture, align=align)
    if info.joins:
        refuse_options("A joint training set", partition=partition, protocol=protocol)
    if isinstance(people, str | os.PathLike):
        say(str(table := read_demographics(people, encoding)))
        people = table.people
    rules = given_protocol(protocol)

    with ExitStack() as stack:
        source: JobSource
        if stores:
            source = StoreSource(stores, joint=bool(info.joins))
        else:
            opened = _opened(stack, given, location)
            listing: Listing
            if is_ccgr:
                download = DownloadListing(opened, rank, extra, trust_folders, list_ignored)
                listing = stack.enter_context(closing(download))
            else:
                listing = TreeListing(opened, info, files=patterns, extra=extra, align=align)
            source = FileSource(listing, rank, picture)
            if not listing.survey.files and (given or not existing):
                is_other = is_ccgr and not dataset and any(map(is_tree, opened))
                raise _nothing_stored(given, location, listing.survey.faults, is_other)
        found = source.survey
        if absent := set(extra) - found.modalities - {gap.modality for gap in found.faults}:
            raise UsageError(
                f"The sources have no files of {min(absent)}. Expected that word in the name of a "
                "pickle or an .npy file, in each view's folder."
            )

        update = stack.enter_context(updating(location, rank))
        choose_dataset(dataset or info.name, stores, update.store, partition)  # now under the lock
        facts.check_modalities(update.store, found.modalities)
        modalities = source.modalities(update.store)
        chosen = facts.codec_for(location, update.store, codec)
        fields: dict[str, Any] = {"origin": facts.origin_for(update.store, found.synthetic)}
        if is_ccgr:
            fields |= facts.ccgr_facts(update.store, source, mini, people or {}, partition)
        else:
            update.use_names(with_keys(update.names, found.keys, found.sequences_by_subject()))
            subjects = update.keys.subjects
            fields |= facts.dataset_facts(update.store, source, info, subjects, partition, rules)
            fields["dataset"] = info.name
        threads = cores() * (1 if location.folder else 2)  # uploads leave the cores idle
        with progress("Converting", source.size(update), show=rank.rank == 0) as advance:
            jobs = source.jobs(update, modalities, chosen, advance)
            outcomes = update.build(update.builder(chosen, replace=replace), jobs, threads, advance)
        changed = sum(outcome.shard is not None for outcome in outcomes)
        faults = _faults(source, update, outcomes)
        if update.store is None and not changed:
            raise _nothing_stored(given, location, faults)
        gaps = [*_copied_gaps(source, update), *(faults if skip_bad else ())]
        update.commit(modalities, chosen, outcomes, gaps=gaps, stretched=found.stretched, **fields)

    other_forms = [path for outcome in outcomes for path in outcome.left_out.ignored]
    if rank.rank == 0:
        for line in (*describe_faults(faults), *_remarks(Store(location), outcomes)):
            say(line)
    report = IngestReport(
        root=str(location),
        dataset=info.name if not is_ccgr else "ccgr-mini" if fields["mini"] else "ccgr",
        mini=fields.get("mini"),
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


def _source_stores(
    sources: Sequence[AnySource], root: Location, storage_options: Mapping[str, Any] | None
) -> list[Store]:
    stores = list(filter(None, (as_store(source, storage_options) for source in sources)))
    if stores and len(stores) < len(sources):
        raise UsageError(f"{stores[0].location} is a store. Ingest it alone, and then the files.")
    if any(store.location.is_same(root) for store in stores):
        raise UsageError(f"{root} cannot be copied onto itself. Name another root with --to.")
    return stores


def _opened(stack: ExitStack, sources: Sequence[AnySource], root: Location) -> list[Source]:
    paths = [source for source in sources if not isinstance(source, Location)]
    opened = [stack.enter_context(closing(open_source(path))) for path in paths]
    for source in opened:
        if root.folder and root.folder.is_relative_to(source.path):
            raise UsageError(f"The store {root} cannot be inside the source {source.path}.")
    return opened


def _faults(source: JobSource, update: Update, outcomes: Sequence[Outcome]) -> list[SkippedFile]:
    copies = update.rank.gather([source.has(str(g.modality), str(g.key)) for g in update.lost])
    lost = [gap for gap, *found in zip(update.lost, *copies, strict=True) if not any(found)]
    bad = (fault for outcome in outcomes for fault in outcome.left_out.faults)
    return sorted([*source.survey.faults, *bad, *lost], key=lambda gap: gap.source)


def _copied_gaps(source: JobSource, update: Update) -> list[SkippedFile]:
    """A source store's gaps, except those that the destination has already filled."""
    gaps = list(source.manifest.gaps) if source.manifest else []
    if update.store and gaps:
        for modality in update.store.shards:
            codes = update.store.rows(modality)["code"].copy()
            gaps = [gap for gap in gaps if not update.fills(gap, modality, codes)]
    return gaps


def _remarks(store: Store, outcomes: Sequence[Outcome]) -> Iterable[str]:
    """What is no fault, but would surprise the user later."""
    if ignoring := [outcome for outcome in outcomes if outcome.left_out.ignored]:
        name, count = ignoring[0].modality, sum(len(one.left_out.ignored) for one in ignoring)
        yield (
            f"Ignored {count:,} file(s) that do not hold {name} as an array of "
            f"{MODALITIES[name].expected}, such as {ignoring[0].left_out.ignored[0]}."
        )
    for name, contents in store.manifest.modalities.items():
        if contents.derived and (count := contents.sequences - len(store.rows(name))):
            yield (
                f"{count:,} sequence(s) have lost their {name}, which was made from other data. "
                f"Run `ccgr derive {name}` again to make it from the new data."
            )
    if store.manifest.names:
        partition = store.dataset.partition
        if len(others := np.setdiff1d(store.keys.subjects, [*partition.train, *partition.test])):
            yield (
                f"{len(others):,} subject(s), such as {str(others[0])!r}, are not in the "
                "partition. They are stored, and belong to neither split."
            )


def _nothing_stored(
    sources: Sequence[AnySource],
    root: Location,
    faults: Sequence[SkippedFile],
    is_other: bool = False,
) -> CCGRError:
    if not sources:
        return UsageError(f"There is no store at {root} yet. Name a source to make one from.")
    message = f"Found no sequences to store in {', '.join(map(without_secrets, sources))}."
    if is_other:
        message += (
            f" Its folders are not CCGR's. For another dataset, give --dataset: {_OTHERS}, or a "
            "name of your own with --partition."
        )
        return UsageError("\n".join([message, *describe_faults(faults[:3])]))
    if faults:
        return DataError("\n".join([message, *describe_faults(faults)]))
    return UsageError(
        f"{message} Expected files like 1/AS1/180_1.avi/180_1sil-1-AS1.pkl. Archives must be named "
        "one by one."
    )
