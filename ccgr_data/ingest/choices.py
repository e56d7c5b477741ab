"""From the options of `ingest` to the dataset that it stores."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ccgr_data._runtime.files import AnyPath
from ccgr_data._runtime.filters import Names
from ccgr_data.datasets import (
    DATASETS,
    DatasetInfo,
    Partition,
    Protocol,
    dataset_named,
    find_protocol,
)
from ccgr_data.errors import UsageError
from ccgr_data.modalities import modality_name
from ccgr_data.selection import as_list
from ccgr_data.store import Store


def choose_dataset(
    given: str | None, sources: Sequence[Store], store: Store | None, partition: Partition | None
) -> DatasetInfo:
    """The dataset that is named, or else that of the source store, or else the destination's.

    Stores that are ingested under a new name become a joint training set.
    """
    if len(sources) > 1 and not given and not (store and store.manifest.joins):
        raise UsageError(
            "Several stores make a joint training set. Name it with --dataset, or to copy the "
            "stores of one dataset, ingest them one at a time."
        )
    is_joining = bool(store and store.manifest.joins)
    known = [store] if is_joining else [*sources, store]
    name = given or next((one.manifest.dataset for one in known if one), "ccgr")
    dataset = dataset_named(name)
    if store and not _holds(store, dataset):
        raise UsageError(
            f"{store.location} holds {store.dataset.title}, and this would add {dataset.title}. "
            "Name another root with --to. To train on both, ingest the two stores into a third, "
            "with --dataset NAME."
        )
    if len(sources) == 1 and _holds(sources[0], dataset):
        return replace(dataset, joins=sources[0].manifest.joins)
    if sources:
        return _joint(dataset, sources, store)
    if is_joining:
        raise UsageError(f"{dataset.title} is a joint training set, so only stores can be added.")
    if not (partition or dataset.partition or store):
        file = f"its {dataset.partition_file}, from OpenGait's datasets/ folder"
        raise UsageError(
            f"{dataset.title} needs --partition: {file}."
            if dataset.partition_file
            else f"{name!r} is not one of {', '.join(DATASETS)}. A dataset of your own needs "
            "--partition: a JSON file whose lists TRAIN_SET and TEST_SET name subjects' folders."
        )
    return dataset


def refuse_options(what: str, **options: object) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise UsageError(f"{what} does not take --{given[0]}.")


def file_patterns(given: Names | Mapping[str, str]) -> dict[str, str]:
    """Each modality's pattern, from texts like `pose=*.pkl`. A bare one is for silhouettes."""
    if isinstance(given, Mapping):
        return {modality_name(name): pattern for name, pattern in given.items()}
    patterns = {}
    for text in as_list(given or ()):
        name, equals, pattern = text.partition("=")
        if not (equals and name.isidentifier()):
            name, pattern = "silhouette", text
        if (name := modality_name(name)) in patterns:
            raise UsageError(f"--files takes one pattern for each modality; got two for {name}.")
        patterns[name] = pattern
    return patterns


def given_protocol(given: AnyPath | Protocol | None) -> Protocol | None:
    if isinstance(found := given and find_protocol(given), str) and found:
        raise UsageError(f"The {found} protocol is CCGR's. Give a JSON file of your own.")
    return found or None


def stored_name(dataset: DatasetInfo) -> str:
    """The manifest's `dataset`. Mini has CCGR's, since the first keys may not tell them apart."""
    return "ccgr" if dataset.name == "ccgr-mini" else dataset.name


def _holds(store: Store, dataset: DatasetInfo) -> bool:
    return store.manifest.dataset == stored_name(dataset)


def _joint(dataset: DatasetInfo, sources: Sequence[Store], store: Store | None) -> DatasetInfo:
    if dataset.name in DATASETS or (store and not store.manifest.joins):
        raise UsageError(
            f"Stores of other datasets make a joint training set, which needs a name and a root of "
            f"its own; got {dataset.name!r}. To copy a store, leave out --dataset."
        )
    parts = [name for one in sources for name in one.dataset.joins or [one.dataset.name]]
    everyone = {*parts, *(store.manifest.joins if store else ())}
    people = [dataset_named(name).qualified("") for name in everyone]
    if len(set(parts)) < len(parts) or len(set(people)) < len(people):
        raise UsageError(
            f"Two of these datasets have the same people: {', '.join(sorted(everyone))}. Join only "
            "one of them."
        )
    for one in sources:
        if set(one.dataset.partition.train).isdisjoint(one.subjects()):
            raise UsageError(f"{one.location} has no training subjects to join.")
    return replace(dataset, joins=tuple(parts))
