"""Checking a whole store. `python -m ccgr_data.verify` is `ccgr verify`."""

import hashlib
import json
import mmap
import multiprocessing
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
from pydantic import Field
from zlib_ng.zlib_ng import crc32

from ccgr_data._runtime.cores import cores
from ccgr_data._runtime.names import Record
from ccgr_data._runtime.progress import progress
from ccgr_data._runtime.threads import read_ahead
from ccgr_data.catalog.coverage import grid_coverage
from ccgr_data.catalog.keys import GRID
from ccgr_data.errors import DataError
from ccgr_data.keys import KeySpace, distinct
from ccgr_data.modalities import COMPANIONS, Modality
from ccgr_data.modalities.base import Shape
from ccgr_data.roots import Root, open_store
from ccgr_data.store import Store
from ccgr_data.store.format.codecs import Codec
from ccgr_data.store.format.codecs.lz4_blocks import check_table
from ccgr_data.store.format.frame_shapes import format_shape
from ccgr_data.store.format.index import Rows
from ccgr_data.store.format.manifest import Contents, Shard, SkippedFile
from ccgr_data.store.format.members import (
    decode_array,
    field_name,
    is_video,
)
from ccgr_data.store.format.video import count_frames, video_frame_shape
from ccgr_data.store.io.location import ForbiddenError, Location

_CAN_FORK = sys.platform == "linux"  # Windows has no fork, and on macOS it is unsafe


_Part = tuple[KeySpace, Rows]


@dataclass(frozen=True)
class Fault:
    file: str
    key: str | None
    cause: str


class _ShardResult(NamedTuple):
    faults: list[Fault]
    with_nan: int
    frame_shapes: Counter[Shape]


class Coverage(Record):
    """How much one modality holds. A quick check leaves out all that needs the index."""

    sequences: int
    subjects: int  #: in a quick check of a dataset other than CCGR, those of the whole store
    # For CCGR alone. Holes are normal: the full set fills 91% of the grid.
    percent_of_grid: float | None = None
    percent_of_published: dict[str, float] = Field(default={})
    subjects_not_in_catalog: list[int] = Field(default=[])
    outdated: int | None = None  #: derived results whose inputs were replaced; they are not loaded
    one_frame: int | None = None
    with_nan: int | None = None
    frame_sizes: dict[str, int] | None = None  #: sequences by size, such as "64x64"


class Verification(Record):
    root: str
    synthetic: bool
    quick: bool
    passed_over: list[str]  #: modalities that this release cannot read, and so has not checked
    coverage: dict[str, Coverage]
    unequal_lengths: int | None  #: sequences whose modalities differ in length
    gaps: tuple[SkippedFile, ...]
    faults: list[Fault]

    @property
    def ok(self) -> bool:
        return not self.faults


def verify(
    root: Root = None, *, quick: bool = False, storage_options: Mapping[str, Any] | None = None
) -> Verification:
    """Check the manifest, the indexes and the shards against each other, using every core.

        result = verify("s3://lab/ccgr")
        result.ok, result.faults, result.coverage["silhouette"].frame_sizes

    `quick` checks only that every file is there and has the right size. With no store, this raises.
    """
    store = open_store(root, storage_options, cache=False)
    faults, coverage, indexes = [], {}, {}
    for modality, contents in store.manifest.modalities.items():
        sizes = _sizes(store, modality)
        for file in (contents.index, *contents.shards):
            if (size := sizes.get(file.path)) != file.size:
                cause = "is missing" if size is None else f"has {size:,} of {file.size:,} bytes"
                faults.append(Fault(file.path, None, cause))
        coverage[modality] = _coverage(store, contents)
        if quick or contents.index.path not in sizes:
            continue
        try:
            rows = store.indexed_rows(modality)
        except DataError as error:
            faults.append(Fault(contents.index.path, None, str(error)))
            continue
        current = rows
        with suppress(DataError):  # an input's damaged index is its own fault
            current = store.rows(modality) if contents.derived else rows
        if modality not in COMPANIONS:
            indexes[modality] = current
        results = list(_check_shards(store, modality, rows, sizes))
        faults += [fault for result in results for fault in result.faults]
        coverage[modality] = _with_details(coverage[modality], store.keys, current, results)
    return Verification(
        root=str(store.location),
        synthetic=store.synthetic,
        quick=quick,
        passed_over=list(store.manifest.unknown),
        coverage=coverage,
        unequal_lengths=_count_unequal(list(indexes.values())) if indexes else None,
        gaps=store.manifest.gaps,
        faults=faults,
    )


