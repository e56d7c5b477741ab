"""Filters: from what a user types to the sequences that it selects."""

import re
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ccgr_data._runtime.filters import FILTERS
from ccgr_data.catalog.covariates import COVARIATES, FACTORS, WALKS, walks_of
from ccgr_data.catalog.keys import Codes, format_keys, parse_keys, unpack
from ccgr_data.catalog.names import Record, choose, unknown
from ccgr_data.catalog.presets import DRAWS, preset_mask, preset_name
from ccgr_data.catalog.subjects import (
    AGE_GROUPS,
    LAST_SUBJECT,
    OLDEST,
    Person,
    split_of,
    subject_id,
)
from ccgr_data.catalog.views import VIEWS, view
from ccgr_data.errors import UsageError

_FACTORS_OF = {covariate.name: set(covariate.factors) for covariate in COVARIATES}
_ANGLES = {
    spelling: camera.angle
    for camera in VIEWS
    if camera.angle is not None
    for spelling in (
        f"{camera.angle:g}",
        f"{camera.angle}",
        f"{int(camera.angle)}",
        camera.name[3:],
    )
}


def as_list(value: object) -> list[Any]:
    """One value works where a list does."""
    if hasattr(value, "to_pylist"):  # a column of a table
        value = value.to_pylist()
    if hasattr(value, "tolist"):  # arrays and tensors
        value = value.tolist()
    if isinstance(value, Iterable) and not isinstance(value, str | Record):
        return list(value)
    return [value]


class _Parsers:
    """For each of FILTERS but `keys`, the canonical values that one typed value stands for."""

    def preset(self, given: object) -> list[str]:
        return [preset_name(given)]

    def split(self, given: object) -> list[str]:
        return [choose("split", given, ("train", "test", "all"))]

    def subjects(self, given: object) -> Iterable[int]:
        first, dash, last = str(given).partition("-")
        if dash and first.strip():
            if subject_id(first) > subject_id(last):
                raise UsageError(f"A range of subjects runs upwards, like '1-100'; got {given!r}.")
            return range(subject_id(first), subject_id(last) + 1)
        return [subject_id(given)]

    def age(self, given: object) -> Iterable[int]:
        group = next((group for group in AGE_GROUPS if group.name == given), None)
        text = f"{group.youngest}-{group.oldest}" if group else str(given).replace(" ", "")
        match = re.fullmatch(r"([0-9]{1,3})(?:-([0-9]{1,3}))?", text)
        if match is None or int(match[1]) > int(match[2] or match[1]):
            groups = ", ".join(repr(group.name) for group in AGE_GROUPS)
            raise UsageError(f"age is a range like (20, 40) or one of {groups}; got {given!r}.")
        return range(int(match[1]), min(int(match[2] or match[1]), OLDEST) + 1)

    def gender(self, given: object) -> list[str]:
        initials = {"m": "male", "f": "female"}
        return [choose("gender", initials.get(str(given).lower(), given), initials.values())]

    def covariates(self, given: object) -> list[str]:
        return [walk.name for walk in walks_of(given)]

    def containing(self, given: object) -> list[str]:
        try:
            name = walks_of(given)[0].covariate
        except UsageError:
            raise unknown("factor", given, FACTORS) from None
        if name not in FACTORS:
            raise UsageError(f"{given!r} is a mix. List its factors: {name.split('-')}.")
        return [name]

    excluding = containing

    def views(self, given: object) -> list[str]:
        return [view(given).name]

    def layers(self, given: object) -> list[int]:
        return [int(choose("layer", given, "12345"))]

    def angles(self, given: object) -> list[float]:
        if str(given) not in _ANGLES:
            angles = ", ".join(f"{angle:g}" for angle in sorted(set(_ANGLES.values())))
            raise UsageError(f"Unknown angle {given!r}. Choose from: {angles}.")
        return [_ANGLES[str(given)]]


