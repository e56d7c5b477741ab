"""Making and saving matplotlib figures. matplotlib is imported only when one is made."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from ccgr_data._runtime.extras import require
from ccgr_data._runtime.files import AnyPath, atomic_write, user_path
from ccgr_data.errors import UsageError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PICTURE_FORMATS = ("png", "pdf")
_DOTS_PER_INCH = 200


def can_draw() -> bool:
    """Whether the `plot` extra is installed."""
    return find_spec("matplotlib") is not None


def figure_path(given: AnyPath) -> Path:
    """Check a figure's file name, before the work that the figure shows."""
    path = user_path(given)
    if path.suffix[1:].lower() not in PICTURE_FORMATS:
        raise UsageError(f"A figure's file name ends in .png or .pdf; got {str(given)!r}.")
    return path


def new_figure(width: float, height: float) -> "Figure":
    """A figure of this size in inches. It needs no display, and leaves pyplot's state alone."""
    figure = require("matplotlib.figure", "plot").Figure
    return figure(figsize=(width, height), layout="constrained")


def save_figure(figure: "Figure", given: AnyPath, description: str = "") -> Path:
    """Write a PNG or a PDF atomically, by the file's ending. `description` goes in its metadata."""
    path = figure_path(given)
    form = path.suffix[1:].lower()
    metadata = {"Subject" if form == "pdf" else "Description": description or None}
    # Publishers refuse the Type 3 fonts that matplotlib embeds by default.
    truetype = require("matplotlib", "plot").rc_context({"pdf.fonttype": 42})
    with truetype, atomic_write(path) as file:
        figure.savefig(file, format=form, dpi=_DOTS_PER_INCH, metadata=metadata)
    return path


def literal(text: str) -> str:
    """A user's text as a label. matplotlib would read what lies between two `$` as a formula."""
    return text.replace("$", r"\$")
