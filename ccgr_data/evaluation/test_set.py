"""A test set: which of the embedded sequences a protocol scores, as probes and as galleries."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ccgr_data._runtime.files import AnyPath
from ccgr_data._runtime.hashing import mix
from ccgr_data.catalog import Person
from ccgr_data.catalog.probes import MIN_DENSITY, density
from ccgr_data.catalog.selection import GridSelection
from ccgr_data.catalog.subjects import subject_id
from ccgr_data.datasets import DATASETS, DatasetInfo, Partition
from ccgr_data.datasets.ccgr import CCGR, CCGR_MINI, CCGRProtocol
from ccgr_data.datasets.protocol import matching
from ccgr_data.errors import UsageError
from ccgr_data.evaluation import protocols
from ccgr_data.evaluation.keys import as_texts, number_keys, parse_keys
from ccgr_data.evaluation.provenance import Provenance
from ccgr_data.keys import Codes

Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

_PROBE_SALT = 0  # the presets' draws use 1 to 3


class ProbeSet(NamedTuple):
    """The numbers of its probes and of its gallery's sequences. A lone set has an empty name."""

    name: str
    probes: Indices
    gallery: Indices


class TestSet:
    """Takes the arguments of `evaluate` that choose sequences.

    Sequences are numbered in the order of their `codes`, and `rows` are their embeddings' rows.
    """

    def __init__(
        self,
        keys: Sequence[str],
        protocol: protocols.AnyProtocol | None = None,
        *,
        dataset: DatasetInfo | None = None,
        gallery: protocols.Gallery | None = None,
        partition: AnyPath | None = None,
        one_probe: bool = False,
        probes: Iterable[str] | None = None,
        provenance: Provenance | None = None,
        people: Mapping[int, Person] | None = None,
        filters: Mapping[str, Any] | None = None,
    ) -> None:
        lists = protocols.read_lists(dataset, partition, gallery)
        embedded = provenance.dataset if provenance else CCGR.name
        self.protocol = protocols.choose_protocol(protocol, dataset, embedded, lists, one_probe)
        self.is_ccgr = isinstance(self.protocol, CCGRProtocol)
        self.one_probe = one_probe or self.protocol is protocols.ONE_PROBE
        self.people = people or {}
        if one_probe and lists.gallery and (gallery is not None or partition):
            raise UsageError("Give a gallery or ask for one probe a subject, not both.")
        if self.is_ccgr:  # `probes` is then a filter, and not the protocol's list
            self.selection = GridSelection({"keys": probes, **(filters or {})}, people)
            test_subjects = tuple(f"{subject_id(name):04d}" for name in lists.test)
            self.lists = Partition(test=test_subjects, gallery=lists.gallery)
        else:
            self._refuse_options(filters or {}, gallery, probes)
            self.selection = GridSelection({})
            listed = {} if probes is None else {"probes": tuple(as_texts(probes))}
            self.lists = lists.model_copy(update=listed)

        self.space, every_code = number_keys(keys, ccgr=self.is_ccgr)
        self.rows = self._rows_to_score(every_code)
        self.codes: Codes = every_code[self.rows]
        self.subjects, self.conditions, view_numbers = self.space.unpack(self.codes)
        self.subject_names = [self.space.subjects[number] for number in np.unique(self.subjects)]
        separator = self.protocol.view_separator
        cameras = [name.partition(separator)[0] if separator else name for name in self.space.views]
        self.view_names, camera_of = np.unique(cameras, return_inverse=True)
        self.views: Indices = camera_of[view_numbers]

        #: What is listed or named, and was not embedded, in words.
        self.lacking: list[str] = []
        #: CCGR's probes whose subject is not in the gallery.
        self.skipped = 0
        self.probe_sets = self._ccgr_probe_set() if self.is_ccgr else self._scorable_sets()
        self.dataset, self.benchmark = self._names(dataset, embedded)

    def digest(self) -> str:
        """Equal for two test sets only if they have the same probes, galleries and rules."""
        if self.is_ccgr:
            [(_, probes, gallery)] = self.probe_sets
            codes = np.r_[self.codes[probes], -1, self.codes[gallery]]
            return hashlib.sha256(codes.astype("<i4").tobytes()).hexdigest()[:16]
        rules = self.protocol.scoring, self.protocol.reid, self.protocol.view_separator
        sets = [[name, *map(sorted, map(self.keys, sides))] for name, *sides in self.probe_sets]
        return _digest(rules, sets)

    def rules(self) -> str | None:
        """A digest of the protocol and its lists, since two users may give one name to two."""
        if self.is_ccgr:
            return None
        fields = self.protocol.model_dump_json(exclude={"sequences", "unmatched", "caveat"})
        listed = [] if self.protocol.probes else [*self.lists.probes, *self.lists.gallery]
        return _digest(fields, sorted(listed))

    def keys(self, numbers: Indices) -> list[str]:
        keys: list[str] = self.space.format_all(self.codes[numbers]).to_pylist()
        return keys

    def _refuse_options(self, filters: Mapping[str, Any], gallery: object, probes: object) -> None:
        name, is_list = self.protocol.name, not isinstance(gallery, str | os.PathLike | None)
        for option in filters:
            raise UsageError(f"The {name} protocol does not take {option}: that is CCGR's.")
        given = {"probes": probes is not None, "gallery": is_list, "one_probe": self.one_probe}
        for option in (option for option in given if given[option] and self.protocol.probes):
            raise UsageError(f"The {name} protocol chooses its probes. Leave `{option}` out.")

    def _rows_to_score(self, codes: Codes) -> Indices:
        """Those of the test subjects, in the conditions that the protocol uses."""
        protocol, listed = self.protocol, self.lists.test
        subjects, conditions, _ = self.space.unpack(codes)
        named = listed or (protocol.subjects if isinstance(protocol.subjects, tuple) else ())
        is_tested = np.isin(self.space.subjects, named)[subjects]
        if listed and not is_tested.any():
            found = (self.space.subjects[number] for number in np.unique(subjects))
            raise UsageError(
                f"The partition's TEST_SET ({some(listed)}) has none of these subjects "
                f"({some(found)}). Names must be the same, leading zeros too."
            )
        is_tested |= not is_tested.any()
        is_wanted = ~self._fitting(protocol.ignore)[conditions]
        is_used = self._fitting(["*"] if self.is_ccgr else protocol.patterns())[conditions]
        unmatched = conditions[is_tested & is_wanted & ~is_used]
        if len(unmatched) and protocol.unmatched == "refuse":
            names = [self.space.conditions[number] for number in np.unique(unmatched)]
            raise UsageError(
                f"{len(names)} condition(s) fit nothing in the {protocol.name} protocol: "
                f"{some(names)}. It has {', '.join(protocol.patterns())}. Keys are "
                f"subject/condition/view, and the first is {self.space.format(codes.min())}. "
                "For other names, declare a protocol of your own."
            )
        self.unmatched = len(unmatched)
        self.left_out = len(np.unique(subjects[is_wanted & ~is_tested]))
        order = np.argsort(codes)
        return order[(is_tested & is_wanted & is_used)[order]]

    def _fitting(self, patterns: Iterable[str]) -> Mask:
        """For each of the key space's conditions, whether it fits one of the patterns."""
        return np.isin(self.space.conditions, matching(self.space.conditions, patterns))

    def _splits(self) -> Iterator[ProbeSet]:
        protocol = self.protocol
        for name in protocol.probes or [""]:
            in_gallery = self._fitting(protocol.gallery_of(name))[self.conditions]
            if protocol.probes:
                is_probe = self._fitting(protocol.probes[name])[self.conditions]
            elif self.one_probe:
                is_probe = self._one_of_each_subject()
            elif self.lists.gallery:
                in_gallery = self._find(self.lists.gallery, "gallery sequences")
                is_probe = self._find(self.lists.probes) if self.lists.probes else ~in_gallery
            elif self.lists.probes:
                is_probe = self._find(self.lists.probes)
            elif self.is_ccgr:
                raise UsageError(f"Retrieval needs a gallery: pass {protocols.RETRIEVAL_HINT}.")
            else:
                raise UsageError(
                    f"The {protocol.name} protocol takes its probes from a partition file's "
                    "PROBE_SET. Pass the file with --partition (in Python: partition=...)."
                )
            if protocol.scoring == "retrieval" or not protocol.probes:
                in_gallery &= ~is_probe  # or a probe would find itself
            yield ProbeSet(name, np.flatnonzero(is_probe), np.flatnonzero(in_gallery))

    def _one_of_each_subject(self) -> Mask:
        """The sequence whose key has the lowest hash."""
        order = np.lexsort((mix(_PROBE_SALT, self.space.ids(self.codes)), self.subjects))
        firsts = order[np.diff(self.subjects[order], prepend=-1) != 0]
        return np.isin(np.arange(len(order)), firsts)

    def _find(self, listed: Sequence[str], what: str = "probes") -> Mask:
        if self.is_ccgr:
            wanted: set[Any] = set(parse_keys(self.space, listed).tolist())
            found = np.isin(self.codes, list(wanted))
        else:  # a partition joins the names with hyphens, which a name may hold too
            wanted = {key.replace("/", "-") for key in listed}
            keys = self.keys(np.arange(len(self.codes)))
            found = np.array([key.replace("/", "-") in wanted for key in keys], bool)
        if not found.any():
            raise UsageError(
                f"None of the listed {what}, such as {listed[0]}, is among these keys, such as "
                f"{some(self.keys(np.arange(len(found))[:1]))}. Check that the list is for this "
                "data, and embed the whole test split."
            )
        if absent := len(wanted) - found.sum():
            self.lacking.append(f"a subset that lacks {absent:,} of the {len(wanted):,} {what}")
        return found

    def _scorable_sets(self) -> list[ProbeSet]:
        probe_sets, by_view = [], self.protocol.scoring == "cross-view"
        for probe_set in self._splits():
            name, probes, gallery = probe_set
            enrolled = np.unique(self.subjects[gallery])
            has_views = not by_view or len(np.unique(self.views[np.r_[probes, gallery]])) > 1
            if has_views and len(enrolled) > 1 and np.isin(self.subjects[probes], enrolled).any():
                probe_sets.append(probe_set)
            else:
                self.lacking.append(f"{name} is not scored, for lack of probes or a gallery")
        if not probe_sets:
            conditions = (self.space.conditions[number] for number in np.unique(self.conditions))
            raise UsageError(
                f"The {self.protocol.name} protocol has nothing to score. It needs a gallery of at "
                f"least two subjects, and a probe of one of them{' in another view' * by_view}; "
                f"got {len(self.subject_names)} subject(s) in {len(np.unique(self.views))} "
                f"view(s), with the conditions {some(conditions)}. Embed the whole test split."
            )
        return probe_sets

    def _ccgr_probe_set(self) -> list[ProbeSet]:
        """Filters choose the probes, and leave the gallery whole."""
        if (count := len(self.subject_names)) < 2:
            where = " in the partition's TEST_SET" if self.lists.test else ""
            raise UsageError(f"A score needs at least two subjects; got {count}{where}.")
        if not self.people and self.selection.filters.keys() & {"age", "gender"}:
            raise UsageError(
                "Filtering by age or gender needs a subject table, and these embeddings have none. "
                "Name a store that has one with --root, or in Python pass people=..."
            )
        chosen = self.selection.mask(self.codes)
        if self.protocol.scoring != "retrieval":
            if (share := density(self.codes)) < MIN_DENSITY:
                raise UsageError(
                    f"Easy and hard need a dense grid, where each walk and view has at least "
                    f"{MIN_DENSITY:.0%} of the subjects; these have {share:.0%}. Use retrieval, "
                    f"with {protocols.RETRIEVAL_HINT}."
                )
            return [ProbeSet("", np.flatnonzero(chosen), np.arange(len(chosen)))]

        [(name, probes, gallery)] = self._scorable_sets()
        is_matched = np.isin(self.subjects, self.subjects[gallery])
        self.skipped = int(np.count_nonzero(chosen & ~is_matched))
        if not len(probes := probes[(chosen & is_matched)[probes]]):
            raise UsageError(
                f"The filters must leave a probe, but each of their {chosen.sum():,} sequences is "
                "in the gallery or has no match there. Widen them."
            )
        return [ProbeSet(name, probes, gallery)]

    def _names(self, dataset: DatasetInfo | None, embedded: str) -> tuple[str, str]:
        """A report's `dataset` and `benchmark`. Published scores are looked up by the second."""
        name, protocol = dataset.name if dataset else embedded, self.protocol
        if self.is_ccgr:
            is_mini = self.lists.gallery and density(self.codes) < MIN_DENSITY
            return (CCGR_MINI.name, CCGR_MINI.name) if is_mini else (name, name)
        if not (dataset or (name in DATASETS and DATASETS[name].protocol == protocol)):
            name = protocol.name  # the provenance has at most a folder's name
        info = DATASETS.get(name, dataset)
        is_usual = not info or protocol in (info.protocol, protocols.LISTED, protocols.ONE_PROBE)
        return name, name if is_usual else f"{name}+{protocol.name}"


def some(names: Iterable[str], most: int = 12) -> str:
    """The first few names, for a message."""
    distinct = sorted(set(names))
    return ", ".join(distinct[:most]) + (" and more" if distinct[most:] else "")


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]
