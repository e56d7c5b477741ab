"""A test set of CCGR's: its keys, its protocol, and which sequences are probes and gallery."""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from ccgr_data._runtime.files import AnyPath
from ccgr_data.catalog import SUBJECTS, WALKS, Person
from ccgr_data.catalog.keys import CELLS, PUBLISHED_SEQUENCES, Codes, format_key, parse_key
from ccgr_data.catalog.presets import lowest_hashes
from ccgr_data.catalog.selection import Selection, as_list
from ccgr_data.catalog.subjects import split_of
from ccgr_data.errors import DataError, UsageError
from ccgr_data.store.partition import read_partition

Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]
#: A partition file, or a list of keys.
Gallery = AnyPath | Iterable[str]


_MIN_DENSITY = 0.25
_PROBE_SALT = 0  # the presets' draws use 1 to 3
_RETRIEVAL_HINT = (
    "--partition CCGR-MINI.json for Mini, or --one-probe for presets B1 to B3 "
    "(in Python: gallery=... or one_probe=True)"
)
_TEST_SUBJECTS = {subject.id for subject in SUBJECTS if subject.split == "test"}
_MINI_GALLERY = 795
# The size of the test split is not published, so a whole one needs nearly its share of the dataset.
_MIN_SHARE = 0.95 * len(_TEST_SUBJECTS) / len(SUBJECTS)


