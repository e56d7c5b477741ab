"""Filters: from what a user types to the sequences that it selects, in any dataset."""

from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ccgr_data._runtime.filters import FILTERS
from ccgr_data._runtime.names import Record, choose, unknown
from ccgr_data.errors import UsageError
from ccgr_data.keys import AXES, Codes, KeySpace, distinct

Mask = NDArray[np.bool_]

_AXIS_OF = {f"{axis}s": number for number, axis in enumerate(AXES)}


def as_list(value: object) -> list[Any]:
    """One value works where a list does."""
    if hasattr(value, "to_pylist"):  # a column of a table
        value = value.to_pylist()
    if hasattr(value, "tolist"):  # arrays and tensors
        value = value.tolist()
    if isinstance(value, Iterable) and not isinstance(value, str | Record):
        return list(value)
    return [value]


class Selection:
    """Filters combined with AND, checked and put in canonical form.

        Selection(keys, {"conditions": "bg-*"}).filters  # {'conditions': ['bg-01', 'bg-02']}

    `train` and `test` are the subjects of each split. A filter that is None is not applied.
    """

    def __init__(
        self,
        keys: KeySpace,
        given: dict[str, Any],
        train: Sequence[str] = (),
        test: Sequence[str] = (),
    ) -> None:
        for name in given.keys() - FILTERS.keys():
            raise unknown("filter", name, FILTERS)
        self.keys, self._splits = keys, {"train": train, "test": test, "all": keys.subjects}
        given = {name: given[name] for name in FILTERS if given.get(name) is not None}
        self._described = {name: _describe(name, value) for name, value in given.items()}
        #: Each filter's canonical values. Keys, which may be a million, are an array of codes.
        self.values: dict[str, Any] = {name: self._parse(name, v) for name, v in given.items()}

    @property
    def filters(self) -> dict[str, list[Any]]:
        """Each filter's canonical values as a plain list, which selects the same again."""
        return {
            name: self.keys.format_all(values).sort().to_pylist() if name == "keys" else [*values]
            for name, values in self.values.items()
        }

    @property
    def needs_all_codes(self) -> bool:
        """Whether what passes depends on the store's other sequences, as in a random draw."""
        return False

    def __str__(self) -> str:
        return ", ".join(self._described.values())

    def mask(self, codes: Codes, stored: Callable[[], Codes] | None = None) -> Mask:
        """Which of `codes` pass. `stored` gives every code in the store, if there are others."""
        keep = np.ones(len(codes), np.bool_)
        applied: list[str] = []
        for name in self.values:
            before = np.count_nonzero(keep)
            keep &= self._passing(name, codes, stored or (lambda: codes))
            if not keep.any():
                after = f"left by {', '.join(applied)}" if applied else "in the store"
                raise UsageError(
                    f"The selection is empty: {self._described[name]} "
                    f"matches none of the {before:,} sequences {after}."
                )
            applied.append(self._described[name])
        return keep

    def _parse(self, name: str, given: Any) -> Any:
        if name == "keys":
            is_column = isinstance(given, pa.Array | pa.ChunkedArray)
            return distinct(
                self.keys.parse_all(given if is_column else [*map(str, as_list(given))])
            )
        if name == "split":
            if len(values := as_list(given)) != 1:
                raise UsageError(f"split takes one value; got {given!r}.")
            return [choose("split", values[0], self._splits)]
        if name not in _AXIS_OF:
            raise UsageError(
                f"The filter {name} is CCGR's. Other datasets have split, subjects, conditions, "
                "views and keys."
            )
        names = dict.fromkeys(self.keys.names[_AXIS_OF[name]])
        return sorted({n for one in as_list(given) for n in _named(name[:-1], str(one), names)})

    def _passing(self, name: str, codes: Codes, stored: Callable[[], Codes]) -> Mask:
        values = self.values[name]
        if name == "keys":
            return np.isin(codes, values)
        axis = _AXIS_OF.get(name, 0)
        wanted = set(self._splits[values[0]] if name == "split" else values)
        return self._by_axis(axis, [one in wanted for one in self.keys.names[axis]], codes)

    def _by_axis(self, axis: int, passing: Sequence[bool], codes: Codes) -> Mask:
        return np.array(passing)[self.keys.unpack(codes)[axis]]


def _named(kind: str, given: str, names: dict[str, None]) -> list[str]:
    """The name itself, or else the names that fit a pattern like `nm-*` or a range like `01-24`."""
    if given in names:
        return [given]
    first, _, last = given.partition("-")
    if first in names and last in names:
        found = [name for name in names if first <= name <= last and len(name) == len(first)]
        found = found if len(first) == len(last) else []  # as text, 2 comes after 10
    else:
        found = [name for name in names if fnmatchcase(name, given)]
    if not found:
        raise unknown(kind, given, names)
    return found


def _describe(name: str, given: object) -> str:
    if isinstance(given, pa.Array | pa.ChunkedArray | list):
        given = as_list(given[:40])  # more would not be shown
    text = repr(given)
    return f"{name}={text if len(text) <= 80 else text[:76] + ' ...'}"
