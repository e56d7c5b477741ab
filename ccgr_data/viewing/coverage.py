"""The coverage picture: how many subjects each walk has at each view."""

from PIL import Image, ImageDraw

from ccgr_data.catalog import VIEWS, View
from ccgr_data.viewing.canvas import GAP, LINE, new_page, text_width, write
from ccgr_data.viewing.layers import LAYERS
from ccgr_data.viewing.summary import Summary

_FEWEST, _MOST = (28, 62, 110), (130, 220, 255)


def draw_coverage(summary: Summary) -> Image.Image:
    """A row for each walk and a column for each view. An empty cell is black."""
    fullest = max(map(max, summary.coverage.values()))
    margin = max(map(text_width, summary.coverage)) + 2 * GAP

    def left(view: View) -> int:
        return margin + view.number * LINE + (view.layer - 1) * GAP

    title = f"Subjects by walk and view: black is none, the lightest {fullest:,}. Angles run 0-180."
    size = (left(VIEWS[-1]) + LINE + GAP, (len(summary.coverage) + 1) * LINE + GAP)
    page, top = new_page(*size, title, synthetic=summary.synthetic)
    pen = ImageDraw.Draw(page)
    for layer, views in LAYERS.items():
        write(page, left(views[0]), top, f"L{layer}")
    for line, (walk, counts) in enumerate(summary.coverage.items(), 1):
        y = top + line * LINE
        write(page, GAP, y, walk)
        for view, count in zip(VIEWS, counts, strict=True):
            shade = (a + (b - a) * count // fullest for a, b in zip(_FEWEST, _MOST, strict=True))
            cell = (left(view), y, left(view) + LINE - 2, y + LINE - 2)
            pen.rectangle(cell, tuple(shade) if count else "black")
    return page
