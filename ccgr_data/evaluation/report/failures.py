"""A run's worst probes, each with its nearest wrong match and its nearest true one."""

from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ccgr_data._runtime.hashing import mix
from ccgr_data.datasets.ccgr import EASY, REFERENCE_WALK
from ccgr_data.errors import DataError, UsageError
from ccgr_data.evaluation.embeddings_file import Embeddings, load_embeddings
from ccgr_data.evaluation.keys import number_keys
from ccgr_data.evaluation.report.report import Report
from ccgr_data.evaluation.report.scores import LABELS
from ccgr_data.evaluation.report.views import GridReport
from ccgr_data.evaluation.scoring import retrieval_scores


class Failure(NamedTuple):
    """Three keys, and the probe's result in words."""

    probe: str
    wrong: str
    true: str
    result: str


def worst_probes(
    report: Report, run: Path, filters: Mapping[str, Any], limit: int
) -> list[Failure]:
    """The selected probes that failed, worst first. Easy and hard need the run's embeddings."""
    columns, is_grid = report.per_probe.column_names, isinstance(report, GridReport)
    if not report.per_probe or ("rank1" in columns and "worst_true" not in columns):
        raise UsageError(
            f"An earlier release scored {run}, and did not record the probes' matches. "
            f"Score it again: ccgr evaluate EMBEDDINGS_OR_RUN --out {run}"
        )
    table = report.probes_in(filters)
    # Many probes fail equally, and in key order they would all be one subject's.
    table = table.take(np.argsort(mix(0, np.arange(len(table)))))
    if is_grid:
        return list(islice(_cell_failures(report, table, load_embeddings(run)), limit))
    if "rank1" in columns:
        worst = _by_share(table, "").filter(pc.field("worst_true").is_valid())
        matches, result = ("worst_wrong", "worst_true"), "rank-1 {rank1:.0f}%"
    else:
        worst = table.filter(pc.field("rank") > 1).sort_by([("rank", "descending")])
        matches, result = ("nearest_wrong", "nearest_true"), "rank {rank}"
    # A probe may be in several probe sets.
    firsts = np.sort(np.unique(worst["key"].to_numpy(), return_index=True)[1])
    return [
        Failure(row["key"], row[matches[0]], row[matches[1]], result.format(**row))
        for row in worst.take(firsts[:limit]).to_pylist()
    ]


def _by_share(table: pa.Table, suffix: str) -> pa.Table:
    """The probes that miss in some gallery, from those that hit the fewest."""
    missed = table.filter(pc.field(f"rank1{suffix}") < 100)
    return missed.sort_by([(f"rank1{suffix}", "ascending"), (f"rank5{suffix}", "ascending")])


def _cell_failures(report: Report, table: pa.Table, stored: Embeddings) -> Iterator[Failure]:
    """A probe has many galleries. The matches shown are from the other views of one walk."""
    figure, worst = f"rank1_{report.protocol}", _by_share(table, f"_{report.protocol}")
    if stored.provenance != report.provenance:
        raise DataError("The report is not that of the embeddings beside it. Score them again.")
    space, codes = number_keys(stored.keys, ccgr=True)
    subjects, walks, views = space.unpack(codes)
    reference = space.number("condition", REFERENCE_WALK)
    for key, share in zip(worst["key"], worst[figure], strict=True):
        code = space.parse(key.as_py())
        subject, walk, view = space.unpack(code)
        if code not in codes:
            raise DataError(f"The report has {key}, and the embeddings do not. Score them again.")
        elsewhere = (walks != walk) & (views != view)
        enrolled = walks[elsewhere & (subjects == subject)]
        if reference not in enrolled and (report.protocol == EASY.name or not len(enrolled)):
            continue  # its subject is in no gallery, so there is no true match to show
        shown_walk = reference if reference in enrolled else enrolled.min()
        gallery = np.flatnonzero(elsewhere & (walks == shown_walk))
        if (subjects[gallery] == subject).all():
            continue
        [found] = retrieval_scores(
            stored.embeddings[codes == code],
            [subject],
            stored.embeddings[gallery],
            subjects[gallery],
            metric=report.metric,
            flatten=report.flatten,
        ).per_probe.to_pylist()
        wrong, true = (codes[gallery[found[name]]] for name in ("nearest_wrong", "nearest_true"))
        result = f"{LABELS[figure]} {share.as_py():.0f}%"
        yield Failure(key.as_py(), space.format(wrong), space.format(true), result)
