"""Scoring another dataset by its `Protocol`: choosing the probes and galleries, and ranking."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from ccgr_data._runtime.ranks import Rank
from ccgr_data.datasets import Partition
from ccgr_data.datasets.protocol import Protocol, matching
from ccgr_data.errors import DataError, UsageError
from ccgr_data.evaluation.distances import Points
from ccgr_data.evaluation.report.intervals import Floats
from ccgr_data.evaluation.report.metrics import RANKS, Group, Matrix
from ccgr_data.evaluation.retrieval import (
    Entries,
    rank_probes,
    retrieval_columns,
    view_by_view,
    whole_gallery,
)
from ccgr_data.evaluation.test_set import Indices, as_texts, check_unique

#: Cross-view scoring is repeated in float64 if rounding decides more of its outcomes than this.
FLOAT32_TOLERANCE = 1e-4


class ProbeSet(NamedTuple):
    """The numbers of its probes and of its gallery's sequences. A lone set has an empty name."""

    name: str
    probes: Indices
    gallery: Indices


def split_keys(keys: Sequence[str]) -> NDArray[np.str_]:
    """The subject, condition and view of each key: (keys, 3). No key may appear twice."""
    names = [key.split("/") for key in keys]
    for row, parts in enumerate(names):
        if len(parts) != 3 or not all(parts):
            raise DataError(
                f"A key is subject/condition/view, like 075/nm-01/090; key {row} is {keys[row]!r}."
            )
    check_unique(np.array(keys), keys.__getitem__)
    return np.array(names)


