"""What every picture shares: the page, its lettering, and saving it."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from ccgr_data._runtime.files import atomic_write, user_path
from ccgr_data.errors import UsageError

GAP = 6
LINE = 16  # the height of a line of text
PAPER, INK = "#1a1b1e", "#c1c2c5"

_WARNING, _WARNING_INK = "SYNTHETIC, not CCGR data", "#ffd43b"
_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".gif": "GIF"}
_OPTIONS: dict[str, dict[str, Any]] = {
    "PNG": {},
    "JPEG": {"quality": 92, "subsampling": 0},
    "GIF": {"save_all": True, "loop": 0, "duration": 40},  # CCGR has 25 frames a second
}
_MOST_PIXELS = 150_000_000  # over all pages; Pillow holds four bytes for each
_LONGEST_SIDE = 65_500  # JPEG's limit, and nearly GIF's


def format_of(path: Path) -> str:
    """The picture format that a file's ending asks for."""
    if path.suffix.lower() not in _FORMATS:
        raise UsageError(f"--out must end in one of {', '.join(_FORMATS)}; got {str(path)!r}.")
    return _FORMATS[path.suffix.lower()]


def save(path: Path, pages: Sequence[Image.Image]) -> None:
    """Write one page, or an animation of several."""
    kind = format_of(path)
    with atomic_write(user_path(path)) as file:
        pages[0].save(file, kind, append_images=pages[1:], **_OPTIONS[kind])


def check_size(pages: int, width: int, height: int) -> None:
    """Refuse a picture that is too large, before any of it is drawn."""
    if pages * width * height > _MOST_PIXELS or max(width, height + 3 * LINE) > _LONGEST_SIDE:
        raise UsageError(
            f"A picture has at most {_MOST_PIXELS:,} pixels, and {_LONGEST_SIDE:,} on a side; this "
            f"needs {pages} x {width:,} x {height:,}. Lower --limit, --frames or --size."
        )


def new_page(width: int, height: int, title: str, *, synthetic: bool) -> tuple[Image.Image, int]:
    """A page with room for `width` x `height` below its heading, and the row where that starts."""
    heading = [(_WARNING, _WARNING_INK)] * synthetic + [(title, INK)]
    top = 2 * GAP + LINE * len(heading)
    width = max(width, *(text_width(text) + 2 * GAP for text, _ in heading))
    page = Image.new("RGB", (width, top + height), PAPER)
    for line, (text, ink) in enumerate(heading):
        write(page, GAP, GAP + line * LINE, text, ink)
    return page, top


def write(page: Image.Image, x: int, y: int, text: str, ink: str = INK) -> None:
    ImageDraw.Draw(page).text((x, y), text, ink, _font())


def text_width(text: str) -> int:
    return int(_font().getlength(text)) + 1


@cache
def _font() -> Any:
    return ImageFont.load_default(12)
