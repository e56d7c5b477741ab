"""The sequences that a selection takes from a store, in one or more modalities."""

import hashlib
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray

from ccgr_data.catalog import COVARIATES, VIEWS, WALKS, Person
from ccgr_data.catalog.keys import (
    CELL_NAMES,
    CELLS,
    SUBJECT_NAMES,
    format_key,
    format_keys,
    parse_key,
)
from ccgr_data.catalog.selection import Selection
from ccgr_data.errors import UsageError
from ccgr_data.loading.order import Numbers
from ccgr_data.modalities import COMPANIONS
from ccgr_data.modalities.base import Array, Shape
from ccgr_data.store import Store
from ccgr_data.store.fetch import Fetcher
from ccgr_data.store.format.members import Member, is_video
from ccgr_data.store.format.packed import Packed
from ccgr_data.store.selected import select_rows

#: For each modality, the members of some rows.
Members = dict[str, Packed]

UNKNOWN_AGE = -1
UNKNOWN_GENDER = "unknown"

_CELLS = [(walk, view) for walk in WALKS for view in VIEWS]
_COVARIATE_IDS = {covariate.name: number for number, covariate in enumerate(COVARIATES)}
# The fields that a sequence's (walk, view) cell decides, as tables to look up a whole batch in.
_CELL_FIELDS: dict[str, Array] = {
    "covariate": np.array([walk.covariate for walk, _ in _CELLS], object),
    "walk": np.array([walk.name for walk, _ in _CELLS], object),
    "view": np.array([view.name for _, view in _CELLS], object),
    "covariate_id": np.array([_COVARIATE_IDS[walk.covariate] for walk, _ in _CELLS], np.int64),
    "walk_id": np.array([walk.number for walk, _ in _CELLS], np.int64),
    "view_id": np.array([view.number for _, view in _CELLS], np.int64),
}
_KEY_STARTS, _KEY_ENDS = np.array(SUBJECT_NAMES, object), np.array(CELL_NAMES, object)


class ShapeCount(NamedTuple):
    """How many sequences have frames of some shape, and the key of the first."""

    sequences: int
    first_key: str


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:16]


def _source(store: Store, modality: str) -> str:
    """The stored modality that gives this one."""
    companion = None if modality in store.shards else COMPANIONS.get(modality)
    return companion.describes if companion and companion.describes in store.shards else modality


def _person_fields(people: Mapping[int, Person]) -> dict[str, Array]:
    """Age and gender, as tables indexed by the subject. Empty if there is no subject table."""
    if not people:
        return {}
    nobody = Person()
    known = [people.get(subject, nobody) for subject in range(len(SUBJECT_NAMES))]
    return {
        "age": np.array([person.age or UNKNOWN_AGE for person in known], np.int64),
        "gender": np.array([person.gender or UNKNOWN_GENDER for person in known], object),
    }


