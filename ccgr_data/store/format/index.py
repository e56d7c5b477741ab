"""The index: Parquet on disk, a table for writers, and one numeric array for readers."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ccgr_data.errors import DataError
from ccgr_data.keys import AXES, Codes, KeySpace
from ccgr_data.modalities.base import Shape
from ccgr_data.store.format.frame_shapes import FrameShapes, parse_shape
from ccgr_data.store.format.limits import MAX_BYTES, MAX_FRAMES
from ccgr_data.store.format.manifest import Contents
from ccgr_data.store.format.upgrade import upgrade_columns

_NAMES = pa.dictionary(pa.int32(), pa.string())
_NUMBERS = {
    # The member's byte range in its shard.
    "offset": pa.int64(),
    "size": pa.int32(),
    "frames": pa.int32(),
    # The CRC-32 of those bytes.
    "checksum": pa.uint32(),
    # The CRC-32 of the .npy or video. Formats 1 and 2 did not record it: in `Rows` it is then 0.
    "content_checksum": pa.uint32(),
    # What loader states and derived results know the sequence by. It is null, and in `Rows` the
    # content checksum, except that a sequence from format 1 or 2 keeps its `checksum` from there.
    "state_checksum": pa.uint32(),
}
_DETAILS = {"frame_shape": _NAMES, "inputs": pa.list_(pa.uint32())}  # loading needs neither
_COLUMNS = {**dict.fromkeys(AXES, _NAMES), **_NUMBERS, **_DETAILS}
_REQUIRED = (*AXES, "offset", "size", "frames", "checksum")
_GROUP_ROWS = 2**16

#: An array with a `code` and the index's numbers for each sequence, sorted by code.
Rows = NDArray[np.void]


def empty_rows(keys: KeySpace, count: int = 0) -> Rows:
    numbers = [(name, kind.to_pandas_dtype()) for name, kind in _NUMBERS.items()]
    return np.zeros(count, [("code", keys.dtype), *numbers])


def index_table(keys: KeySpace, codes: Codes, rows: Sequence[tuple[Any, ...]]) -> pa.Table:
    """A table from each row's values, which start at `offset`."""
    names = [column.dictionary_encode() for column in keys.columns(codes).values()]
    kinds = list(_COLUMNS.values())[len(AXES) :]
    values = [pa.array([row[at] for row in rows], kind) for at, kind in enumerate(kinds)]
    return pa.table([*names, *values], list(_COLUMNS))


def codes_of(table: pa.Table | pa.RecordBatch, keys: KeySpace) -> Codes:
    if isinstance(table, pa.Table):
        parts = [codes_of(batch, keys) for batch in table.to_batches()]
        return np.concatenate([np.zeros(0, keys.dtype), *parts])
    numbers = []
    for axis in AXES:
        known = [keys.number(axis, name) for name in table[axis].dictionary.to_pylist()]
        numbers.append(np.array(known, keys.dtype)[table[axis].indices.to_numpy()])
    return keys.pack(*numbers)  # type: ignore[no-any-return]


def encode_index(table: pa.Table) -> bytes:
    """The same rows always give the same bytes."""
    named = [name for name, kind in _COLUMNS.items() if kind == _NAMES]
    schema = pa.schema(
        pa.field(name, pa.string() if name in named else kind, nullable=name not in _REQUIRED)
        for name, kind in _COLUMNS.items()
    )
    sink = pa.BufferOutputStream()
    # Not compressed, so that no page can claim more memory than the file has bytes.
    with pq.ParquetWriter(
        sink,
        schema,
        compression="none",
        use_dictionary=[*named, "frames"],
        column_encoding=dict.fromkeys(["offset", "size"], "DELTA_BINARY_PACKED"),
    ) as writer:
        for start in range(0, len(table), _GROUP_ROWS):
            writer.write_table(table.slice(start, _GROUP_ROWS).cast(schema).combine_chunks())
    return sink.getvalue().to_pybytes()


def read_table(data: bytes | memoryview, where: str) -> pa.Table:
    with _naming(where):
        return pa.Table.from_batches(_batches(data, list(_COLUMNS)), pa.schema(_COLUMNS))


