"""The sequences that a selection takes from a store, in one or more modalities."""

import hashlib
import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray

from ccgr_data.errors import UsageError
from ccgr_data.loading.fields import Fields
from ccgr_data.loading.order import Numbers
from ccgr_data.modalities import COMPANIONS
from ccgr_data.modalities.base import Array, Shape
from ccgr_data.selection import Selection
from ccgr_data.store import Store
from ccgr_data.store.fetch import Fetcher
from ccgr_data.store.format.members import Member, is_video
from ccgr_data.store.format.packed import Packed
from ccgr_data.store.selected import select_rows

#: For each modality, the members of some rows.
Members = dict[str, Packed]


class ShapeCount(NamedTuple):
    """How many sequences have frames of some shape, and the key of the first."""

    sequences: int
    first_key: str


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:16]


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
        fields: Fields | None = None,
    ) -> None:
        self.store, self.selection, self._field_tables = store, selection, fields or {}
        sources = {name: store.source_of(name) for name in modalities}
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

        #: What seeds and digests know each sequence by.
        self.ids = store.keys.ids(self.codes)
        subjects = self.codes // store.keys.cells
        #: The subject with label s has rows `starts[s]` up to `starts[s + 1]`.
        self.starts = np.flatnonzero(np.diff(subjects, prepend=-1, append=-1))
        present = subjects[self.starts[:-1]]
        self.subjects = tuple(store.keys.subjects[number] for number in present.tolist())
        self._labels = np.searchsorted(present, range(len(store.keys.subjects))).astype(np.int64)
        names = zip(store.keys.names, ("", "/", "/"), strict=True)
        self._key_parts = [before + np.array(some, object) for some, before in names]
        self._checksums: dict[str, Array] = {}
        self.fetchers = {}
        numbers = set(store.shard_numbers[present].tolist())
        shards = {name: [store.shards[name][n] for n in numbers] for name in self.stored}
        for name in self.stored:
            # True if whole shards are selected, so neighbouring reads can be merged.
            whole = len(self) == sum(shard.sequences for shard in shards[name])
            self.fetchers[name] = Fetcher(store, name, bridge=whole)
        if store.reader.cache:
            store.reader.cache.protect(chain.from_iterable(shards.values()))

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
        code = self.codes.dtype.type(self.store.keys.parse(which))
        number = int(self.codes.searchsorted(code))
        if number == len(self) or self.codes[number] != code:
            raise KeyError(f"{which} is not in the selection ({self.selection}).")
        return number

    def refuse_unequal(self, fix: str) -> None:
        if len(self.rows) > 1 and (differ := self.codes[self.unequal()]).size:
            raise UsageError(
                f"{len(differ):,} of {len(self):,} sequences differ in length between "
                f"{' and '.join(self.rows)} (the first is {self.store.keys.format(differ[0])}), "
                f"so their frames cannot be matched. {fix}"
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
                f"but the {self.measured[name]} of {self.store.keys.format(code)} came from a "
                f"pickle, which may have been resized. Ingest the {name} pickles too."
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
        subjects, conditions, views = self._key_parts
        # One call, where `keys.unpack` makes five: a single sample pays for each.
        places = np.unravel_index(self.codes[numbers], (len(subjects), len(conditions), len(views)))
        keys = subjects[places[0]] + conditions[places[1]] + views[places[2]]
        selected = {"key": keys, "label": self._labels[places[0]]}
        return {
            name: field.values[places[field.axis]] if field else selected[name]
            for name, field in self._field_tables.items()
        }

    @cached_property
    def table(self) -> pa.Table:
        """`about` every row, with each modality's length."""
        places = self.store.keys.unpack(self.codes)
        # None keeps the subject's place before the label.
        columns = {"key": self.store.keys.format_all(self.codes), "subject": None}
        columns["label"] = self._labels[places[0]]
        for name, field in self._field_tables.items():
            if field:
                kind = pa.string() if field.values.dtype.hasobject else pa.int64()
                values = pa.array(field.values, kind, mask=field.values == field.unknown)
                columns[name] = values.take(places[field.axis])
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
            shape: ShapeCount(len(codes), self.store.keys.format(int(codes.min())))
            for shape, codes in sorted(groups.items(), key=lambda group: -len(group[1]))
        }

    def contents_digest(self, modality: str | None = None) -> str:
        """A digest of the keys and their contents, which no codec, root or format changes."""
        names = [self.measured.get(n, n) for n in ([modality] if modality else sorted(self.rows))]
        for name in set(names) - self._checksums.keys():
            self._checksums[name] = self.store.content_checksums(name, self.stored[name])
        return self._digest_of(self._checksums[name] for name in names)

    @cached_property
    def fingerprint(self) -> str:
        """What a loader's state records of the data. Finding it never reads a shard."""
        is_recorded = all(rows["content_checksum"].all() for rows in self.stored.values())
        digest = self.contents_digest() if is_recorded else self._column_digest("state_checksum")
        return f"{len(self):,} sequences with digest {digest}"

    def has_fingerprint(self, fingerprint: object) -> bool:
        """Whether a state was saved on this data, under any codec and by any release."""
        count, _, digest = str(fingerprint).partition(" sequences with digest ")
        return count == f"{len(self):,}" and (
            fingerprint == self.fingerprint
            or any(digest == self._column_digest(name) for name in ("state_checksum", "checksum"))
            or digest == self.contents_digest()  # last, since an old store is decoded to find it
        )

    def _column_digest(self, column: str) -> str:
        return self._digest_of(self.rows[modality][column] for modality in sorted(self.rows))

    def _digest_of(self, checksums: Iterable[Array]) -> str:
        return _digest(array.tobytes() for array in (self.ids, *checksums))

    def lengths_digest(self) -> str:
        """A digest of the keys and lengths alone. Runs of 0.1.0 and 0.2.0 hold it."""
        return _digest(self._lines_of_lengths())

    def _lines_of_lengths(self) -> Iterator[bytes]:
        columns = ["key", *(f"{modality}_length" for modality in sorted(self.rows))]
        for rows in self.table.select(columns).to_batches(65_536):
            lines = pc.binary_join_element_wise(*(c.cast(pa.string()) for c in rows.columns), " ")
            yield "\n".join([*lines.to_pylist(), ""]).encode()
