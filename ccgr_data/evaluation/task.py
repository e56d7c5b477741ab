"""What is to be scored: the sequences, the protocol, the probes and the gallery."""

import hashlib
from collections.abc import Iterable, Mapping

import numpy as np

from ccgr_data.catalog import Person
from ccgr_data.catalog.keys import CELLS, Codes
from ccgr_data.catalog.names import choose
from ccgr_data.catalog.presets import lowest_hashes
from ccgr_data.catalog.selection import Selection
from ccgr_data.errors import UsageError
from ccgr_data.evaluation import caveats
from ccgr_data.evaluation.grid import density
from ccgr_data.evaluation.inputs import Gallery, read_gallery, sequence_codes
from ccgr_data.evaluation.points import Mask

_DENSE = 0.25
_PROBE_SALT = 0  # the presets' draws use 1 to 3
_RETRIEVAL_HINT = (
    "--partition CCGR-MINI.json for Mini, or --one-probe for presets B1 to B3 "
    "(in Python: gallery=... or one_probe=True)"
)


class Task:
    """`codes` are sorted, `rows` are their embeddings' rows, and the masks run over both."""

    def __init__(
        self,
        keys: Iterable[str],
        count: int,
        protocol: str | None,
        gallery: Gallery | None,
        one_probe: bool,
        selection: Selection,
        people: Mapping[int, Person],
    ) -> None:
        every_code = sequence_codes(keys, count)
        listed, test_subjects = read_gallery(gallery)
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
            self._split(listed)
            self.caveat = caveats.retrieval_caveat(self.codes, listed)
        else:
            self.caveat = caveats.grid_caveat(self.codes)

    def digest(self) -> str:
        """Equal for two tasks only if they have the same probes and the same gallery."""
        probes, gallery = self.codes[self.is_probe], self.codes[self.in_gallery]
        return hashlib.sha256(np.r_[probes, -1, gallery].astype("<i4").tobytes()).hexdigest()[:16]

    def _split(self, listed: Codes | None) -> None:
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
    default = "retrieval" if has_gallery else "hard"
    protocol = choose(
        "protocol", default if given is None else given, ("easy", "hard", "retrieval")
    )
    if protocol == "retrieval" and not has_gallery:
        raise UsageError(f"Retrieval needs a gallery list: pass {_RETRIEVAL_HINT}.")
    if protocol != "retrieval" and (share := density(codes)) < _DENSE:
        raise UsageError(
            f"Easy and hard need a dense grid, where each walk and view has at least {_DENSE:.0%} "
            f"of the subjects; these have {share:.0%}. Use retrieval, with {_RETRIEVAL_HINT}."
        )
    return protocol
