"""`evaluate`: check the input, choose a protocol, and share the work over the ranks."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from functools import reduce
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike

from ccgr_data._runtime import ranks
from ccgr_data._runtime.devices import Device
from ccgr_data.catalog import Person
from ccgr_data.catalog.keys import CELLS, format_key
from ccgr_data.catalog.names import choose
from ccgr_data.catalog.selection import Selection
from ccgr_data.errors import UsageError
from ccgr_data.evaluation.averages import grid_averages
from ccgr_data.evaluation.distances import full_precision
from ccgr_data.evaluation.grid import Grid
from ccgr_data.evaluation.inputs import METRICS, Gallery, as_texts
from ccgr_data.evaluation.points import Points, as_array, device_for
from ccgr_data.evaluation.probes import key_column, probe_table
from ccgr_data.evaluation.provenance import Provenance
from ccgr_data.evaluation.report.report import GridReport, RetrievalReport
from ccgr_data.evaluation.retrieval import Entries, rank_gallery, result_columns
from ccgr_data.evaluation.scores import by_condition, by_person, headline_fields, retrieval_fields
from ccgr_data.evaluation.task import Task
from ccgr_data.evaluation.tiles import count_hits, float32_will_do

T = TypeVar("T")


class _Team(NamedTuple):
    """The ranks that share one scoring."""

    rank: ranks.Rank

    def gather(self, value: T) -> list[T]:
        return ranks.gather(value) if self.rank.world_size > 1 else [value]


def evaluate(
    embeddings: ArrayLike | torch.Tensor,
    keys: Iterable[str],
    protocol: str | None = None,
    *,
    gallery: Gallery | None = None,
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
) -> GridReport | RetrievalReport:
    """Score embeddings by the "easy", "hard" or "retrieval" protocol.

        evaluate(embeddings, keys).rank1_hard
        evaluate(embeddings, keys, gallery="CCGR-MINI.json", containing="CL").map

    `embeddings` is an array, memory map or tensor of (N, channels, parts) or (N, channels), and
    `keys` names its rows, in our spelling or the download's. With no protocol it is retrieval if
    there is a gallery, else hard. `gallery` is a list of keys or a partition file; `one_probe`
    draws one probe a subject instead, and the rest are the gallery. Ties count against the probe.

    The filters of `CCGR`, and a list of keys in `probes`, choose the probes and leave the gallery
    whole. `people` is the subject table, for ages and genders.

    Under torchrun, every rank passes all the embeddings and gets the same report. To score on one
    rank alone, pass `distributed=False`.
    """
    array, selection = as_array(embeddings), Selection(keys=probes, **filters)
    metric = choose("metric", metric, METRICS)
    precision = precision and choose("precision", precision, ("float32", "float64"))
    task = Task(keys, len(array), protocol, gallery, one_probe, selection, people or {})
    facts = {
        "protocol": task.protocol,
        "metric": metric,
        "flatten": bool(flatten),
        "subjects": len(task.subjects),
        "sequences": len(task.codes),
        "synthetic": bool(synthetic),
        "filters": selection.filters,
        "test_set": task.digest(),
        "caveat": task.caveat,
        "provenance": provenance,
        "seen_subjects": provenance and provenance.count_seen(task.subjects),
    }
    target = device_for(array, device)
    joined = ranks.joined() if distributed else nullcontext(ranks.Rank(0, 1))
    with joined as rank, full_precision(target):
        team = _Team(rank)
        points = Points(
            array,
            task.rows,
            lambda number: format_key(task.codes[number]),
            cosine=metric == "cosine",
            flatten=flatten,
            device=target,
        )
        if len(set(team.gather(repr((facts, precision, points.largest))))) > 1:
            raise UsageError(
                "Every rank must pass the same embeddings, keys and options, but they differ. "
                "Gather the embeddings first, or pass distributed=False to score each share alone."
            )
        if task.protocol == "retrieval":
            return RetrievalReport.model_validate(facts | _score_retrieval(task, points, team))
        return GridReport.model_validate(facts | _score_grid(task, points, precision, team))


def check_scorable(
    keys: Iterable[str],
    protocol: str | None = None,
    *,
    gallery: Gallery | None = None,
    one_probe: bool = False,
) -> None:
    """Raise the `UsageError` that `evaluate` would raise for these keys, before embedding them."""
    texts = as_texts(keys)
    task = Task(texts, len(texts), protocol, gallery, one_probe, Selection(), {})
    if task.protocol != "retrieval":
        Grid(task.codes, task.is_probe, 1, easy=task.protocol == "easy")


def _score_grid(
    task: Task, points: Points, precision: str | None, team: _Team
) -> dict[str, object]:
    easy = task.protocol == "easy"
    grid = Grid(task.codes, task.is_probe, points.values, easy=easy)
    if not precision:
        enough = all(team.gather(float32_will_do(points, grid.members)))
        precision = "float32" if enough else "float64"
    dtype = getattr(torch, precision)
    share = count_hits(points, grid.members, grid.wanted, grid.columns, dtype, team.rank)
    hits = grid.by_sequence(reduce(np.add, team.gather(share)))
    columns, tables = grid_averages(hits, task.codes, task.is_probe, easy=easy)
    table = probe_table(task.codes[task.is_probe], task.people, columns)
    return {"precision": precision, **tables, **headline_fields(table), **by_person(table)}


def _score_retrieval(task: Task, points: Points, team: _Team) -> dict[str, object]:
    codes = task.codes
    everything = Entries(points, np.arange(len(codes)), codes // CELLS)
    probes, gallery = (everything.take(np.flatnonzero(m)) for m in (task.is_probe, task.in_gallery))
    results = np.concatenate(team.gather(rank_gallery(probes, gallery, team.rank)))
    columns = result_columns(results, lambda numbers: key_column(codes[numbers]))
    table = probe_table(codes[task.is_probe], task.people, columns)
    fields = retrieval_fields(table, len(gallery.numbers), task.skipped)
    return {"precision": "float64", **fields, **by_condition(table), **by_person(table)}