class CCGRTestSet:
    """`codes` are sorted, and `rows` are their embeddings' rows. The masks are in that order."""

    def __init__(
        self,
        keys: Iterable[str],
        protocol: str | None,
        gallery: Gallery | None,
        one_probe: bool,
        selection: Selection,
        people: Mapping[int, Person],
    ) -> None:
        every_code = sequence_codes(keys)
        listed, test_subjects = _read_gallery(gallery)
        self.rows = np.argsort(every_code)
        if test_subjects:
            self.rows = self.rows[np.isin(every_code[self.rows] // CELLS, test_subjects)]
        self.codes: Codes = every_code[self.rows]
        self.subjects: list[int] = np.unique(self.codes // CELLS).tolist()
        if len(self.subjects) < 2:
            where = " in the partition's TEST_SET" if test_subjects else ""
            raise UsageError(
                f"A score needs at least two subjects; got {len(self.subjects)}{where}."
            )
        self.protocol = _choose_protocol(protocol, self.codes, listed, one_probe)

        self.people = people
        if not people and selection.filters.keys() & {"age", "gender"}:
            raise UsageError(
                "Filtering by age or gender needs a subject table, and these embeddings have none. "
                "Name a store that has one with --root, or in Python pass people=..."
            )
        self.is_probe: Mask = selection.mask(self.codes, people, lambda: self.codes)
        self.in_gallery: Mask = np.ones(len(self.codes), bool)
        self.skipped = 0
        if self.protocol == "retrieval":
            self._split_for_retrieval(listed)
            self.caveat = retrieval_caveat(self.codes, listed)
        else:
            self.caveat = grid_caveat(self.codes)

    def digest(self) -> str:
        """Equal for two test sets only if they have the same probes and the same gallery."""
        probes, gallery = self.codes[self.is_probe], self.codes[self.in_gallery]
        return hashlib.sha256(np.r_[probes, -1, gallery].astype("<i4").tobytes()).hexdigest()[:16]

    def _split_for_retrieval(self, listed: Codes | None) -> None:
        codes, subjects = self.codes, self.codes // CELLS
        if listed is None:
            self.in_gallery = ~np.isin(codes, lowest_hashes(codes, _PROBE_SALT, 1))
        else:
            self.in_gallery = np.isin(codes, listed)
        matched = np.isin(subjects, subjects[self.in_gallery])
        if not (matched & ~self.in_gallery).any():
            raise UsageError(
                "Retrieval needs a subject with one sequence in the gallery and one outside it, "
                f"but there is none: {self.in_gallery.sum():,} of the {len(codes):,} sequences are "
                "in the gallery. Embed the whole test split, and check that the gallery list is "
                "for this data."
            )
        if len(np.unique(subjects[self.in_gallery])) < 2:
            raise UsageError(
                "A gallery needs at least two subjects, or every probe is a hit; these "
                f"{len(codes):,} sequences have gallery entries of one. Check that the gallery "
                "list is for this data."
            )
        chosen = self.is_probe
        self.is_probe = chosen & matched & ~self.in_gallery
        self.skipped = int(np.count_nonzero(chosen & ~matched))
        if not self.is_probe.any():
            raise UsageError(
                f"The filters must leave a probe, but each of their {chosen.sum():,} sequences is "
                "in the gallery or has no match there. Widen them."
            )


def _choose_protocol(given: str | None, codes: Codes, listed: Codes | None, one_probe: bool) -> str:
    if one_probe and listed is not None:
        raise UsageError("Give a gallery or ask for one probe a subject, not both.")
    has_gallery = one_probe or listed is not None
    protocol = given or ("retrieval" if has_gallery else "hard")
    if protocol == "retrieval" and not has_gallery:
        raise UsageError(f"Retrieval needs a gallery list: pass {_RETRIEVAL_HINT}.")
    if protocol != "retrieval" and (share := _density(codes)) < _MIN_DENSITY:
        raise UsageError(
            f"Easy and hard need a dense grid, where each walk and view has at least "
            f"{_MIN_DENSITY:.0%} of the subjects; these have {share:.0%}. Use retrieval, with "
            f"{_RETRIEVAL_HINT}."
        )
    return protocol


def _density(codes: Codes) -> float:
    """The share of the other subjects that a sequence's cell holds: 0.9 in CCGR, 0.03 in Mini."""
    others = len(np.unique(codes // CELLS)) - 1
    return float((np.bincount(codes % CELLS)[codes % CELLS] - 1).mean() / others)


def as_texts(values: object) -> list[str]:
    """Names as strings, also when they were saved as bytes."""
    return [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in as_list(values)]


def sequence_codes(keys: Iterable[str]) -> Codes:
    """The code of each key. No sequence may appear twice."""
    codes = _parse(keys)
    check_unique(codes, lambda row: format_key(codes[row]))
    return codes


def check_unique(values: NDArray[np.generic], key_of: Callable[[int], str]) -> None:
    """`values` has one entry for each row, and equal entries mean the same sequence."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(repeated := distinct[counts > 1]):
        first, second = np.flatnonzero(values == repeated[0])[:2]
        raise DataError(
            f"Each sequence may appear once, but {len(repeated):,} key(s) are repeated, such as "
            f"{key_of(first)} (rows {first} and {second}). A distributed sampler that "
            "pads its last batch does this; keep one row of each."
        )


def _parse(keys: Iterable[str]) -> Codes:
    texts = as_texts(keys)
    codes = np.empty(len(texts), np.int32)
    # Each spelling of a subject or a cell is parsed once, which saves seconds on the full test set.
    subjects: dict[str, int] = {}
    cells: dict[str, int] = {}
    for row, key in enumerate(texts):
        subject, _, cell = key.partition("/")
        if not (cell and subject in subjects and cell in cells):
            try:
                subjects[subject], cells[cell] = divmod(parse_key(key), CELLS)
            except UsageError as error:
                raise DataError(
                    f"Key {row} is not a CCGR sequence. {error} For another dataset, name its "
                    "protocol when scoring, and give a Provenance with `dataset` when saving."
                ) from None
        codes[row] = subjects[subject] * CELLS + cells[cell]
    return codes


def _read_gallery(gallery: Gallery | None) -> tuple[Codes | None, list[int]]:
    """The gallery's codes, if there is one, and the test subjects, if a partition names them."""
    if gallery is None:
        return None, []
    if not isinstance(gallery, str | os.PathLike):
        return np.unique(_parse(gallery)), []
    partition = read_partition(gallery)
    return (_parse(partition.gallery) if partition.gallery else None), partition.test


def grid_caveat(codes: Codes) -> str | None:
    """How these sequences differ from the full test set; None if they do not."""
    if caveat := _sequences_caveat(codes, "CCGR"):
        return caveat
    cells = len(np.unique(codes % CELLS))
    return f"a subset with {cells:,} of the {CELLS:,} cells" if cells < CELLS else None


def retrieval_caveat(codes: Codes, gallery: Codes | None) -> str | None:
    """How these sequences and their gallery differ from Mini's; None if they do not."""
    if gallery is None:
        return "one probe a subject is this library's own protocol"
    if absent := np.count_nonzero(~np.isin(gallery, codes)):
        return f"a subset that lacks {absent:,} of the {len(gallery):,} gallery sequences"
    if len(gallery) != _MINI_GALLERY:
        return f"the gallery has {len(gallery):,} sequences, and Mini's has {_MINI_GALLERY}"
    if len(codes) > len(_TEST_SUBJECTS) * len(WALKS):
        return f"{len(codes):,} sequences are more than Mini's test set can hold"
    return _sequences_caveat(codes, "CCGR-Mini")


def _sequences_caveat(codes: Codes, dataset: str) -> str | None:
    subjects = set(np.unique(codes // CELLS).tolist())
    if trained := sum(split_of(subject) == "train" for subject in subjects):
        return f"{trained} of the {len(subjects)} subjects belong to the training split"
    if not subjects >= _TEST_SUBJECTS:
        present = len(subjects & _TEST_SUBJECTS)
        return f"a subset with {present} of the {len(_TEST_SUBJECTS)} test subjects"
    if len(codes) < PUBLISHED_SEQUENCES[dataset] * _MIN_SHARE:
        return f"a subset with only {len(codes):,} of the test sequences"
    return None
