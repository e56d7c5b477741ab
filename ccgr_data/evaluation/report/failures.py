"""A run's worst probes, each with its nearest wrong match and its nearest true one."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ccgr_data._runtime.files import AnyPath
from ccgr_data.catalog.hashing import mix
from ccgr_data.catalog.keys import format_key, parse_key, unpack
from ccgr_data.catalog.selection import Selection
from ccgr_data.errors import DataError, UsageError
from ccgr_data.evaluation.cross_view import NM1
from ccgr_data.evaluation.embeddings_file import Embeddings, load_embeddings
from ccgr_data.evaluation.report.metrics import LABELS
from ccgr_data.evaluation.report.probes import codes_of
from ccgr_data.evaluation.report.report import CCGRReport, load_report
from ccgr_data.evaluation.scoring import retrieval_scores
from ccgr_data.evaluation.test_set import sequence_codes


class Failure(NamedTuple):
    """Three keys, and the probe's result in words."""

    probe: str
    wrong: str
    true: str
    result: str


def load_ccgr_report(folder: AnyPath) -> CCGRReport:
    """`load_report`, for a report whose probes are in a store."""
    if not isinstance(report := load_report(folder), CCGRReport):
        raise UsageError(
            f"Only CCGR's probes can be drawn, and {folder} is scored by {report.protocol}. "
            "Each probe's result is in its probes.parquet."
        )
    return report


def worst_probes(report: CCGRReport, run: Path, selection: Selection, limit: int) -> list[Failure]:
    """The selected probes that failed, worst first. Easy and hard need the run's embeddings."""
    table = report.probes_in(selection)
    # Many probes fail equally, and in key order they would all be one subject's.
    table = table.take(np.argsort(mix(0, codes_of(table))))
    if report.protocol == "retrieval":
        worst = table.filter(pc.field("rank") > 1).sort_by([("rank", "descending")])
        return [
            Failure(row["key"], row["nearest_wrong"], row["nearest_true"], f"rank {row['rank']}")
            for row in worst.slice(0, limit).to_pylist()
        ]
    return list(islice(_grid_failures(report, table, load_embeddings(run)), limit))


def _grid_failures(report: CCGRReport, table: pa.Table, stored: Embeddings) -> Iterator[Failure]:
    """A probe has many galleries. The matches shown are from the other views of one walk: NM1."""
    figure = f"rank1_{report.protocol}"
    order = [(figure, "ascending"), (f"rank5_{report.protocol}", "ascending")]
    worst = table.filter(pc.field(figure) < 100).sort_by(order)
    if stored.provenance != report.provenance:
        raise DataError("The report is not that of the embeddings beside it. Score them again.")
    codes = sequence_codes(stored.keys)
    subjects, walks, views = unpack(codes)
    for key, share in zip(worst["key"], worst[figure], strict=True):
        code = parse_key(key.as_py())
        subject, walk, view = unpack(code)
        if code not in codes:
            raise DataError(f"The report has {key}, and the embeddings do not. Score them again.")
        elsewhere = (walks != walk) & (views != view)
        own_walks = walks[elsewhere & (subjects == subject)]
        if NM1 not in own_walks and (report.protocol == "easy" or not len(own_walks)):
            continue  # its subject is in no gallery, so there is no true match to show
        gallery = np.flatnonzero(
            elsewhere & (walks == (NM1 if NM1 in own_walks else own_walks.min()))
        )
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
        wrong, true = (format_key(codes[gallery[found[f"nearest_{n}"]]]) for n in ("wrong", "true"))
        yield Failure(key.as_py(), wrong, true, f"{LABELS[figure]} {share.as_py():.0f}%")
