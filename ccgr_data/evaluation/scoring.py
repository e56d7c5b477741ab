"""`evaluate`: check the input, choose a protocol, and score it on one rank or several."""

import os
from collections.abc import Hashable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import ArrayLike

from ccgr_data._runtime.devices import Device
from ccgr_data._runtime.files import AnyPath
from ccgr_data._runtime.ranks import ALONE, Rank, joined
from ccgr_data.catalog import Person
from ccgr_data.catalog.keys import CELLS
from ccgr_data.catalog.names import choose
from ccgr_data.catalog.presets import DRAWS
from ccgr_data.catalog.selection import Selection, as_list
from ccgr_data.datasets import (
    PROTOCOLS,
    DatasetInfo,
    Partition,
    Protocol,
    find_protocol,
    read_partition,
)
from ccgr_data.errors import DataError, UsageError
from ccgr_data.evaluation.cross_view import Grid, grid_averages
from ccgr_data.evaluation.distances import METRICS, Points, as_array, device_for, full_precision
from ccgr_data.evaluation.other_datasets import DatasetTestSet, score_dataset
from ccgr_data.evaluation.provenance import CCGR, Provenance
from ccgr_data.evaluation.report.metrics import (
    RetrievalScores,
    by_condition,
    by_person,
    headline_fields,
    retrieval_fields,
)
from ccgr_data.evaluation.report.probes import key_column, probe_table
from ccgr_data.evaluation.report.report import AnyReport, DatasetReport, GridReport, RetrievalReport
from ccgr_data.evaluation.retrieval import Entries, rank_probes, retrieval_columns, whole_gallery
from ccgr_data.evaluation.test_set import CCGRTestSet, Gallery, as_texts
from ccgr_data.evaluation.tiles import count_hits, float32_is_accurate


def evaluate(
    embeddings: ArrayLike | torch.Tensor,
    keys: Iterable[str],
    protocol: str | Protocol | AnyPath | None = None,
    *,
    dataset: DatasetInfo | None = None,
    gallery: Gallery | None = None,
    partition: AnyPath | None = None,
    one_probe: bool = False,
    metric: str = "euclidean",
    flatten: bool = False,
    precision: str | None = None,
    device: Device = None,
    synthetic: bool = False,
    distributed: bool = False,
    provenance: Provenance | None = None,
    people: Mapping[int, Person] | None = None,
    probes: Iterable[str] | None = None,
    **filters: object,
) -> AnyReport:
    """Score embeddings by CCGR's "easy", "hard" or "retrieval" protocol, or by another dataset's.

        evaluate(embeddings, keys).rank1_hard
        evaluate(embeddings, keys, partition="CCGR-MINI.json", containing="CL").map
        evaluate(embeddings, keys, "casia-b").rank1["CL"]

    `embeddings` is an array, memory map or tensor of (N, channels, parts) or (N, channels), and
    `keys` names its rows, in our spelling or the download's. With no protocol it is retrieval if
    there is a gallery, else hard. The gallery is a list of keys, or comes from a partition file.
    `one_probe` draws one probe a subject instead. Ties count against the probe.

    The filters of `CCGR`, and a list of keys in `probes`, choose the probes and leave the gallery
    whole. `people` is the subject table, for ages and genders.

    With `distributed=True` the ranks share the work: every rank makes the call with all the
    embeddings, and gets the same report.
    """
    array, texts = as_array(embeddings), as_texts(keys)
    if len(texts) != len(array):
        raise DataError(
            "Each embedding needs one key, but the lengths differ: "
            f"got {len(array):,} embeddings and {len(texts):,} keys."
        )
    metric = choose("metric", metric, METRICS)
    precision = precision and choose("precision", precision, ("float32", "float64"))
    if partition is not None and gallery is not None:
        raise UsageError("Give a gallery or a partition file, not both.")
    protocol = protocol or (dataset.protocol if dataset else None)
    chosen, gallery = _find_protocol(protocol, provenance), partition or gallery

    test_set: CCGRTestSet | DatasetTestSet
    facts: dict[str, object]
    if isinstance(chosen, Protocol):
        if filters or one_probe or not isinstance(gallery, str | os.PathLike | None):
            option = next(iter(filters), "one_probe" if one_probe else "a list of gallery keys")
            raise UsageError(f"The {chosen.name} protocol does not take {option}: that is CCGR's.")
        test_set = DatasetTestSet(texts, chosen, _partition(gallery, dataset), probes)
        facts = {"protocol": chosen.name, "rules": test_set.rules, "left_out": test_set.left_out}
    else:
        selection = Selection(keys=probes, **filters)
        test_set = CCGRTestSet(texts, chosen, gallery, one_probe, selection, people or {})
        seen = provenance and provenance.count_seen(test_set.subjects)
        facts = {"protocol": test_set.protocol, "filters": selection.filters, "seen_subjects": seen}
    facts |= {
        "metric": metric,
        "flatten": bool(flatten),
        "subjects": len(test_set.subjects),
        "sequences": len(test_set.rows),
        "synthetic": bool(synthetic),
        "test_set": test_set.digest(),
        "caveat": test_set.caveat,
        "provenance": provenance,
    }

    target, rows = device_for(array, device), test_set.rows
    with joined() if distributed else nullcontext(ALONE) as rank, full_precision(target):
        points = Points(
            array,
            rows,
            lambda number: texts[rows[number]],
            cosine=metric == "cosine",
            flatten=flatten,
            device=target,
        )
        if len(set(rank.gather(repr((facts, precision, points.largest))))) > 1:
            raise UsageError(
                "Every rank must pass the same embeddings, keys and options, but they differ. "
                "Gather the embeddings first, or leave out distributed=True to score each alone."
            )
        if isinstance(test_set, DatasetTestSet):
            return DatasetReport.model_validate(
                facts | score_dataset(test_set, points, precision, rank)
            )
        if test_set.protocol == "retrieval":
            return RetrievalReport.model_validate(facts | _score_retrieval(test_set, points, rank))
        return GridReport.model_validate(facts | _score_grid(test_set, points, precision, rank))


