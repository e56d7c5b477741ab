"""Probes that a model failed on, each beside its nearest wrong match and its true one."""

from collections.abc import Sequence
from itertools import product

import numpy as np
from PIL import Image

from ccgr_data.errors import UsageError
from ccgr_data.store import Store
from ccgr_data.viewing.canvas import GAP, LINE, check_size, new_page, text_width, write
from ccgr_data.viewing.sheet import draw_tiles

_COLUMNS = (
    ("probe", "#ffffff"),
    ("nearest wrong match", "#ff8787"),
    ("nearest true match", "#8ce99a"),
)


def draw_failures(
    store: Store,
    failures: Sequence[tuple[str, str, str, str]],
    modalities: Sequence[str],
    title: str,
    *,
    animated: bool,
    frames: int,
    size: int,
) -> list[Image.Image]:
    """A line for each (probe, wrong, true, result): one page, or one for each frame."""
    page_count, across = (frames, 1) if animated else (1, frames)
    labels = [[f"{probe}: {result}", wrong, true] for probe, wrong, true, result in failures]
    texts = [*(text for line in labels for text in line), *(name for name, _ in _COLUMNS)]
    step_x = max(across * size, *map(text_width, texts)) + 3 * GAP
    step_y = LINE + len(modalities) * size + GAP
    width, height = len(_COLUMNS) * step_x, LINE + GAP + len(failures) * step_y
    check_size(page_count, width, height)
    blank, top = new_page(width, height, title, synthetic=store.synthetic)
    corners = {}
    for column, (name, ink) in enumerate(_COLUMNS):
        write(blank, GAP + column * step_x, top, name, ink)
        for line, label in enumerate(labels):
            corners[line, column] = GAP + column * step_x, top + LINE + GAP + line * step_y
            write(blank, *corners[line, column], label[column], ink)

    pages = [blank.copy() for _ in range(page_count)]
    for (below, modality), (line, column) in product(enumerate(modalities), corners):
        rows, key = store.rows(modality), failures[line][column]
        row = rows[np.flatnonzero(rows["code"] == _code_of(store, key))]
        if not len(row):
            raise UsageError(
                f"The run was scored on {key}, but {store.location} has no {modality} of it. "
                "Name the store that was embedded with --root."
            )
        x, y = corners[line, column]
        for step, tile in enumerate(draw_tiles(store, modality, row, frames, animated, size)):
            page, place = divmod(step, across)
            pages[page].paste(tile, (x + place * size, y + LINE + below * size))
    return pages


def _code_of(store: Store, key: str) -> int:
    """-1, which no row has, for a key of another dataset."""
    try:
        return store.keys.parse(key)
    except UsageError:
        return -1