class Subset:
    """The selected rows of a store's index.

    It holds arrays only, since a Python object for each sequence would grow every forked worker.
    """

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
        #: The modalities that were asked for, in that order, and the ones that are read for them.
        self.modalities = {name: store.modalities.get(name) or COMPANIONS[name] for name in sources}
        self.source_modalities = {name: store.modalities[name] for name in tables}
        #: The rows that are read. Row i is the same sequence in every modality.
        self.stored = tables
        #: How many sequences were left out, by the reason.
        self.left_out = {f"for lack of {modality}": count for modality, count in lacking.items()}
        if skip_unequal and (unequal := self.unequal()).any():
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
        self._labels = np.searchsorted(self.subjects, range(len(SUBJECT_NAMES))).astype(np.int64)
        self._person_fields = _person_fields(store.manifest.people)
        self.fetchers = {}
        for name in self.stored:
            # True if whole shards are selected, so neighbouring reads can be merged.
            whole = len(self) == sum(store.shards[name][s].sequences for s in self.subjects)
            self.fetchers[name] = Fetcher(store, name, bridge=whole)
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
        if len(self.rows) > 1 and (differ := self.codes[self.unequal()]).size:
            raise UsageError(
                f"{len(differ):,} of {len(self):,} sequences differ in length between "
                f"{' and '.join(self.rows)} (the first is {format_key(differ[0])}), so their "
                f"frames cannot be matched. {fix}"
            )

    def describe_left_out(self) -> str:
        return ", ".join(f"{count:,} left out {why}" for why, count in self.left_out.items())

    def read(self, numbers: Numbers) -> Members:
        """The whole members of these rows."""
        members = {n: self.fetchers[n].members(rows[numbers]) for n, rows in self.stored.items()}
        for name, source in self.measured.items():
            for code, member in zip(self.codes[numbers], members[source], strict=True):
                self.check_measurable(name, code, member)
        return members

    def check_measurable(self, name: str, code: int, member: Member) -> None:
        if not is_video(member):
            raise UsageError(
                f"{self.store.location} has no {name}, and they can be measured only from videos, "
                f"but the {self.measured[name]} of {format_key(code)} came from a pickle, which "
                f"may have been resized. Ingest the {name} pickles too."
            )

    def about(self, numbers: Numbers) -> dict[str, list[Any]]:
        """The fields of these rows' samples, other than the modalities."""
        return {name: values.tolist() for name, values in self._fields(numbers).items()}

    def batch_fields(self, numbers: Numbers) -> dict[str, Any]:
        """`about` as a batch holds it: numbers as int64 tensors, and names as lists."""
        return {
            name: values.tolist() if values.dtype.hasobject else torch.from_numpy(values)
            for name, values in self._fields(numbers).items()
        }

    def _fields(self, numbers: Numbers) -> dict[str, Array]:
        subjects, cells = np.divmod(self.codes[numbers], CELLS, dtype=np.int64)
        # A number comes first, because Accelerate measures a batch by its first field.
        fields = {
            "subject": subjects,
            "key": _KEY_STARTS[subjects] + _KEY_ENDS[cells],
            "label": self._labels[subjects],
        }
        for name, values in _CELL_FIELDS.items():
            fields[name] = values[cells]
        for name, values in self._person_fields.items():
            fields[name] = values[subjects]
        return fields

    @cached_property
    def table(self) -> pa.Table:
        """`about` every row, with each modality's length. Unknown ages and genders are null."""
        subjects, cells = np.divmod(self.codes, CELLS, dtype=np.int64)
        columns = {
            "key": format_keys(self.codes),
            "subject": subjects,
            "label": self._labels[subjects],
        }
        for fields, positions in (_CELL_FIELDS, cells), (self._person_fields, subjects):
            for name, values in fields.items():
                unknown = (values == UNKNOWN_GENDER) if values.dtype.hasobject else values < 0
                kind = pa.string() if values.dtype.hasobject else pa.int64()
                columns[name] = pa.array(values, kind, mask=unknown).take(positions)
        lengths = {f"{name}_length": rows["frames"].copy() for name, rows in self.rows.items()}
        return pa.table(columns | lengths)

    def unequal(self) -> NDArray[np.bool_]:
        """Which sequences differ in length between modalities."""
        return np.ptp([rows["frames"] for rows in self.stored.values()], axis=0) > 0

    def frame_shapes(self, name: str, rgb_size: tuple[int, int] | None) -> dict[Shape, ShapeCount]:
        """The shapes of a modality's frames as they are loaded, the commonest first."""
        modality = self.modalities[name]
        if name in self.measured:
            groups = {COMPANIONS[name].frame_shape: self.codes}
        elif rgb_size and modality.may_be_video:
            groups = {(3, *rgb_size): self.codes}
        else:
            groups = {}
            for stored, codes in self.store.frame_shapes(name, self.rows[name]).items():
                shape = modality.as_loaded(np.empty((1, *stored), np.uint8)).shape[1:]
                groups[shape] = np.concatenate([groups.get(shape, codes[:0]), codes])
        return {
            shape: ShapeCount(len(codes), format_key(int(codes.min())))
            for shape, codes in sorted(groups.items(), key=lambda group: -len(group[1]))
        }

    @cached_property
    def contents_digest(self) -> str:
        """A digest of the keys and their contents, which no codec, root or format changes."""
        checksums = {
            name: self.store.content_checksums(name, rows) for name, rows in self.stored.items()
        }
        return self._digest_of(checksums[self.measured.get(n, n)] for n in sorted(self.rows))

    @cached_property
    def fingerprint(self) -> str:
        """What a loader's state records of the data. Finding it never reads a shard."""
        is_recorded = all(rows["content_checksum"].all() for rows in self.stored.values())
        digest = self.contents_digest if is_recorded else self._column_digest("state_checksum")
        return f"{len(self):,} sequences with digest {digest}"

    def has_fingerprint(self, fingerprint: object) -> bool:
        """Whether a state was saved on this data, under any codec and by any release."""
        count, _, digest = str(fingerprint).partition(" sequences with digest ")
        return count == f"{len(self):,}" and (
            fingerprint == self.fingerprint
            or any(digest == self._column_digest(name) for name in ("state_checksum", "checksum"))
            or digest == self.contents_digest  # last, since an old store is decoded to find it
        )

    def _column_digest(self, column: str) -> str:
        return self._digest_of(self.rows[modality][column] for modality in sorted(self.rows))

    def _digest_of(self, checksums: Iterable[Array]) -> str:
        return _digest(array.tobytes() for array in (self.codes, *checksums))

    def lengths_digest(self) -> str:
        """A digest of the keys and lengths alone. Runs of 0.1.0 and 0.2.0 hold it."""
        return _digest(self._lines_of_lengths())

    def _lines_of_lengths(self) -> Iterator[bytes]:
        columns = ["key", *(f"{modality}_length" for modality in sorted(self.rows))]
        for rows in self.table.select(columns).to_batches(65_536):
            lines = pc.binary_join_element_wise(*(c.cast(pa.string()) for c in rows.columns), " ")
            yield "\n".join([*lines.to_pylist(), ""]).encode()
