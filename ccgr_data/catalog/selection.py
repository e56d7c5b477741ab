"""CCGR's filters: covariates, cameras, ages and presets, in any of their spellings."""

import re
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

from ccgr_data._runtime.names import choose, unknown
from ccgr_data.catalog.covariates import COVARIATES, FACTORS, WALKS, walks_of
from ccgr_data.catalog.keys import GRID
from ccgr_data.catalog.presets import DRAWS, preset_mask, preset_name
from ccgr_data.catalog.subjects import (
    AGE_GROUPS,
    LAST_SUBJECT,
    LAST_TRAIN_SUBJECT,
    OLDEST,
    Person,
    subject_id,
)
from ccgr_data.catalog.views import VIEWS, view
from ccgr_data.errors import UsageError
from ccgr_data.keys import Codes
from ccgr_data.selection import Mask, Selection, as_list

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


class _Parsers:
    """For each of CCGR's filters, the canonical values that one typed value stands for."""

    def preset(self, given: object) -> list[str]:
        return [preset_name(given)]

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


class GridSelection(Selection):
    """A selection from CCGR. `people` is the subject table, for ages and genders.

    GridSelection({"split": "test", "covariates": ["bg", "CR1"]}).filters
    {'split': ['test'], 'covariates': ['BG', 'TC']}
    """

    def __init__(self, given: dict[str, Any], people: Mapping[int, Person] | None = None) -> None:
        train = LAST_TRAIN_SUBJECT + 1
        super().__init__(GRID, given, GRID.subjects[:train], GRID.subjects[train:])
        self._people = people or {}

    @property
    def needs_all_codes(self) -> bool:
        return self.values.get("preset", [None])[0] in DRAWS

    def _parse(self, name: str, given: Any) -> Any:
        return _parse(name, given) if hasattr(_Parsers, name) else super()._parse(name, given)

    def _passing(self, name: str, codes: Codes, stored: Callable[[], Codes]) -> Mask:
        values = self.values[name]
        if name == "preset":
            return preset_mask(values[0], codes, stored() if self.needs_all_codes else codes)
        if name in ("subjects", "age", "gender"):
            return self._by_axis(0, _subjects_passing(name, set(values), self._people), codes)
        if name in ("covariates", "containing", "excluding"):
            return self._by_axis(1, _walks_passing(name, set(values)), codes)
        if name in ("layers", "angles"):
            return self._by_axis(2, [getattr(v, name[:-1]) in values for v in VIEWS], codes)
        return super()._passing(name, codes, stored)


def _parse(name: str, given: object) -> list[Any]:
    values = [_name_of(value) for value in as_list(given)]
    if name == "age" and len(values) == 2 and all(str(age).strip().isdecimal() for age in values):
        values = _two_ages(given, *map(int, values))
    if name == "preset" and len(values) != 1:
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
    if name == "subjects":
        return [subject in values for subject in everyone]
    known = {subject: getattr(person, name) for subject, person in people.items()}
    if not any(known.values()):
        raise UsageError(
            f"Filtering by {name} needs a subject table that gives it, and this store has none. "
            "Add one with: ccgr ingest --to ROOT --demographics FILE"
        )
    return [known.get(subject) in values for subject in everyone]
