"""The sequences that a selection takes from a store, in one or more modalities."""

import hashlib
import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ccgr_data.catalog import VIEWS, WALKS, Person
from ccgr_data.catalog.keys import CELLS, format_key, parse_key, unpack
from ccgr_data.catalog.selection import Selection
from ccgr_data.errors import UsageError
from ccgr_data.loading.order import Numbers
from ccgr_data.modalities import COMPANIONS
from ccgr_data.store import Store
from ccgr_data.store.follower import Follower
from ccgr_data.store.format.index import key_columns
from ccgr_data.store.format.members import is_video
from ccgr_data.store.packed import Packed
from ccgr_data.store.selected import select_rows

#: For each modality, the members of some rows.
Members = dict[str, Packed]
#: For each field, its values in some rows.
Columns = dict[str, Sequence[int | str]]

UNKNOWN_AGE = -1
UNKNOWN_GENDER = "unknown"
_NOBODY = Person()


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:16]


def _source(store: Store, modality: str) -> str:
    """The stored modality that gives this one."""
    companion = None if modality in store.shards else COMPANIONS.get(modality)
    return companion.describes if companion and companion.describes in store.shards else modality


class Subset:
    """Numeric arrays only: Python objects for each sequence would grow every forked worker."""

    def __init__(
        self,
        store: Store,
        modalities: Sequence[str],
        selection: Selection,
        skip_unequal: bool = False,
    ) -> None:
        self.store, self.selection = store, selection
        sources = {name: _source(store, name) for name in modalities}
        #: The companions that the store lacks, each with the modality that it is measured from.
        self.measured = {name: source for name, source in sources.items() if name != source}
        tables, lacking = select_rows(store, dict.fromkeys(sources.values()), selection)
        #: The rows that are read. Row i is the same sequence in every modality.
        self.stored = tables
        #: How many sequences were left out, by the reason.
        self.left_out = {f"for lack of {modality}": count for modality, count in lacking.items()}
        if skip_unequal and (unequal := self._unequal()).any():
            self.left_out["of unequal lengths"] = int(unequal.sum())
            self.stored = {modality: rows[~unequal] for modality, rows in tables.items()}
        #: The rows of each modality that was asked for. A measured one has its source's.
        self.rows = {name: self.stored[source] for name, source in sources.items()}
        self.codes = self.rows[modalities[0]]["code"].copy()
        if not len(self.codes):
            raise UsageError(f"The selection is empty: {self.describe_left_out()}.")

        subjects = self.codes // CELLS
        #: The subject with label s has rows `starts[s]` up to `starts[s + 1]`.
        self.starts = np.flatnonzero(np.diff(subjects, prepend=0, append=0))
        self.subjects: tuple[int, ...] = tuple(subjects[self.starts[:-1]].tolist())
        self._labels = {subject: label for label, subject in enumerate(self.subjects)}
        # Only then is all that lies between two members selected too.
        self._fills_shards = {
            name: len(self) == sum(store.shards[name][s].sequences for s in self.subjects)
            for name in self.stored
        }
        self._followers = {name: Follower(store, name) for name in self.stored}
        if store.reader.cache:
            store.reader.cache.protect(
                store.shards[m][s] for m in self.stored for s in self.subjects
            )

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "table"}

    def __len__(self) -> int:
        return len(self.codes)

    def find(self, which: int | str) -> int:
        """The row with this key, or at this position counting as lists do."""
        if not isinstance(which, str):
            if not -len(self) <= (number := operator.index(which)) < len(self):
                raise IndexError(f"The selection has {len(self):,} sequences; got index {number}.")
            return number % len(self)
        code = np.int32(parse_key(which))
        number = int(self.codes.searchsorted(code))
        if number == len(self) or self.codes[number] != code:
            raise KeyError(f"{which} is not in the selection ({self.selection}).")
        return number

    def refuse_unequal(self, fix: str) -> None:
        if len(self.rows) > 1 and (differ := self.codes[self._unequal()]).size:
            raise UsageError(
                f"{len(differ):,} of {len(self):,} sequences differ in length between "
                f"{' and '.join(self.rows)} (the first is {format_key(differ[0])}), so their "
                f"frames cannot be matched. {fix}"
            )

    def describe_left_out(self) -> str:
        return ", ".join(f"{count:,} left out {why}" for why, count in self.left_out.items())

    def read(self, numbers: Numbers) -> Members:
        members = {
            name: self._followers[name].read(rows[numbers], bridge=self._fills_shards[name])
            for name, rows in self.stored.items()
        }
        for name, source in self.measured.items():
            for code, member in zip(self.codes[numbers], members[source], strict=True):
                if not is_video(member):
                    raise UsageError(
                        f"{self.store.location} has no {name}, and they can be measured only from "
                        f"videos, but the {source} of {format_key(code)} came from a pickle, which "
                        f"may have been resized. Ingest the {name} pickles too."
                    )
        return members

    def about(self, numbers: Numbers) -> Columns:
        """The fields of these rows' samples, other than the modalities."""
        codes = self.codes[numbers]
        subjects, walks, views = (part.tolist() for part in unpack(codes))
        columns: Columns = {
            "subject": subjects,  # a number first: Accelerate measures a batch by its first field
            "key": list(map(format_key, codes.tolist())),
            "label": [self._labels[subject] for subject in subjects],
            "covariate": [WALKS[walk].covariate for walk in walks],
            "walk": [WALKS[walk].name for walk in walks],
            "view": [VIEWS[view].name for view in views],
        }
        return columns | self._people(subjects)

    @cached_property
    def table(self) -> pa.Table:
        """`about` every row, with each modality's length, built without a Python loop."""
        subject, walk, view = key_columns(self.codes).values()
        walk, view = walk.dictionary_decode(), view.dictionary_decode()
        labels = pa.array(np.repeat(np.arange(len(self.subjects)), np.diff(self.starts)))
        padded = pa.array([f"{subject:04d}" for subject in self.subjects]).take(labels)
        columns = {
            "key": pc.binary_join_element_wise(padded, walk, view, "/"),
            "subject": subject.cast(pa.int64()),
            "label": labels,
            "covariate": pa.array([w.covariate for w in WALKS]).take(unpack(self.codes)[1]),
            "walk": walk,
            "view": view,
        }
        for name, values in self._people(self.subjects).items():
            known = [None if value in (UNKNOWN_AGE, UNKNOWN_GENDER) else value for value in values]
            columns[name] = pa.array(known, pa.int64() if name == "age" else pa.string()).take(
                labels
            )
        lengths = {f"{name}_length": rows["frames"].copy() for name, rows in self.rows.items()}
        return pa.table(columns | lengths)

    @cached_property
    def fingerprint(self) -> str:
        """Names the selected data, wherever it is kept and whatever else the store holds."""
        checksums = (self.rows[modality]["checksum"].tobytes() for modality in sorted(self.rows))
        return f"{len(self):,} sequences with digest {_digest([self.codes.tobytes(), *checksums])}"

    def lengths_digest(self) -> str:
        """Names the keys and lengths alone, so it is the same under any codec. Runs store it."""
        return _digest(self._lines_of_lengths())

    def _lines_of_lengths(self) -> Iterator[bytes]:
        columns = ["key", *(f"{modality}_length" for modality in sorted(self.rows))]
        for rows in self.table.select(columns).to_batches(65_536):
            lines = pc.binary_join_element_wise(*(c.cast(pa.string()) for c in rows.columns), " ")
            yield "\n".join([*lines.to_pylist(), ""]).encode()

    def _unequal(self) -> NDArray[np.bool_]:
        """Which sequences differ in length between modalities."""
        return np.ptp([rows["frames"] for rows in self.stored.values()], axis=0) > 0

    def _people(self, subjects: Sequence[int]) -> Columns:
        if not self.store.manifest.people:
            return {}
        people = [self.store.manifest.people.get(subject, _NOBODY) for subject in subjects]
        return {
            "age": [person.age or UNKNOWN_AGE for person in people],
            "gender": [person.gender or UNKNOWN_GENDER for person in people],
        }
