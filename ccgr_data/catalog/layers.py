"""The cameras laid out as they stand: a row for each layer, a column for each angle."""

from collections.abc import Iterable

from ccgr_data.catalog.views import VIEWS, View
from ccgr_data.catalog.views import view as view_named

ANGLES = sorted({view.angle for view in VIEWS if view.angle is not None})
LAYERS = {view.layer: [other for other in VIEWS if other.layer == view.layer] for view in VIEWS}


def column_of(view: View) -> int:
    """The overhead camera has no angle, and goes in the middle."""
    return len(ANGLES) // 2 if view.angle is None else ANGLES.index(view.angle)


def places_of(names: Iterable[str]) -> list[tuple[int, int]]:
    """The row and the column of each of these views, with no empty rows or columns."""
    places = [(view.layer, column_of(view)) for view in map(view_named, names)]
    rows, columns = (sorted(set(axis)) for axis in zip(*places, strict=True))
    return [(rows.index(row), columns.index(column)) for row, column in places]
