"""Sequences' keys, `subject/condition/view`, and the integers, called codes, that stand for them.

Codes sort as a store does: by subject, then condition, then view. An index of 1.6 million sequences
is then one array of numbers instead of 1.6 million strings.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, TypeAlias, TypeVar
from zlib import crc32

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ccgr_data._runtime.hashing import mix
from ccgr_data._runtime.names import unknown
from ccgr_data.errors import UsageError

Codes = NDArray[np.signedinteger[Any]]
Ints = TypeVar("Ints", int, NDArray[Any])
Texts: TypeAlias = Sequence[str] | pa.Array | pa.ChunkedArray

AXES = ("subject", "condition", "view")


class KeySpace:
    """All the keys that three lists of names can make. A store holds some of them.

    keys = KeySpace(["001", "002"], ["bg-01", "nm-01"], ["090"])
    keys.parse("002/bg-01/090")  # 2
    """

    def __init__(
        self, subjects: Sequence[str], conditions: Sequence[str], views: Sequence[str]
    ) -> None:
        self.subjects, self.conditions, self.views = self.names = subjects, conditions, views
        #: How many codes each subject has.
        self.cells = len(conditions) * len(views)
        self.dtype = np.dtype("<i4" if len(subjects) * self.cells < 2**31 else "<i8")

    @classmethod
    def of(cls, keys: Iterable[str]) -> "KeySpace":
        """The smallest that has these keys, with each list in text order."""
        names: tuple[set[str], ...] = (set(), set(), set())
        for key in keys:
            for found, name in zip(names, key.split("/"), strict=True):
                found.add(name)
        return cls(*map(sorted, names))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.names  # without the cached tables

    def pack(self, subject: Ints, condition: Ints, view: Ints) -> Ints:
        return (subject * len(self.conditions) + condition) * len(self.views) + view

    def unpack(self, code: Ints) -> tuple[Ints, Ints, Ints]:
        """The numbers of the subject, the condition and the view, for one code or an array."""
        views = len(self.views)
        return code // self.cells, code // views % len(self.conditions), code % views

    def format(self, code: int) -> str:
        subject, condition, view = self.unpack(code)
        return f"{self.subjects[subject]}/{self.conditions[condition]}/{self.views[view]}"

    def format_all(self, codes: Codes) -> pa.Array:
        """`format` for an array, with no Python object for each key."""
        return pc.binary_join_element_wise(*self.columns(codes).values(), "/")

    def columns(self, codes: Codes) -> dict[str, pa.Array]:
        """The subject, condition and view of each code, as text."""
        parts = zip(AXES, self._arrays, self.unpack(np.ascontiguousarray(codes)), strict=True)
        return {axis: names.take(numbers) for axis, names, numbers in parts}

    def number(self, axis: str, name: str) -> int:
        """The position of a subject's, a condition's or a view's name in its list."""
        if (number := self._numbers[axis].get(name)) is None:
            raise unknown(axis, name, self._numbers[axis])
        return number

    def parse(self, key: str) -> int:
        if len(names := key.split("/")) != len(AXES):
            raise UsageError(
                f"A key is subject/condition/view, like {self.format(0)!r}; got {key!r}."
            )
        return self.pack(*map(self.number, AXES, names))

    def under(self, start: str) -> range:
        """The codes of `subject`, of `subject/condition`, or of one whole key."""
        numbers = list(map(self.number, AXES, start.split("/")))
        first = self.pack(*[*numbers, 0, 0][:3])
        return range(first, first + (self.cells, len(self.views), 1)[len(numbers) - 1])

    def parse_all(self, keys: Texts) -> Codes:
        """`parse` for many keys. Only those that are spelled otherwise are parsed one by one."""
        texts = keys.cast(pa.string()) if hasattr(keys, "cast") else pa.array(keys, pa.string())
        texts = texts.fill_null("")
        parts = pc.split_pattern(pc.binary_join_element_wise(texts, "//", ""), "/")
        numbers = [
            pc.index_in(pc.list_element(parts, axis), names).fill_null(-1).to_numpy()
            for axis, names in enumerate(self._arrays)
        ]
        is_exact = pc.count_substring(texts, "/").to_numpy() == len(AXES) - 1
        others = np.flatnonzero(~is_exact | (np.min(numbers, axis=0) < 0))
        codes: Codes = self.pack(*(part.astype(self.dtype) for part in numbers))
        codes[others] = [self.parse(str(key)) for key in texts.take(others).to_pylist()]
        return codes

    def ids(self, codes: Codes) -> Codes:
        """A number that depends on each key alone. Codes change when a store gains a name."""
        parts = zip(self._checksums, self.unpack(codes), strict=True)
        return (mix(0, *(names[numbers] for names, numbers in parts)) >> 2).view(np.int64)

    def runs(self, codes: Codes) -> Codes:
        """Equal for the sequences that are selected together, and so are best read together."""
        return codes // len(self.views)

    def describe(self, code: int) -> dict[str, int | str]:
        """What a shard says of a sequence, for programs that read it without this package."""
        return dict(zip(AXES, self.format(code).split("/"), strict=True))

    @cached_property
    def _numbers(self) -> dict[str, dict[str, int]]:
        return {
            axis: dict(zip(names, range(len(names)), strict=True))
            for axis, names in zip(AXES, self.names, strict=True)
        }

    @cached_property
    def _arrays(self) -> list[pa.Array]:
        return [pa.array(names, pa.string()) for names in self.names]

    @cached_property
    def _checksums(self) -> list[NDArray[np.uint32]]:
        return [np.fromiter(map(crc32, map(str.encode, names)), np.uint32) for names in self.names]


def distinct(codes: Codes) -> Codes:
    """`np.unique`, which takes ten times as long on NumPy 2.3 and later."""
    ordered = np.sort(codes)
    return ordered[np.diff(ordered, prepend=-1) != 0]


def places_by_value(values: NDArray[np.integer[Any]]) -> dict[int, NDArray[np.intp]]:
    """For each distinct value, from the lowest, the positions that have it."""
    order = np.argsort(values, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(values[order])) + 1) if len(order) else []
    return {int(values[group[0]]): group for group in groups}