class Selection:
    """Filters combined with AND, checked and put in canonical form.

        Selection(split="test", covariates=["bg", "CR1"]).filters
        {'split': ['test'], 'covariates': ['BG', 'TC']}

    A filter that is None is not applied.
    """

    def __init__(self, **given: object) -> None:
        for name in given.keys() - FILTERS.keys():
            raise unknown("filter", name, FILTERS)
        given = {name: given[name] for name in FILTERS if given.get(name) is not None}
        self._described = {name: _describe(name, value) for name, value in given.items()}
        #: Each filter's canonical values. Keys, which may be a million, are an array of codes.
        self.values: dict[str, Any] = {
            name: _key_codes(value) if name == "keys" else _parse(name, value)
            for name, value in given.items()
        }

    @property
    def filters(self) -> dict[str, list[Any]]:
        """Each filter's canonical values as a plain list, which `Selection` takes back."""
        return {
            name: format_keys(values).sort().to_pylist() if name == "keys" else list(values)
            for name, values in self.values.items()
        }

    def __str__(self) -> str:
        return ", ".join(self._described.values())

    def mask(
        self, codes: Codes, people: Mapping[int, Person], stored: Callable[[], Codes]
    ) -> NDArray[np.bool_]:
        """Which of `codes` pass. `stored` gives every code in the store, for a preset's draw."""
        subjects, walks, views = unpack(codes)
        keep = np.ones(len(codes), np.bool_)
        applied: list[str] = []
        for name, values in self.values.items():
            before = np.count_nonzero(keep)
            if name == "preset":
                keep &= preset_mask(values[0], codes, stored() if values[0] in DRAWS else codes)
            elif name == "keys":
                keep &= np.isin(codes, values, kind="table")
            elif name in ("covariates", "containing", "excluding"):
                keep &= np.array(_walks_passing(name, set(values)))[walks]
            elif name in ("views", "layers", "angles"):
                field = {"views": "name", "layers": "layer", "angles": "angle"}[name]
                keep &= np.array([getattr(camera, field) in values for camera in VIEWS])[views]
            else:
                keep &= np.array(_subjects_passing(name, set(values), people))[subjects]
            if not keep.any():
                after = f"left by {', '.join(applied)}" if applied else "in the store"
                raise UsageError(
                    f"The selection is empty: {self._described[name]} "
                    f"matches none of the {before:,} sequences {after}."
                )
            applied.append(self._described[name])
        return keep


def _describe(name: str, given: object) -> str:
    if isinstance(given, pa.Array | pa.ChunkedArray | list):
        given = as_list(given[:40])  # more would not be shown
    text = repr(given)
    return f"{name}={text if len(text) <= 80 else text[:76] + ' ...'}"


def _key_codes(given: object) -> Codes:
    is_column = isinstance(given, pa.Array | pa.ChunkedArray)
    codes = parse_keys(given if is_column else list(map(str, as_list(given))))
    return np.flatnonzero(np.bincount(codes)).astype(np.int32)  # np.unique, without a sort


def _parse(name: str, given: object) -> list[Any]:
    values = [_name_of(value) for value in as_list(given)]
    if name == "age" and len(values) == 2 and all(str(age).strip().isdecimal() for age in values):
        values = _two_ages(given, *map(int, values))
    if name in ("preset", "split") and len(values) != 1:
        raise UsageError(f"{name} takes one value; got {given!r}.")
    parser = getattr(_Parsers(), name)
    return sorted({canonical for value in values for canonical in parser(value)})


def _two_ages(given: object, first: int, second: int) -> list[int] | list[str]:
    """A tuple is a range and a set is not. A list, which is what `20,40` gives, could be either."""
    if isinstance(given, tuple):
        return [f"{first}-{second}"]
    low, high = sorted((first, second))
    if isinstance(given, Set | range) or high - low < 2:
        return [low, high]
    raise UsageError(
        f"The ages {first} and {second} could be a range or just those two. "
        f"Write '{low}-{high}' for the range, or list '{low}-{low}' and '{high}-{high}'."
    )


def _name_of(value: object) -> Any:
    """Catalog records work where their names do."""
    return getattr(value, "id", getattr(value, "name", value))


def _walks_passing(name: str, values: set[str]) -> list[bool]:
    if name == "covariates":
        return [walk.name in values for walk in WALKS]
    if name == "containing":
        return [values <= _FACTORS_OF[walk.covariate] for walk in WALKS]
    return [values.isdisjoint(_FACTORS_OF[walk.covariate]) for walk in WALKS]


def _subjects_passing(name: str, values: set[Any], people: Mapping[int, Person]) -> list[bool]:
    everyone = range(LAST_SUBJECT + 1)
    if name == "split":
        return [bool(values & {"all", split_of(subject)}) for subject in everyone]
    if name == "subjects":
        return [subject in values for subject in everyone]
    known = {subject: getattr(person, name) for subject, person in people.items()}
    if not any(known.values()):
        raise UsageError(
            f"Filtering by {name} needs a subject table that gives it, and this store has none. "
            "Add one with: ccgr ingest --to ROOT --demographics FILE"
        )
    return [known.get(subject) in values for subject in everyone]
