"""What a manifest records besides the sequences, and which of it is fixed once a store is made."""

from collections.abc import Mapping, Sequence, Set
from typing import Any

from ccgr_data.catalog.edition import merged_edition
from ccgr_data.catalog.partition import checked_partition
from ccgr_data.catalog.subjects import Person
from ccgr_data.datasets import DatasetInfo, Partition, Protocol
from ccgr_data.datasets.partition import check_spelling
from ccgr_data.errors import UsageError
from ccgr_data.ingest.source import JobSource
from ccgr_data.store import Location, Store
from ccgr_data.store.format.codecs import CODECS, Codec
from ccgr_data.store.format.manifest import Manifest, Origin


def check_modalities(store: Store | None, modalities: Set[str]) -> None:
    if store and (unreadable := modalities & store.manifest.unknown.keys()):
        raise UsageError(
            f"{store.location} holds {min(unreadable)} in a codec that this release does not know. "
            "Upgrade ccgr-data, or name another root with --to."
        )


def origin_for(store: Store | None, synthetic: Set[bool]) -> Origin:
    """`synthetic` holds, for each source, whether it is marked as synthetic."""
    marks = {*synthetic, store.synthetic} if store else synthetic
    if len(marks) > 1:
        raise UsageError("Synthetic and real sequences cannot share a store. Use another root.")
    return "synthetic" if marks == {True} else "real"


def codec_for(location: Location, store: Store | None, asked: str | None) -> Codec:
    if store is None:  # decoding limits a local store's speed, and bytes limit a remote one's
        return CODECS[asked or ("lz4" if location.folder else "zstd")]
    kept = next(iter(store.manifest.modalities.values())).codec
    if asked not in (None, kept):
        raise UsageError(
            f"A store keeps its codec, and {store.location} has {kept}; got {asked}. "
            f"Leave out --codec, or convert it: `ccgr ingest {store.location} --to NEW --codec "
            f"{asked}`."
        )
    return CODECS[kept]


def ccgr_facts(
    store: Store | None,
    source: JobSource,
    mini: bool | None,
    people: Mapping[int, Person],
    partition: Partition | None,
) -> dict[str, Any]:
    """The source's manifest wins over the store's, and what the user gave wins last."""
    everyone: dict[int, Person] = {}
    gallery: Sequence[str] = ()
    for manifest in _manifests(store, source):
        everyone |= manifest.people
        gallery = manifest.partition.gallery or gallery
    if partition:
        gallery = checked_partition(partition.train, partition.test, partition.gallery) or gallery
    if mini is None and source.manifest:
        mini = source.manifest.mini
    stored = (str(store.location), store.manifest.mini, store.codes) if store else None
    return {
        "mini": merged_edition(stored, source.survey.codes, mini),
        "people": dict(sorted({**everyone, **people}.items())),
        "partition": Partition(gallery=tuple(gallery)),
    }


def dataset_facts(
    store: Store | None,
    source: JobSource,
    dataset: DatasetInfo,
    subjects: Sequence[str],
    partition: Partition | None,
    protocol: Protocol | None,
) -> dict[str, Any]:
    """The same for any other dataset. `subjects` are those of the store once it has the source."""
    manifests = _manifests(store, source)
    if dataset.joins:
        joins = dict.fromkeys([*(name for one in manifests for name in one.joins), *dataset.joins])
        return {"joins": tuple(joins), "partition": Partition(train=tuple(subjects))}
    recorded = list(dict.fromkeys(one.partition or dataset.partition for one in manifests))
    if len(recorded) > 1 and not partition:
        raise UsageError("The two stores have different partitions. Choose one with --partition.")
    partition = partition or next((one.partition for one in manifests), Partition())
    check_partition(partition or dataset.partition, subjects)
    protocol = protocol or next((one.protocol for one in manifests[::-1] if one.protocol), None)
    return {"partition": partition, "protocol": protocol}


def check_partition(partition: Partition, subjects: Sequence[str]) -> None:
    if both := set(partition.train) & set(partition.test):
        raise UsageError(
            f"A subject trains or tests, but the partition has {len(both):,} in both TRAIN_SET "
            f"and TEST_SET, such as {min(both)!r}."
        )
    listed = {*partition.train, *partition.test}
    check_spelling(listed, set(subjects))
    if listed.isdisjoint(subjects):
        raise UsageError(
            f"The partition names none of these subjects, such as {subjects[0]!r}. It has "
            f"{min(listed, default='no TRAIN_SET or TEST_SET')!r}. Check --dataset and --partition."
        )


def _manifests(store: Store | None, source: JobSource) -> list[Manifest]:
    return list(filter(None, [store.manifest if store else None, source.manifest]))