def _sizes(store: Store, modality: str) -> dict[str, int]:
    """The size of each of a modality's files that exists."""
    location, contents = store.location, store.contents(modality)
    if location.is_s3:  # one listing instead of a request for each file, where that is allowed
        with suppress(ForbiddenError):
            return location.sizes(modality)

    def size(name: str) -> int | None:
        try:
            return location.size(name)
        except ForbiddenError:
            if location.is_s3:  # without permission to list, S3 answers 403 for a missing key
                return None
            raise

    names = [file.path for file in (contents.index, *contents.shards)]
    sizes = read_ahead(size, names, 16, 16) if location.is_s3 else map(size, names)
    return {name: found for name, found in zip(names, sizes, strict=True) if found is not None}


def _check_shards(
    store: Store, modality: str, rows: Rows, sizes: dict[str, int]
) -> Iterator[_ShardResult]:
    shards = [shard for shard in store.contents(modality).shards if sizes.get(shard.path)]
    by_shard = store.by_shard(rows)
    with ExitStack() as stack:
        pool = _pool()
        stack.callback(pool.shutdown, cancel_futures=True)
        check = partial(
            _check_shard, store.location, store.modalities[modality], store.codec(modality)
        )
        parts = (_described(store.keys, by_shard[shard.number]) for shard in shards)
        results = pool.map(check, shards, parts)  # forks before the bar's thread starts
        advance = stack.enter_context(progress(f"Checking {modality}", sum(s.size for s in shards)))
        for shard, result in zip(shards, results, strict=True):
            advance(shard.size)
            yield result


def _described(keys: KeySpace, rows: Rows) -> _Part:
    """A worker gets the names of its own rows alone, since a store may have 100,000."""
    if keys is GRID:
        return keys, rows
    texts = keys.format_all(rows["code"])
    fewer, rows = KeySpace.of(texts.to_pylist()), rows.copy()
    rows["code"] = fewer.parse_all(texts)
    return fewer, rows


def _pool() -> Executor:
    """Processes if they can be forked, because webdataset's reader holds the GIL. Else threads.

    A process that is started in any other way would run the user's script again.
    """
    if _CAN_FORK:
        return ProcessPoolExecutor(cores(), multiprocessing.get_context("fork"), _prepare_worker)
    return ThreadPoolExecutor(cores())


