"""Choosing the protocol, the lists that go with it, and the name of the dataset that it scores."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ccgr_data._runtime.files import AnyPath
from ccgr_data.catalog.presets import DRAWS
from ccgr_data.datasets import (
    DATASETS,
    PROTOCOLS,
    DatasetInfo,
    Partition,
    Protocol,
    find_protocol,
    read_partition,
)
from ccgr_data.datasets.ccgr import CCGR, CCGR_MINI, EASY, HARD, RETRIEVAL
from ccgr_data.errors import UsageError
from ccgr_data.evaluation.keys import as_texts

#: A partition file, or a list of keys.
Gallery = AnyPath | Iterable[str]
#: A protocol, its name, or a JSON file.
AnyProtocol = str | Protocol | AnyPath

RETRIEVAL_HINT = (
    "--partition CCGR-MINI.json for Mini, or --one-probe for presets B1 to B3 "
    "(in Python: gallery=... or one_probe=True)"
)
#: For a dataset that has no protocol: retrieval by its partition's lists, or else by a draw.
LISTED = Protocol(name="listed-probes", scoring="retrieval")
ONE_PROBE = Protocol(name="one-probe", scoring="retrieval")
_OF_CCGR = {protocol.name: protocol for protocol in (EASY, HARD, RETRIEVAL)}


def is_ccgr(dataset: str) -> bool:
    """Whether the dataset of this name is CCGR or CCGR-Mini."""
    return dataset in DATASETS and CCGR.name in (dataset, DATASETS[dataset].same_people_as)


def scoring_options(
    dataset: DatasetInfo, filters: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """How a store's selection is scored, for `evaluate`, `check_scorable` or `write_embeddings`.

    evaluate(embeddings, keys, **scoring_options(ds.dataset, ds.filters))
    """
    filters, lists = filters or {}, dataset.partition
    if is_ccgr(dataset.name):
        one_probe = any(preset in DRAWS for preset in filters.get("preset", ()))
        gallery = list(lists.gallery) if dataset.name == CCGR_MINI.name and not one_probe else []
        unlisted = replace(dataset, partition=Partition())
        return {"dataset": unlisted, "gallery": gallery or None, "one_probe": one_probe}
    # The lists name sequences of the test subjects, and so say nothing of the training split.
    on_training_split = "train" in filters.get("split", ())
    lists = Partition() if on_training_split else lists.model_copy(update={"train": ()})
    return {"dataset": replace(dataset, partition=lists), "gallery": None, "one_probe": False}


def read_lists(
    dataset: DatasetInfo | None, partition: AnyPath | None, gallery: Gallery | None
) -> Partition:
    """The test subjects and the listed sequences. What the caller gives outranks the dataset's."""
    if partition is not None and gallery is not None:
        raise UsageError("Give a gallery or a partition file, not both.")
    if isinstance(given := partition or gallery, str | os.PathLike):
        return read_partition(given)
    lists = dataset.partition if dataset else Partition()
    if given is None:
        return lists
    if not (keys := as_texts(given)):
        raise UsageError("A gallery lists the keys of at least two subjects; got an empty list.")
    return lists.model_copy(update={"gallery": tuple(keys)})


def choose_protocol(
    given: AnyProtocol | None,
    dataset: DatasetInfo | None,
    embedded: str,
    lists: Partition,
    one_probe: bool,
) -> Protocol:
    """The given one, or else the dataset's. `embedded` is the dataset that a provenance names."""
    found = None if given is None else find_protocol(given)
    if isinstance(found, Protocol):
        return found
    name = dataset.name if dataset else embedded
    if is_ccgr(name):
        return _OF_CCGR[found or (RETRIEVAL if one_probe or lists.gallery else HARD).name]
    if found or not dataset:
        raise UsageError(
            f"These embeddings are of {name}, not of CCGR. Name its protocol with "
            f"--protocol: {', '.join(PROTOCOLS)}, or a JSON file of your own."
        )
    return dataset.protocol or (LISTED if lists.gallery or lists.probes else ONE_PROBE)