class DatasetTestSet:
    """`keys` are sorted, and `rows` are their embeddings' rows. Sequences are numbered so."""

    def __init__(
        self,
        keys: Sequence[str],
        protocol: Protocol,
        partition: Partition,
        probes: Iterable[str] | None,
    ) -> None:
        test_subjects, listed_probes = list(partition.test), list(partition.probes)
        if probes is not None and protocol.probes:
            raise UsageError(
                f"The {protocol.name} protocol chooses its probes. Leave `probes` out."
            )
        self.protocol, self._caveats = protocol, list[str]()

        names = split_keys(keys)
        in_test_set = self._in_test_set(names[:, 0], test_subjects)
        self.left_out = len(set(names[~in_test_set, 0].tolist()))
        order = np.argsort(np.array(keys))
        self.rows: Indices = order[in_test_set[order]]
        self.keys = [keys[row] for row in self.rows]
        self.names = names[self.rows]
        self.subjects, self.subject_numbers = np.unique(self.names[:, 0], return_inverse=True)
        views = self.names[:, 2]
        if protocol.view_separator:
            views = np.char.partition(views, protocol.view_separator)[:, 0]
        self.views, self.view_numbers = np.unique(views, return_inverse=True)

        self._check_conditions()
        listed = listed_probes if probes is None else as_texts(probes)
        #: A digest of the protocol, since two users may give one name to different ones.
        self.rules = _digest(protocol.model_dump_json(), [] if protocol.probes else sorted(listed))
        self.probe_sets = list(self._probe_sets(listed))
        if not self.probe_sets:
            raise UsageError(
                f"The {protocol.name} protocol has nothing to score: no probe has a gallery of two "
                f"subjects{' in another view' if protocol.scoring == 'cross-view' else ''}. These "
                f"are {len(self.subjects)} subject(s) in {len(self.views)} view(s), with the "
                f"conditions {_some(self.names[:, 1].tolist())}."
            )
        self._compare_with_whole(test_subjects)

    @property
    def caveat(self) -> str | None:
        """How these sequences differ from the protocol's whole test set; None if they do not."""
        return "; ".join(self._caveats) or None

    def digest(self) -> str:
        """Equal for two test sets only if they have the same probes, galleries and rules."""
        rules = self.protocol.scoring, self.protocol.reid, self.protocol.view_separator
        sets = [
            [name, *([self.keys[number] for number in side] for side in sides)]
            for name, *sides in self.probe_sets
        ]
        return _digest(rules, sets)

    def _in_test_set(self, subjects: NDArray[np.str_], listed: list[str]) -> NDArray[np.bool_]:
        if listed and not np.isin(subjects, listed).any():
            raise UsageError(
                f"The partition's TEST_SET ({_some(listed)}) has none of these subjects "
                f"({_some(subjects.tolist())}). Names must be the same, leading zeros too."
            )
        own = self.protocol.subjects if isinstance(self.protocol.subjects, tuple) else ()
        chosen = np.isin(subjects, listed or own)
        return chosen if chosen.any() else ~chosen

    def _check_conditions(self) -> None:
        conditions, patterns = set(self.names[:, 1].tolist()), self.protocol.patterns()
        if unknown := conditions - set(matching(conditions, [*patterns, *self.protocol.ignore])):
            raise UsageError(
                f"{len(unknown)} condition(s) fit nothing in the {self.protocol.name} protocol: "
                f"{_some(unknown)}. It has {', '.join(patterns)}. Keys are subject/condition/view, "
                f"and the first is {self.keys[0]}. For other names, declare a protocol of your own."
            )
        if absent := [pattern for pattern in patterns if not matching(conditions, [pattern])]:
            self._caveats.append(f"no sequence has the condition(s) {', '.join(absent)}")

    def _probe_sets(self, listed: list[str]) -> Iterator[ProbeSet]:
        conditions = self.names[:, 1]

        def having(patterns: Iterable[str]) -> Indices:
            return np.flatnonzero(np.isin(conditions, matching(np.unique(conditions), patterns)))

        chosen = {name: having(patterns) for name, patterns in self.protocol.probes.items()}
        ignored = having(self.protocol.ignore)
        for name, probes in (chosen or {"": self._listed_probes(listed)}).items():
            probes = np.setdiff1d(probes, ignored)
            gallery = np.setdiff1d(having(self.protocol.gallery_of(name)), ignored)
            if self.protocol.scoring == "retrieval" or not chosen:
                gallery = np.setdiff1d(gallery, probes)  # or a probe would find itself
            if self._can_score(probes, gallery):
                yield ProbeSet(name, probes, gallery)
            else:
                self._caveats.append(f"{name} is not scored, for lack of probes or a gallery")

    def _listed_probes(self, listed: list[str]) -> Indices:
        if not listed:
            raise UsageError(
                f"The {self.protocol.name} protocol takes its probes from a partition file's "
                "PROBE_SET. Pass the file with --partition (in Python: partition=...)."
            )
        # Partitions join the names with hyphens, which a name may hold too, so they are not split.
        wanted = {key.replace("/", "-") for key in listed}
        probes = np.flatnonzero([key.replace("/", "-") in wanted for key in self.keys])
        if not len(probes):
            raise UsageError(
                f"None of the listed probes, such as {listed[0]}, is among these keys, such as "
                f"{self.keys[0]}. Check that the partition is for this dataset."
            )
        if len(probes) < len(wanted):
            self._caveats.append(f"a subset with {len(probes):,} of the {len(wanted):,} probes")
        return probes

    def _can_score(self, probes: Indices, gallery: Indices) -> bool:
        enrolled = np.unique(self.subject_numbers[gallery])
        if len(enrolled) < 2 or not np.isin(self.subject_numbers[probes], enrolled).any():
            return False
        views = np.unique(self.view_numbers[np.r_[probes, gallery]])
        return self.protocol.scoring == "retrieval" or len(views) > 1

    def _compare_with_whole(self, listed: list[str]) -> None:
        present, whole = set(self.subjects.tolist()), self.protocol.subjects or tuple(listed)
        if isinstance(whole, int):
            if len(present) != whole:
                self._caveats.append(f"{len(present):,} subjects, where the test set has {whole:,}")
        elif whole and (others := present - set(whole)):
            self._caveats.append(
                f"{len(others)} of the {len(present)} subjects are not test subjects"
            )
        elif len(present) < len(set(whole)):
            self._caveats.append(
                f"a subset with {len(present)} of the {len(set(whole))} test subjects"
            )
        if (views := self.protocol.views) and len(self.views) != views:
            self._caveats.append(f"{len(self.views)} views, where the test set has {views}")