def decode_rows(
    data: bytes | memoryview,
    contents: Contents,
    keys: KeySpace,
    shard_numbers: NDArray[np.integer[Any]],
    where: str,
) -> Rows:
    """Read an index, and check it against the manifest's entry for its modality."""
    rows = empty_rows(keys, contents.sequences)
    with _naming(where):
        for place, batch in _placed(data, [*AXES, *_NUMBERS], len(rows)):
            group, content = rows[place], batch["content_checksum"].fill_null(0)
            group["code"], group["content_checksum"] = codes_of(batch, keys), content
            group["state_checksum"] = pc.coalesce(batch["state_checksum"], content)
            for name in _REQUIRED[len(AXES) :]:
                group[name] = batch[name].to_numpy()
        _check(rows, contents, shard_numbers[rows["code"] // keys.cells])
    return rows


def decode_frame_shapes(data: bytes | memoryview, count: int, where: str) -> FrameShapes | None:
    """The frame shapes of an index of `count` rows. None if some rows come from format 1."""
    seen: dict[Shape, int] = {}
    numbers = np.zeros(count, np.int32)
    with _naming(where):
        for place, batch in _placed(data, ["frame_shape"], count):
            if batch[0].null_count:
                return None
            shapes = map(parse_shape, batch[0].dictionary.to_pylist())
            known = np.array([seen.setdefault(shape, len(seen)) for shape in shapes], np.int32)
            numbers[place] = known[batch[0].indices.to_numpy()]
    return FrameShapes(list(seen), numbers)


def decode_inputs(data: bytes | memoryview, where: str, shape: Shape) -> NDArray[np.uint32]:
    """The checksums of each row's inputs. Format 3 did not record them: they are then 0."""
    inputs = np.zeros(shape, np.uint32)
    with _naming(where):
        for place, batch in _placed(data, ["inputs"], len(inputs)):
            is_known = batch[0].is_valid().to_numpy(zero_copy_only=False)
            if is_known.any():
                inputs[place][is_known] = batch[0].flatten().to_numpy().reshape(-1, shape[1])
    return inputs


def with_inputs(table: pa.Table, inputs: NDArray[np.uint32]) -> pa.Table:
    column = pa.FixedSizeListArray.from_arrays(inputs.ravel(), inputs.shape[1])
    return table.drop_columns("inputs").append_column("inputs", column.cast(_COLUMNS["inputs"]))


@contextmanager
def _naming(where: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, LookupError) as error:
        raise DataError(f"The index {where} is damaged: {error}") from None


def _batches(data: bytes | memoryview, names: list[str]) -> Iterator[pa.RecordBatch]:
    """These columns, in today's format."""
    present = pq.ParquetFile(pa.BufferReader(data)).schema_arrow.names
    named = [name for name in present if _COLUMNS.get(name) == _NAMES]
    file = pq.ParquetFile(pa.BufferReader(data), read_dictionary=named)
    read = [n for n in present if n in names or (n not in _COLUMNS and AXES[0] in names)]
    for batch in file.iter_batches(_GROUP_ROWS, columns=read, use_threads=False):
        found = upgrade_columns(dict(zip(batch.schema.names, batch.columns, strict=True)))
        columns = {n: found[n] if n in found else pa.nulls(len(batch), _COLUMNS[n]) for n in names}
        for name, column in columns.items():
            if column.type != _COLUMNS[name] or (name in _REQUIRED and column.null_count):
                raise ValueError(
                    f"its columns are not {', '.join(_COLUMNS)} of the expected types."
                )
        yield pa.record_batch(columns)


def _placed(
    data: bytes | memoryview, names: list[str], count: int
) -> Iterator[tuple[slice, pa.RecordBatch]]:
    """Each batch with its place among `count` rows."""
    filled = 0
    for batch in _batches(data, names):
        if (filled := filled + len(batch)) > count:
            break
        yield slice(filled - len(batch), filled), batch
    if filled != count:
        raise ValueError(f"it does not have the {count:,} rows that the manifest lists.")


def _check(rows: Rows, contents: Contents, shard_numbers: NDArray[np.integer[Any]]) -> None:
    codes = rows["code"]
    if (codes[1:] <= codes[:-1]).any():
        raise ValueError("its rows are repeated or out of order.")
    for name, most in (("size", MAX_BYTES), ("frames", MAX_FRAMES), ("offset", 2**42)):
        if rows[name].min() < 1 or rows[name].max() > most:
            raise ValueError(f"{name} must be from 1 to the limit of {most:,}.")
    counts, ends = Counter[int](), Counter[int]()
    changes = np.flatnonzero(shard_numbers[1:] != shard_numbers[:-1]) + 1
    for start, stop in pairwise([0, *changes.tolist(), len(rows)]):
        run, number = rows[start:stop], int(shard_numbers[start])
        counts[number] += len(run)
        ends[number] = max(ends[number], (run["offset"] + run["size"]).max())
    for shard in contents.shards:
        if counts[shard.number] != shard.sequences:
            raise ValueError(f"it disagrees with the manifest on what {shard.path} holds.")
        if ends[shard.number] > shard.size:
            raise ValueError(f"it points past the end of {shard.path}.")
