"""A report's documented members, such as `rank1` and `by_view`, as views of its long table."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, Generic, TypeVar

from ccgr_data.evaluation.report.scores import Group, Score

T = TypeVar("T")


class View(Generic[T]):
    """Reads the rows of the breakdown, or of the figure, that its attribute is named after."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, report: Any, owner: type | None = None) -> T:
        if report is None:
            return self  # type: ignore[return-value]
        rows = [row for row in report.scores if (row.by or row.figure) == self.name]
        value: T = self.read(rows)
        return value

    def read(self, rows: Sequence[Score]) -> Any:
        raise NotImplementedError


class Headline(View[T]):
    """A number, a dict by probe set, or None if the report lacks the figure."""

    def read(self, rows: Sequence[Score]) -> Any:
        values = {row.probe_set: row.percent for row in rows}
        return values.get("", values or None)


class Breakdown(View[dict[str, float]]):
    def read(self, rows: Sequence[Score]) -> Any:
        return {row.name: row.percent for row in rows}


class Matrix(View[dict[str, dict[str, float]]]):
    """Nested by these two fields of a `Score`."""

    def __init__(self, outer: str = "name", inner: str = "against") -> None:
        self.outer, self.inner = outer, inner

    def read(self, rows: Sequence[Score]) -> Any:
        lines = groupby(rows, lambda row: getattr(row, self.outer))
        return {name: {getattr(r, self.inner): r.percent for r in line} for name, line in lines}


class Curve(View[list[float]]):
    def read(self, rows: Sequence[Score]) -> Any:
        return [row.percent for row in rows]


class Groups(View[dict[str, Group]]):
    def read(self, rows: Sequence[Score]) -> Any:
        groups = groupby(rows, lambda row: (row.name, row.size or (0, 0)))
        return {name: Group.of_scores(scores, size) for (name, size), scores in groups}
