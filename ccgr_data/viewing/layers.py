"""The cameras laid out as they stand: a row for each layer, a column for each angle."""

from ccgr_data.catalog import VIEWS, View

ANGLES = sorted({view.angle for view in VIEWS if view.angle is not None})
LAYERS = {view.layer: [other for other in VIEWS if other.layer == view.layer] for view in VIEWS}


def column_of(view: View) -> int:
    """The overhead camera has no angle, and goes in the middle."""
    return len(ANGLES) // 2 if view.angle is None else ANGLES.index(view.angle)
