"""Contact sheets and animations of a selection."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import Image

from ccgr_data._runtime.hashing import mix
from ccgr_data._runtime.threads import read_ahead
from ccgr_data.catalog.keys import GRID
from ccgr_data.catalog.layers import places_of
from ccgr_data.errors import UsageError
from ccgr_data.keys import Codes, KeySpace
from ccgr_data.selection import Selection
from ccgr_data.store import Store
from ccgr_data.store.format.index import Rows
from ccgr_data.store.selected import select_rows
from ccgr_data.viewing.canvas import GAP, LINE, check_size, new_page, text_width, write

_PAGE_WIDTH = 1280
_SEAM = 2  # between modalities
_READS_AT_ONCE = 8  # to hide a remote store's latency
_SHEET_FRAMES, _ANIMATION_FRAMES = 4, 50


class Sheet(NamedTuple):
    """One page, or one for each frame of an animation."""

    pages: list[Image.Image]
    shown: list[str]
    left_out: int


class _Layout(NamedTuple):
    title: str
    labels: list[str]
    corners: list[tuple[int, int]]
    width: int
    height: int


def drawable(store: Store, modalities: Iterable[str]) -> list[str]:
    """Those of `modalities` that can be drawn, unlike a network's features. There must be one."""
    names = list(modalities)
    for name in names:
        store.contents(name)  # names what the store has instead
    if not (found := [name for name in names if store.modalities[name].can_draw]):
        forms = " and ".join(f"{name} is {store.modalities[name].expected}" for name in names)
        raise UsageError(f"There is no picture to draw: {forms}. Name another modality.")
    return found


def draw_sheet(
    store: Store,
    selection: Selection,
    modalities: Sequence[str] = (),
    *,
    animated: bool = False,
    limit: int = 36,
    frames: int | None = None,
    size: int = 64,
) -> Sheet:
    """Draw the selected sequences that have all of `modalities`. Default: the first picture."""
    tables, _ = select_rows(store, modalities or drawable(store, store.modalities)[:1], selection)
    return draw_rows(store, tables, animated=animated, limit=limit, frames=frames, size=size)


def draw_rows(
    store: Store,
    tables: Mapping[str, Rows],
    *,
    animated: bool,
    limit: int,
    frames: int | None,
    size: int,
) -> Sheet:
    """Draw a fixed sample of up to `limit` sequences. Row i is the same one in every modality.

    A still sheet shows `frames` frames of each side by side, spread over its length; an animation
    plays the first `frames`, looping shorter sequences. Modalities go one below another. Several
    views of a single walk are laid out by layer and angle.
    """
    selected = next(iter(tables.values()))["code"]
    # By hash, since evenly spaced rows of a full grid can all have the same walk or view.
    codes = np.sort(selected[np.argsort(mix(0, store.keys.ids(selected)))[:limit]])
    undrawn = [name for name in tables if name not in drawable(store, tables)]
    tables = {
        name: rows[np.searchsorted(rows["code"], codes)]
        for name, rows in tables.items()
        if name not in undrawn
    }
    first_walk, last_walk = selected[[0, -1]] // len(store.keys.views)
    by_layer = store.keys is GRID and len(codes) > 1 and first_walk == last_walk
    longest = max(int(rows["frames"].max()) for rows in tables.values())
    usual = _ANIMATION_FRAMES if animated else 1 if by_layer else _SHEET_FRAMES
    frames = min(frames or usual, longest)
    page_count, across = (frames, 1) if animated else (1, frames)

    layout = _lay_out(
        store.keys, codes, across * size, len(tables) * (size + _SEAM) - _SEAM, by_layer
    )
    check_size(page_count, layout.width, layout.height)
    title = f"{layout.title}{', '.join(tables)}: {len(codes):,} of {len(selected):,} sequences"
    title += f"; not a picture: {', '.join(undrawn)}" if undrawn else ""
    blank, top = new_page(layout.width, layout.height, title, synthetic=store.synthetic)
    for label, (x, y) in zip(layout.labels, layout.corners, strict=True):
        write(blank, x, top + y, label)
    pages = [blank.copy() for _ in range(page_count)]
    for line, (modality, rows) in enumerate(tables.items()):
        draw = partial(draw_tiles, store, modality, count=frames, animated=animated, size=size)
        drawn = read_ahead(draw, rows[:, None], _READS_AT_ONCE, _READS_AT_ONCE)
        below = top + LINE + line * (size + _SEAM)
        for tiles, (x, y) in zip(drawn, layout.corners, strict=True):
            for step, tile in enumerate(tiles):
                page, column = divmod(step, across)
                pages[page].paste(tile, (x + column * size, y + below))
    return Sheet(pages, store.keys.format_all(codes).to_pylist(), len(selected) - len(codes))


def _lay_out(space: KeySpace, codes: Codes, width: int, height: int, by_layer: bool) -> _Layout:
    """Where each sequence goes, given the size of its tiles together."""
    keys = space.format_all(codes).to_pylist()
    labels = [key.rpartition("/")[2] for key in keys] if by_layer else keys
    step_x, step_y = max(width, *map(text_width, labels)) + GAP, LINE + height + GAP
    if by_layer:
        cells = places_of(labels)
    else:
        cells = [divmod(number, max(1, _PAGE_WIDTH // step_x)) for number in range(len(codes))]
    corners = [(GAP + column * step_x, row * step_y) for row, column in cells]
    title = f"{keys[0].rpartition('/')[0]}, " if by_layer else ""
    return _Layout(
        title, labels, corners, max(x for x, _ in corners) + step_x, corners[-1][1] + step_y
    )


def draw_tiles(
    store: Store, modality: str, row: Rows, count: int, animated: bool, size: int
) -> list[Image.Image]:
    code, length = int(row["code"][0]), int(row["frames"][0])
    picks = np.arange(min(count, length))
    if not animated:
        picks = (2 * picks + 1) * length // (2 * len(picks))  # the middles of equal parts
    [member] = store.read(modality, row)
    frames = store.decode(modality, code, length, member, picks)
    tiles = [store.modalities[modality].draw(frame, size) for frame in frames]
    return [tiles[step % len(tiles)] for step in range(count)] if animated else tiles
