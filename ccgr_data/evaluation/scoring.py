"""`evaluate`: check the input, choose the test set, and score it on one rank or several."""

from collections.abc import Hashable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import ArrayLike

from ccgr_data._runtime.devices import Device
from ccgr_data._runtime.files import AnyPath
from ccgr_data._runtime.names import choose
from ccgr_data._runtime.ranks import ALONE, process_group
from ccgr_data.catalog import Person
from ccgr_data.catalog.probes import groups_of_people, probe_columns
from ccgr_data.datasets import DATASETS, DatasetInfo
from ccgr_data.errors import DataError, UsageError
from ccgr_data.evaluation.caveats import caveat_of
from ccgr_data.evaluation.cells import Cells, score_cells
from ccgr_data.evaluation.distances import METRICS, Points, as_array, device_for, full_precision
from ccgr_data.evaluation.keys import as_texts
from ccgr_data.evaluation.probe_sets import score_probe_sets
from ccgr_data.evaluation.protocols import AnyProtocol, Gallery
from ccgr_data.evaluation.provenance import FOLDER, Provenance, qualified
from ccgr_data.evaluation.report.scores import Results, scores_of
from ccgr_data.evaluation.report.views import AnyReport, RetrievalScores, report_of
from ccgr_data.evaluation.retrieval import (
    Entries,
    cmc_scores,
    rank_probes,
    retrieval_columns,
    whole_gallery,
)
from ccgr_data.evaluation.test_set import TestSet
from ccgr_data.selection import as_list


def evaluate(
    embeddings: ArrayLike | torch.Tensor,
    keys: Iterable[str],
    protocol: AnyProtocol | None = None,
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
        evaluate(embeddings, keys, dataset=ds.dataset)

    `embeddings` is an array, memory map or tensor of (N, channels, parts) or (N, channels), and
    `keys` names its rows, in our spelling or the download's. With no protocol it is that of
    `dataset`, or for CCGR retrieval if there is a gallery, else hard. The gallery is a list of
    keys, or comes from a partition file. `one_probe` draws one probe a subject instead. Ties count
    against the probe.

    The filters of `CCGR`, and a list of keys in `probes`, choose the probes and leave the gallery
    whole. `people` is the subject table, for ages and genders. `synthetic` is of the test data.

    With `distributed=True` the ranks share the work: every rank makes the call with all the
    embeddings, and gets the same report.
    """
    texts = as_texts(keys)
    array, metric = as_array(embeddings, len(texts)), choose("metric", metric, METRICS)
    precision = precision and choose("precision", precision, ("float32", "float64"))
    test_set = TestSet(
        texts,
        protocol,
        dataset=dataset,
        gallery=gallery,
        partition=partition,
        one_probe=one_probe,
        probes=probes,
        provenance=provenance,
        people=people,
        filters=filters,
    )
    facts = _describe(test_set, provenance)
    facts |= {"metric": metric, "flatten": bool(flatten), "synthetic": bool(synthetic)}

    target = device_for(array, device)
    with process_group() if distributed else nullcontext(ALONE) as rank, full_precision(target):
        points = Points(array, test_set.rows, texts.__getitem__, metric, flatten, target)
        if len(set(rank.gather(repr((facts, precision, points.largest))))) > 1:
            raise UsageError(
                "Every rank must pass the same embeddings, keys and options, but they differ. "
                "Gather the embeddings first, or leave out distributed=True to score each alone."
            )
        score = score_cells if _has_cells(test_set) else score_probe_sets
        return report_of(facts | tabulate(test_set, score(test_set, points, precision, rank)))


def check_scorable(keys: Iterable[str], **options: Any) -> None:
    """Raise the `UsageError` that `evaluate` would raise for these keys, before embedding them.

    `options` are its `protocol`, `dataset`, `gallery`, `partition` and `one_probe`.
    """
    if _has_cells(test_set := TestSet(as_texts(keys), **options)):
        Cells(test_set, values=1)


def _has_cells(test_set: TestSet) -> bool:
    return test_set.is_ccgr and test_set.protocol.scoring != "retrieval"


def _describe(test_set: TestSet, provenance: Provenance | None) -> dict[str, Any]:
    """The fields of a report that do not depend on the embeddings."""
    return {
        "protocol": test_set.protocol.name,
        "dataset": test_set.dataset,
        "benchmark": test_set.benchmark,
        "subjects": len(test_set.subject_names),
        "sequences": len(test_set.rows),
        "gallery": len(np.unique(np.concatenate([one.gallery for one in test_set.probe_sets]))),
        "left_out": test_set.left_out,
        "unmatched": test_set.unmatched,
        "filters": test_set.selection.filters,
        "test_set": test_set.digest(),
        "rules": test_set.rules(),
        "caveat": caveat_of(test_set),
        "provenance": provenance,
        "seen_subjects": provenance and _count_seen(test_set, provenance),
    }


def _count_seen(test_set: TestSet, provenance: Provenance) -> int | None:
    names = test_set.subject_names
    if test_set.dataset in DATASETS:
        return provenance.count_seen(qualified(name, test_set.dataset) for name in names)
    # The subjects of an unnamed dataset could be those of any training set.
    return None if provenance.dataset.startswith(FOLDER) else provenance.count_seen(names)


def tabulate(test_set: TestSet, results: Results) -> dict[str, Any]:
    """The fields of a report that come from the embeddings."""
    tables = []
    for (name, probes, _), columns in zip(test_set.probe_sets, results.columns, strict=True):
        codes = test_set.codes[probes]
        if test_set.is_ccgr:
            names = probe_columns(codes, test_set.people)
        else:
            names = {"probe_set": pa.repeat(name, len(codes)), **test_set.space.columns(codes)}
        values = {name: pa.array(column, from_pandas=True) for name, column in columns.items()}
        tables.append(pa.table({"key": test_set.space.format_all(codes), **names, **values}))
    table = pa.concat_tables(tables)
    scores = [*scores_of(table), *results.breakdowns]
    for by, name, rows in groups_of_people(table):
        scores += scores_of(rows, by, name)
    without_match = table["rank"].null_count if "rank" in table.column_names else 0
    return {
        "precision": results.precision,
        "scores": scores,
        "per_probe": table,
        "probes": len(table),
        "skipped": test_set.skipped + without_match,
    }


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
    with full_precision(target):
        points = Points(gallery_array, rows, "gallery entry {}".format, metric, flatten, target)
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
    return RetrievalScores(
        scores=(*scores_of(table), *cmc_scores(columns["rank"].to_numpy(), len(enrolled))),
        per_probe=table,
        probes=len(matched),
        gallery=len(enrolled),
        skipped=len(queried) - len(matched),
    )


def _labels(given: Iterable[Hashable], count: int, side: str) -> list[Hashable]:
    # Tensors hash by identity, so a list of them becomes plain numbers first.
    labels = [label.tolist() if hasattr(label, "tolist") else label for label in as_list(given)]
    if len(labels) != count or not all(isinstance(label, Hashable) for label in labels):
        raise DataError(
            f"Each {side} embedding needs one label, such as a number or a name; got {count:,} "
            f"embeddings and {len(labels):,} labels, starting with {labels[:1]}."
        )
    return labels
