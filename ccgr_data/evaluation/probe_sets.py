"""Scoring probe sets against their galleries: across views, by retrieval, or both."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import torch

from ccgr_data._runtime.ranks import Rank
from ccgr_data.catalog.probes import groups_of_probes
from ccgr_data.evaluation.distances import Points
from ccgr_data.evaluation.report.intervals import Floats
from ccgr_data.evaluation.report.scores import RANKS, Columns, Results, Score
from ccgr_data.evaluation.retrieval import (
    Entries,
    Namer,
    cmc_scores,
    rank_probes,
    retrieval_columns,
    view_by_view,
    whole_gallery,
)
from ccgr_data.evaluation.test_set import Indices, ProbeSet, TestSet

#: Cross-view scoring is repeated in float64 if rounding decides more of its outcomes than this.
FLOAT32_TOLERANCE = 1e-4


def score_probe_sets(
    test_set: TestSet, points: Points, precision: str | None, rank: Rank
) -> Results:
    """Plain retrieval is always in float64."""
    protocol, numbers = test_set.protocol, np.arange(len(test_set.codes))
    by_view = protocol.scoring == "cross-view"
    views = test_set.views if by_view else np.zeros_like(numbers)
    everything = Entries(points, numbers, test_set.subjects, views)
    precision, view_ranks = (
        _rank_in_views(everything, test_set.probe_sets, precision, rank)
        if by_view
        else ("float64", {})
    )

    def keys_of(numbers: Indices) -> pa.Array:
        return test_set.space.format_all(test_set.codes[numbers])

    results = Results(precision, [], [])
    for name, probes, gallery in test_set.probe_sets:
        columns: Columns = {}
        if by_view:
            columns |= _cross_view_columns(view_ranks[name], views[probes], views[gallery])
            columns |= _worst_matches(view_ranks[name], keys_of)
            results.breakdowns.extend(_by_view(test_set, name, views[probes], columns))
        if protocol.reid or not by_view:
            rank_block = partial(whole_gallery, skip_own_view=protocol.reid)
            sides = everything.take(probes), everything.take(gallery)
            ranks = rank_probes(*sides, rank_block, getattr(torch, precision), rank)
            columns |= retrieval_columns(ranks, keys_of)
        if test_set.is_ccgr:
            first = np.asarray(columns["rank"])
            results.breakdowns.extend(cmc_scores(first, len(gallery)))
            results.breakdowns.extend(
                Score("rank1", float(100 * (first[chosen] == 1).mean()), by=by, name=group)
                for by, group, chosen in groups_of_probes(test_set.codes[probes])
            )
        results.columns.append(columns)
    return results


def _rank_in_views(
    everything: Entries, probe_sets: Sequence[ProbeSet], precision: str | None, rank: Rank
) -> tuple[str, dict[str, Floats]]:
    """The precision used, and each set's results of `view_by_view`. Sets share a gallery's work."""
    dtype, ranks = getattr(torch, precision or "float32"), dict[str, Floats]()
    for gallery in {one.gallery.tobytes(): one.gallery for one in probe_sets}.values():
        sets = [one for one in probe_sets if np.array_equal(one.gallery, gallery)]
        probes = np.unique(np.concatenate([one.probes for one in sets]))
        sides = everything.take(probes), everything.take(gallery)
        found = rank_probes(*sides, view_by_view, dtype, rank, other_views_only=True)
        hits = found[..., :2, None] <= RANKS
        if not precision and np.mean(hits[:, :, 0] != hits[:, :, 1]) > FLOAT32_TOLERANCE:
            return _rank_in_views(everything, probe_sets, "float64", rank)
        ranks |= {one.name: found[np.searchsorted(probes, one.probes)] for one in sets}
    return precision or "float32", ranks


def _cross_view_columns(results: Floats, views: Indices, gallery_views: Indices) -> Columns:
    """The percentage of other views that each probe hits, and its weight in the mean over pairs."""
    columns = np.arange(results.shape[1])
    compared = np.isin(columns, gallery_views) & (columns != views[:, None])
    count = compared.sum(1)
    hits = {f"rank{k}": ((results[..., 0] <= k) & compared).sum(1) for k in RANKS}
    shares = {name: 100 * found / np.where(count, count, np.nan) for name, found in hits.items()}
    return {**shares, "weight": count / np.bincount(views)[views]}


def _worst_matches(results: Floats, keys_of: Namer) -> Columns:
    """The nearest matches in the view where each probe ranks worst. Null if it misses in none."""
    ranks = np.nan_to_num(results[..., 0], posinf=0)
    worst = results[np.arange(len(ranks)), ranks.argmax(1), 2:].astype(np.intp)
    missed = pa.array(np.arange(len(ranks)), mask=ranks.max(1) <= 1)
    true, wrong = (keys_of(numbers).take(missed) for numbers in worst.T)
    return {"worst_true": true, "worst_wrong": wrong}


def _by_view(test_set: TestSet, name: str, views: Indices, columns: Columns) -> Iterator[Score]:
    for view in np.unique(views[columns["weight"] > 0]):
        percent = float(columns["rank1"][views == view].mean())
        yield Score("rank1", percent, None, name, "by_view", str(test_set.view_names[view]))
