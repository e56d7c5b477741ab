"""The index: Parquet on disk, one numeric array in memory."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ccgr_data import catalog
from ccgr_data.catalog.keys import CELLS, Codes, pack, unpack
from ccgr_data.catalog.subjects import LAST_SUBJECT
from ccgr_data.errors import DataError
from ccgr_data.modalities.base import Shape
from ccgr_data.store.format.frame_shapes import FrameShapes, format_shape, parse_shape
from ccgr_data.store.format.limits import MAX_BYTES, MAX_FRAMES
from ccgr_data.store.format.manifest import Contents

ROW = np.dtype(
    [
        ("code", "<i4"),
        # The member's byte range in its subject's shard.
        ("offset", "<i8"),
        ("size", "<i4"),
        ("frames", "<i4"),
        # The CRC-32 of those bytes.
        ("checksum", "<u4"),
        # The CRC-32 of the .npy or video. 0 means unknown: formats 1 and 2 did not record it.
        ("content_checksum", "<u4"),
        # What identifies the sequence in a loader's state. It is the content checksum, except that
        # a sequence from a format 1 or 2 store keeps the `checksum` that it had there.
        ("state_checksum", "<u4"),
    ]
)
#: An array of ROW, sorted by code.
Rows = NDArray[np.void]

_NAMES = pa.dictionary(pa.int32(), pa.string())
_SCHEMA = pa.schema(
    [
        pa.field(name, kind, nullable=False)
        for name, kind in {
            "subject": pa.int16(),
            "walk": _NAMES,
            "view": _NAMES,
            "offset": pa.int64(),
            "size": pa.int32(),
            "frames": pa.int32(),
            "checksum": pa.uint32(),
        }.items()
    ]
)
# Loading never needs this column, so it is read on its own.
_SHAPE = pa.field("frame_shape", _NAMES, nullable=False)
_CONTENT = pa.field("content_checksum", pa.uint32(), nullable=False)
_STATE = pa.field("state_checksum", pa.uint32(), nullable=False)
_OPTIONAL = (_CONTENT, _STATE, _SHAPE)
_GROUP_ROWS = 2**16


def key_columns(codes: Codes) -> dict[str, pa.Array]:
    """Arrow columns for subject, walk and view."""
    subjects, walks, views = unpack(np.ascontiguousarray(codes))
    return {
        "subject": pa.array(subjects, pa.int16()),
        "walk": pa.DictionaryArray.from_arrays(walks, [walk.name for walk in catalog.WALKS]),
        "view": pa.DictionaryArray.from_arrays(views, [view.name for view in catalog.VIEWS]),
    }


def rows_of(rows: Rows, subject: int) -> Rows:
    """One subject's rows, as a view."""
    # np.searchsorted would first copy the whole strided column.
    start, stop = (bisect_left(rows["code"], s * CELLS) for s in (subject, subject + 1))
    return rows[start:stop]


def encode_index(rows: Rows, shapes: Sequence[Shape] | None = None) -> bytes:
    """`shapes` is None if some rows come from format 1, which did not record frame shapes."""
    schema = _SCHEMA.append(_CONTENT)
    if (rows["state_checksum"] != rows["content_checksum"]).any():
        schema = schema.append(_STATE)
    copied = schema.names[3:]
    if shapes is not None:
        schema = schema.append(_SHAPE)
    sink = pa.BufferOutputStream()
    # Not compressed, so that no page can claim more memory than the file has bytes.
    with pq.ParquetWriter(
        sink,
        schema,
        compression="none",
        use_dictionary=["subject", "walk", "view", "frames", _SHAPE.name],
        column_encoding=dict.fromkeys(["offset", "size"], "DELTA_BINARY_PACKED"),
    ) as writer:
        for start in range(0, len(rows), _GROUP_ROWS):
            group = rows[start : start + _GROUP_ROWS]
            columns = key_columns(group["code"]) | {name: group[name].copy() for name in copied}
            if shapes is not None:
                texts = map(format_shape, shapes[start : start + _GROUP_ROWS])
                columns[_SHAPE.name] = pa.array(texts, _NAMES)
            writer.write_table(pa.table(columns, schema))
    return sink.getvalue().to_pybytes()


