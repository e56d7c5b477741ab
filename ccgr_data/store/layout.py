"""What a manifest's dataset decides: its keys, its filters, and which subjects share a shard.

CCGR has its catalog, and a shard for each subject. Any other dataset has its names in the manifest.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ccgr_data.catalog.edition import looks_like_mini
from ccgr_data.catalog.keys import GRID
from ccgr_data.catalog.selection import GridSelection
from ccgr_data.datasets import DATASETS, DatasetInfo, Protocol, dataset_named
from ccgr_data.keys import Codes, KeySpace
from ccgr_data.selection import Selection
from ccgr_data.store.format.manifest import Manifest, Names

# Enough that GREW's 26,000 subjects need 500 shards, and few enough to keep all cores busy.
_SEQUENCES_A_SHARD = 256


def keys_of(names: Names | None) -> KeySpace:
    return KeySpace(names.subjects, names.conditions, names.views) if names else GRID


def shard_numbers_of(names: Names | None) -> NDArray[np.integer[Any]]:
    """The number of each subject's shard."""
    return np.array(names.shards if names else range(len(GRID.subjects)), np.int32)


def with_keys(names: Names | None, keys: KeySpace, sequences: Mapping[str, int]) -> Names:
    """`names` with those of `keys`. `sequences` counts them by subject.

    New subjects fill new shards in turn, so a subject never moves and no stored shard grows.
    """
    shards = dict(zip(names.subjects, names.shards, strict=True)) if names else {}
    number, filled = max(shards.values(), default=0), _SEQUENCES_A_SHARD
    for subject in (name for name in keys.subjects if name not in shards):
        if filled >= _SEQUENCES_A_SHARD:
            number, filled = number + 1, 0
        shards[subject], filled = number, filled + sequences[subject]
    return Names(
        subjects=tuple(sorted(shards)),
        conditions=tuple(sorted({*keys.conditions, *(names.conditions if names else ())})),
        views=tuple(sorted({*keys.views, *(names.views if names else ())})),
        shards=tuple(shards[subject] for subject in sorted(shards)),
    )


def selection_of(manifest: Manifest, keys: KeySpace, filters: dict[str, Any]) -> Selection:
    if manifest.names is None:
        return GridSelection(filters, manifest.people)
    partition = manifest.partition or dataset_named(manifest.dataset).partition
    return Selection(keys, filters, partition.train, partition.test)


def dataset_of(manifest: Manifest, codes: Callable[[], Codes]) -> DatasetInfo:
    if manifest.names is None:
        is_mini = looks_like_mini(codes()) if manifest.mini is None else manifest.mini
        known = DATASETS["ccgr-mini" if is_mini else "ccgr"]
        gallery = {"gallery": manifest.partition.gallery}
        return replace(known, partition=known.partition.model_copy(update=gallery))
    known = dataset_named(manifest.dataset)
    partition, protocol = manifest.partition or known.partition, manifest.protocol or known.protocol
    if protocol is None and partition.probes:
        name = re.sub(r"\W+", "-", f"{known.name}-retrieval").lstrip("-")
        protocol = Protocol(name=name, scoring="retrieval")
    return replace(known, partition=partition, protocol=protocol, joins=manifest.joins)