def score_dataset(
    test_set: DatasetTestSet, points: Points, precision: str | None, rank: Rank
) -> dict[str, object]:
    """The fields of a `DatasetReport` that come from the embeddings."""
    numbers, protocol = np.arange(len(test_set.keys)), test_set.protocol
    everything = Entries(points, numbers, test_set.subject_numbers, test_set.view_numbers)
    keys, tables, by_view = pa.array(test_set.keys), [], Matrix()
    view_ranks: list[Floats] = []
    if protocol.scoring == "cross-view":
        precision, view_ranks = _rank_in_views(everything, test_set.probe_sets, precision, rank)
    else:
        precision = "float64"

    for number, (name, probes, gallery) in enumerate(test_set.probe_sets):
        columns = {"key": keys.take(probes), "probe_set": pa.repeat(name, len(probes))}
        columns |= zip(("subject", "condition", "view"), test_set.names[probes].T, strict=True)
        if view_ranks:
            views = everything.views[probes]
            columns |= _cross_view_columns(view_ranks[number], views, everything.views[gallery])
            by_view[name] = {
                str(test_set.views[view]): float(columns["rank1"][views == view].mean())
                for view in np.unique(views[columns["weight"] > 0])
            }
        if protocol.reid or protocol.scoring == "retrieval":
            sides = everything if protocol.reid else everything._replace(views=0 * numbers)
            rank_block = partial(whole_gallery, skip_own_view=protocol.reid)
            dtype = getattr(torch, precision)
            results = rank_probes(sides.take(probes), sides.take(gallery), rank_block, dtype, rank)
            columns |= retrieval_columns(results, keys.take)
        tables.append(pa.table({k: pa.array(v, from_pandas=True) for k, v in columns.items()}))

    table = pa.concat_tables(tables)
    whole = Group.of(table)
    fields: dict[str, object] = {}
    by_set = Matrix()
    for figure, value in whole.headline.items():
        name, _, probe_set = figure.partition(" ")
        by_set.setdefault(name, {})[probe_set] = value
        fields[name] = by_set[name] if probe_set else value
    skipped = table["rank"].null_count if "rank" in table.column_names else 0
    fields |= {"intervals": whole.intervals, "by_view": by_view, "skipped": skipped}
    return fields | {"per_probe": table, "precision": precision}


def _rank_in_views(
    everything: Entries, probe_sets: Sequence[ProbeSet], precision: str | None, rank: Rank
) -> tuple[str, list[Floats]]:
    """The precision used, and each set's ranks: (probes, views). Sets share a gallery's work."""
    dtype, ranks = getattr(torch, precision or "float32"), dict[str, Floats]()
    for gallery in {one.gallery.tobytes(): one.gallery for one in probe_sets}.values():
        sets = [one for one in probe_sets if np.array_equal(one.gallery, gallery)]
        probes = np.unique(np.concatenate([one.probes for one in sets]))
        sides = everything.take(probes), everything.take(gallery)
        found = rank_probes(*sides, view_by_view, dtype, rank, other_views_only=True)
        hits = found[..., None] <= RANKS
        if not precision and np.mean(hits[:, :, 0] != hits[:, :, 1]) > FLOAT32_TOLERANCE:
            return _rank_in_views(everything, probe_sets, "float64", rank)
        ranks |= {one.name: found[np.searchsorted(probes, one.probes), :, 0] for one in sets}
    return precision or "float32", [ranks[one.name] for one in probe_sets]


def _cross_view_columns(
    ranks: Floats, views: NDArray[np.integer], gallery_views: NDArray[np.integer]
) -> dict[str, Floats]:
    """The percentage of other views that each probe hits, and its weight in the mean over pairs."""
    columns = np.arange(ranks.shape[1])
    compared = np.isin(columns, gallery_views) & (columns != views[:, None])
    count = compared.sum(1)
    hits = {f"rank{k}": ((ranks <= k) & compared).sum(1) for k in RANKS}
    shares = {name: 100 * found / np.where(count, count, np.nan) for name, found in hits.items()}
    return shares | {"weight": count / np.bincount(views)[views]}


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def _some(names: Iterable[str], most: int = 12) -> str:
    distinct = sorted(set(names))
    return ", ".join(distinct[:most]) + (" and more" if distinct[most:] else "")
