"""The coverage picture: how many subjects each condition has at each view."""

from PIL import Image, ImageDraw

from ccgr_data.errors import UsageError
from ccgr_data.viewing.canvas import GAP, LINE, new_page, text_width, write
from ccgr_data.viewing.summary import Summary, view_groups

_FEWEST, _MOST = (28, 62, 110), (130, 220, 255)


def draw_coverage(summary: Summary) -> Image.Image:
    """A row for each condition and a column for each view. An empty cell is black."""
    if not summary.coverage:
        raise UsageError(f"{summary.dataset} has too many conditions or views for a picture.")
    fullest, groups = max(map(max, summary.coverage.values())), view_groups(summary)
    margin = max(map(text_width, summary.coverage)) + 2 * GAP
    lefts = [
        margin + n * LINE + at * GAP for at, views in enumerate(groups.values()) for n in views
    ]
    first, *_, last = [*summary.views, [*summary.views][-1]]
    title = (
        f"Subjects by condition and view ({first} to {last}): none is black, {fullest:,} lightest."
    )
    size = (lefts[-1] + LINE + GAP, (len(summary.coverage) + 1) * LINE + GAP)
    page, top = new_page(*size, title, synthetic=summary.synthetic)
    pen = ImageDraw.Draw(page)
    for layer, views in groups.items():
        write(page, lefts[views[0]], top, layer and f"L{layer}")
    for line, (condition, counts) in enumerate(summary.coverage.items(), 1):
        y = top + line * LINE
        write(page, GAP, y, condition)
        for left, count in zip(lefts, counts, strict=True):
            shade = (a + (b - a) * count // fullest for a, b in zip(_FEWEST, _MOST, strict=True))
            cell = (left, y, left + LINE - 2, y + LINE - 2)
            pen.rectangle(cell, tuple(shade) if count else "black")
    return page