def decode_index(data: bytes | memoryview, contents: Contents, where: str) -> Rows:
    """Read an index, and check it against the manifest's entry for its modality."""
    with _opened(data, where) as file:
        rows = _read(file, contents.sequences)
        _check(rows, contents)
    return rows


def decode_frame_shapes(data: bytes | memoryview, count: int, where: str) -> FrameShapes | None:
    """The frame shapes of an index of `count` rows. None if it was begun in format 1."""
    with _opened(data, where) as file:
        if _SHAPE.name not in file.schema_arrow.names:
            return None
        seen: dict[Shape, int] = {}
        numbers, filled = np.zeros(count, np.int32), 0
        for batch in file.iter_batches(_GROUP_ROWS, columns=[_SHAPE.name], use_threads=False):
            shapes = map(parse_shape, batch[0].dictionary.to_pylist())
            known = np.array([seen.setdefault(shape, len(seen)) for shape in shapes], np.int32)
            numbers[filled : filled + len(batch)] = known[batch[0].indices.to_numpy()]
            filled += len(batch)
        if filled != count:
            raise ValueError(f"it does not have a frame shape for each of its {count:,} rows.")
        return FrameShapes(list(seen), numbers)


@contextmanager
def _opened(data: bytes | memoryview, where: str) -> Iterator[pq.ParquetFile]:
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        present = [field for field in _OPTIONAL if field.name in file.schema_arrow.names]
        if file.schema_arrow != pa.schema([*_SCHEMA, *present]):
            names = ", ".join(_SCHEMA.names)
            raise ValueError(f"its columns are not {names} of the expected types.")
        yield file
    except (pa.ArrowException, OSError, ValueError, IndexError) as error:
        raise DataError(f"The index {where} is damaged: {error}") from None


def _read(file: pq.ParquetFile, count: int) -> Rows:
    rows, filled = np.zeros(count, ROW), 0
    names = [name for name in file.schema_arrow.names if name != _SHAPE.name]
    for batch in file.iter_batches(_GROUP_ROWS, columns=names, use_threads=False):
        group = rows[filled : filled + len(batch)]
        filled += len(batch)
        if filled > count:
            break
        walks, views = _numbers(batch["walk"], catalog.walk), _numbers(batch["view"], catalog.view)
        group["code"] = pack(batch["subject"].to_numpy().astype(np.int32), walks, views)
        for name in names[3:]:
            group[name] = batch[name].to_numpy()
        if _STATE.name not in names:
            group[_STATE.name] = group[_CONTENT.name if _CONTENT.name in names else "checksum"]
    if filled != count:
        raise ValueError(f"it does not have the {count:,} rows that the manifest lists.")
    return rows


def _numbers(
    column: pa.DictionaryArray, find: Callable[[str], catalog.Walk | catalog.View]
) -> Codes:
    numbers = np.array([find(name).number for name in column.dictionary.to_pylist()], np.int32)
    return numbers[column.indices.to_numpy()]


def _check(rows: Rows, contents: Contents) -> None:
    codes = rows["code"]
    if codes[0] < CELLS or codes[-1] // CELLS > LAST_SUBJECT or (codes[1:] <= codes[:-1]).any():
        raise ValueError("its rows are out of range, repeated or not in catalog order.")
    for name, most in (("size", MAX_BYTES), ("frames", MAX_FRAMES), ("offset", 2**42)):
        if rows[name].min() < 1 or rows[name].max() > most:
            raise ValueError(f"{name} must be from 1 to the limit of {most:,}.")
    start = 0
    for shard in contents.shards:
        own = rows[start : start + shard.sequences]
        start += shard.sequences
        if not own["code"][0] // CELLS == own["code"][-1] // CELLS == shard.subject:
            raise ValueError(f"it disagrees with the manifest on what {shard.path} holds.")
        if (own["offset"] + own["size"]).max() > shard.size:
            raise ValueError(f"it points past the end of {shard.path}.")
