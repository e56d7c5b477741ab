"""Retrieval on any dataset's embeddings."""

from collections.abc import Hashable, Iterable

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike
from torch import Tensor

from ccgr_data._runtime.devices import Device
from ccgr_data._runtime.ranks import Rank
from ccgr_data.catalog.names import choose
from ccgr_data.catalog.selection import as_list
from ccgr_data.errors import DataError, UsageError
from ccgr_data.evaluation.distances import full_precision
from ccgr_data.evaluation.inputs import METRICS
from ccgr_data.evaluation.points import Points, as_array, device_for
from ccgr_data.evaluation.retrieval import Entries, rank_gallery, result_columns
from ccgr_data.evaluation.scores import RetrievalScores, retrieval_fields


def retrieval_scores(
    probes: ArrayLike | Tensor,
    probe_labels: Iterable[Hashable],
    gallery: ArrayLike | Tensor,
    gallery_labels: Iterable[Hashable],
    *,
    metric: str = "euclidean",
    flatten: bool = False,
    device: Device = None,
) -> RetrievalScores:
    """Rank-k, mAP and mINP, by the code that scores Mini. Equal labels mean the same subject.

        retrieval_scores(probes, ["p1", "p2"], gallery, ["p2", "p3", "p1"]).rank1

    Every probe meets the whole gallery. Probes whose label it lacks are skipped and counted.
    """
    probe_array, gallery_array = as_array(probes), as_array(gallery)
    if probe_array.shape[1:] != gallery_array.shape[1:]:
        raise DataError(
            "Probes and gallery need embeddings of one shape; got "
            f"{tuple(probe_array.shape[1:])} and {tuple(gallery_array.shape[1:])}."
        )
    sought = _labels(probe_labels, len(probe_array), "probe")
    enrolled = _labels(gallery_labels, len(gallery_array), "gallery")
    number_of = {label: number for number, label in enumerate(dict.fromkeys(enrolled))}
    subjects = np.array([number_of.get(label, -1) for label in sought])
    matched = np.flatnonzero(subjects >= 0)
    if len(number_of) < 2 or not len(matched):
        raise UsageError(
            "Retrieval needs two subjects in the gallery, and a probe of one of them; got "
            f"{len(number_of):,} subject(s), such as {enrolled[0]!r}, and {len(matched):,} such "
            f"probe(s). The first probe's label is {sought[0]!r}."
        )
    target, rows = device_for(probe_array, device), np.arange(len(enrolled))
    cosine = choose("metric", metric, METRICS) == "cosine"
    with full_precision(target):
        points = Points(
            gallery_array,
            rows,
            "gallery entry {}".format,
            cosine=cosine,
            flatten=flatten,
            device=target,
        )
        others = points.alongside(probe_array, "probe {}".format)
        results = rank_gallery(
            Entries(others, matched, subjects[matched]),
            Entries(points, rows, np.array([number_of[label] for label in enrolled])),
            Rank(0, 1),
        )
    names = [str(enrolled[row]) for row in results["nearest_true"]]
    table = pa.table({"probe": matched, "subject": names} | result_columns(results, pa.array))
    fields = retrieval_fields(table, len(enrolled), len(sought) - len(matched))
    return RetrievalScores.model_validate(fields)


def _labels(given: Iterable[Hashable], count: int, side: str) -> list[Hashable]:
    # Tensors hash by identity, so a list of them becomes plain numbers first.
    labels = [label.tolist() if hasattr(label, "tolist") else label for label in as_list(given)]
    if len(labels) != count or not all(isinstance(label, Hashable) for label in labels):
        raise DataError(
            f"Each {side} embedding needs one label, such as a number or a name; got {count:,} "
            f"embeddings and {len(labels):,} labels, starting with {labels[:1]}."
        )
    return labels