def scoring_options(
    dataset: DatasetInfo, filters: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """How a store's selection is scored, for `evaluate`, `check_scorable` or `write_embeddings`.

    evaluate(embeddings, keys, **scoring_options(ds.dataset, ds.filters))
    """
    filters, lists = filters or {}, dataset.partition
    is_ccgr = dataset.name in (CCGR, "ccgr-mini")
    one_probe = any(preset in DRAWS for preset in filters.get("preset", ()))
    scores_everyone = is_ccgr or "train" in filters.get("split", ())
    partition = Partition(test=() if scores_everyone else lists.test, probes=lists.probes)
    return {
        "dataset": replace(dataset, partition=partition),
        "gallery": list(lists.gallery) if lists.gallery and not one_probe else None,
        "one_probe": one_probe,
    }


def _partition(file: AnyPath | None, dataset: DatasetInfo | None) -> Partition:
    return read_partition(file) if file else dataset.partition if dataset else Partition()


def check_scorable(
    keys: Iterable[str],
    *,
    dataset: DatasetInfo | None = None,
    gallery: Gallery | None = None,
    one_probe: bool = False,
) -> None:
    """Raise the `UsageError` that `evaluate` would raise for these keys, before embedding them."""
    if dataset and dataset.name not in (CCGR, "ccgr-mini"):
        if not dataset.protocol:
            raise UsageError(f"{dataset.title} has no protocol.")
        DatasetTestSet(as_texts(keys), dataset.protocol, dataset.partition, None)
        return
    test_set = CCGRTestSet(keys, None, gallery, one_probe, Selection(), {})
    if test_set.protocol != "retrieval":
        Grid(test_set.codes, test_set.is_probe, values=1, easy=False)


def _find_protocol(
    given: str | Protocol | AnyPath | None, provenance: Provenance | None
) -> str | Protocol | None:
    chosen = None if given is None else find_protocol(given)
    if (
        provenance
        and provenance.dataset not in (CCGR, "ccgr-mini")
        and not isinstance(chosen, Protocol)
    ):
        raise UsageError(
            f"These embeddings are of {provenance.dataset}, not of CCGR. Name its protocol with "
            f"--protocol: {', '.join(PROTOCOLS)}, or a JSON file of your own."
        )
    return chosen


def _score_grid(
    test_set: CCGRTestSet, points: Points, precision: str | None, rank: Rank
) -> dict[str, object]:
    codes, is_probe, easy = test_set.codes, test_set.is_probe, test_set.protocol == "easy"
    grid = Grid(codes, is_probe, points.values, easy=easy)
    if not precision:
        is_accurate = all(rank.gather(float32_is_accurate(points, grid.members)))
        precision = "float32" if is_accurate else "float64"
    dtype = getattr(torch, precision)
    share = count_hits(points, grid.members, grid.wanted, grid.columns, dtype, rank)
    hits = grid.by_sequence(reduce(np.add, rank.gather(share)))
    columns, tables = grid_averages(hits, codes, is_probe, easy=easy)
    table = probe_table(codes[is_probe], test_set.people, columns)
    return {"precision": precision, **tables, **headline_fields(table), **by_person(table)}


def _score_retrieval(test_set: CCGRTestSet, points: Points, rank: Rank) -> dict[str, object]:
    codes, masks = test_set.codes, (test_set.is_probe, test_set.in_gallery)
    everything = Entries.of_one_view(points, np.arange(len(codes)), codes // CELLS)
    probes, gallery = (everything.take(np.flatnonzero(mask)) for mask in masks)
    results = rank_probes(probes, gallery, whole_gallery, torch.float64, rank)
    columns = retrieval_columns(results, lambda numbers: key_column(codes[numbers]))
    table = probe_table(codes[test_set.is_probe], test_set.people, columns)
    fields = retrieval_fields(table, len(gallery.numbers), test_set.skipped)
    return {"precision": "float64", **fields, **by_condition(table), **by_person(table)}


def retrieval_scores(
    probes: ArrayLike | torch.Tensor,
    probe_labels: Iterable[Hashable],
    gallery: ArrayLike | torch.Tensor,
    gallery_labels: Iterable[Hashable],
    *,
    metric: str = "euclidean",
    flatten: bool = False,
    device: Device = None,
) -> RetrievalScores:
    """Rank-k, mAP and mINP, by the code that scores Mini. Equal labels mean the same subject.

        retrieval_scores(probes, ["p1", "p2"], gallery, ["p2", "p3", "p1"]).rank1

    Every probe is ranked against the whole gallery. Probes whose label is not in the gallery are
    skipped and counted.
    """
    probe_array, gallery_array = as_array(probes), as_array(gallery)
    if probe_array.shape[1:] != gallery_array.shape[1:]:
        raise DataError(
            "Probes and gallery need embeddings of one shape; got "
            f"{tuple(probe_array.shape[1:])} and {tuple(gallery_array.shape[1:])}."
        )
    queried = _labels(probe_labels, len(probe_array), "probe")
    enrolled = _labels(gallery_labels, len(gallery_array), "gallery")
    number_of = {label: number for number, label in enumerate(dict.fromkeys(enrolled))}
    subjects = np.array([number_of.get(label, -1) for label in queried])
    matched = np.flatnonzero(subjects >= 0)
    if len(number_of) < 2 or not len(matched):
        raise UsageError(
            "Retrieval needs two subjects in the gallery, and a probe of one of them; got "
            f"{len(number_of):,} subject(s), such as {enrolled[0]!r}, and {len(matched):,} such "
            f"probe(s). The first probe's label is {queried[0]!r}."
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
        results = rank_probes(
            Entries.of_one_view(others, matched, subjects[matched]),
            Entries.of_one_view(points, rows, np.array([number_of[label] for label in enrolled])),
            whole_gallery,
            torch.float64,
            ALONE,
        )
    columns = retrieval_columns(results, pa.array)
    names = [str(enrolled[row]) for row in columns["nearest_true"].to_pylist()]
    table = pa.table({"probe": matched, "subject": names} | columns)
    fields = retrieval_fields(table, len(enrolled), len(queried) - len(matched))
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