def _prepare_worker() -> None:
    """webdataset imports torch if it can. That takes seconds, and its reader does not need it."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def _check_shard(
    location: Location, modality: Modality, codec: Codec, shard: Shard, part: _Part
) -> _ShardResult:
    """Decode every member that the index names, and see that the tar holds those and no others."""
    faults: list[tuple[str | None, str]] = []
    keys, rows = part
    with_nan, shapes = 0, Counter[Shape]()
    try:
        with _mapped(location, shard) as data:
            if hashlib.sha256(data).hexdigest() != shard.sha256:
                faults.append((None, "does not match its SHA-256 in the manifest"))
            # What webdataset should find: where each member is, and what its .json says.
            expected = {}
            for code, offset, size, frames, checksum, content, _ in rows.tolist():
                key = keys.format(code)
                try:
                    shape, has_nan = _check_member(
                        modality, codec, data[offset : offset + size], frames, checksum, content
                    )
                    with_nan += has_nan
                    shapes[shape] += 1
                    about = keys.describe(code) | {"frames": frames}
                    expected[key] = (slice(offset, offset + size), about)
                except DataError as error:
                    faults.append((key, str(error)))
            damaged = {key for key, _ in faults if key}
            faults += [
                f
                for f in _read_as_webdataset(modality.name, codec, data, expected)
                if f[0] not in damaged
            ]
    except DataError as error:
        faults.append((None, str(error)))
    return _ShardResult([Fault(shard.path, key, cause) for key, cause in faults], with_nan, shapes)


def _check_member(
    modality: Modality, codec: Codec, member: bytes, frames: int, checksum: int, content: int
) -> tuple[Shape, bool]:
    """Returns the shape of its frames, and whether it holds a NaN."""
    if crc32(member) != checksum:
        raise DataError(
            "does not match its checksum" if member else "lies past the end of the file"
        )
    video = modality.may_be_video and is_video(member)
    array = None if video else decode_array(modality, member, codec)
    if (found := count_frames(member) if array is None else len(array)) != frames:
        raise DataError(f"has {found} frames where the index says {frames}")
    # The array is a view of the whole .npy, so it need not be decompressed again.
    if content and crc32(member if array is None else array.base) != content:
        raise DataError("does not match its content checksum")
    if array is None:
        return video_frame_shape(member), False
    check_table(member, frames, array[0].nbytes)
    return array.shape[1:], array.dtype.kind in "fc" and bool(np.isnan(array).any())


def _read_as_webdataset(
    modality: str,
    codec: Codec,
    data: mmap.mmap,
    expected: dict[str, tuple[slice, dict[str, int | str]]],
) -> Iterator[tuple[str | None, str]]:
    from webdataset.tariterators import group_by_keys, tar_file_expander

    try:
        for sample in group_by_keys(tar_file_expander([{"url": "shard", "stream": data}])):
            key = unquote(sample.pop("__key__"))
            if key not in expected:
                yield key, "is in the tar but not in the index"
                continue
            place, about = expected.pop(key)
            member = data[place]
            found = {name: value for name, value in sample.items() if name[:2] != "__"}
            said = json.loads(found.pop("json", "{}"))
            said.pop("inputs", None)
            if (said, found) != (about, {field_name(modality, member, codec): member}):
                yield key, "differs between the tar and the index"
    except Exception as error:  # tarfile and webdataset raise many kinds
        yield None, f"cannot be read by webdataset: {type(error).__name__}"
    # tarfile takes a bad header for the end of the archive, so it shows as missing keys.
    yield from ((key, "is in the index, but webdataset does not find it") for key in expected)


@contextmanager
def _mapped(location: Location, shard: Shard) -> Iterator[mmap.mmap]:
    """The shard as a memory map, since a shard of videos may be gigabytes long."""
    with location.local_copy(shard.path) as path, ExitStack() as stack:
        with location.reaching(shard.path):
            file = stack.enter_context(path.open("rb"))
            data = stack.enter_context(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        yield data


def _coverage(store: Store, contents: Contents) -> Coverage:
    if store.keys is not GRID:
        return Coverage(sequences=contents.sequences, subjects=len(store.keys.subjects))
    subjects = [shard.number for shard in contents.shards]
    shares = grid_coverage(contents.sequences, subjects)
    return Coverage(sequences=contents.sequences, subjects=len(subjects), **shares)


def _with_details(
    coverage: Coverage, keys: KeySpace, rows: Rows, results: list[_ShardResult]
) -> Coverage:
    shapes = Counter[Shape]()
    for result in results:
        shapes.update(result.frame_shapes)
    details = {
        "sequences": len(rows),
        "subjects": len(distinct(rows["code"] // keys.cells)),
        "outdated": coverage.sequences - len(rows),
        "one_frame": int(np.count_nonzero(rows["frames"] == 1)),
        "with_nan": sum(result.with_nan for result in results),
        "frame_sizes": {format_shape(shape): count for shape, count in shapes.most_common()},
    }
    return coverage.model_copy(update=details)


def _count_unequal(indexes: list[Rows]) -> int:
    codes, frames = (np.concatenate([rows[n] for rows in indexes]) for n in ("code", "frames"))
    order = np.argsort(codes, kind="stable")
    codes, frames = codes[order], frames[order]
    return len(distinct(codes[1:][(np.diff(codes) == 0) & (np.diff(frames) != 0)]))


if __name__ == "__main__":
    from ccgr_data.cli import main

    main(["verify", *sys.argv[1:]])
