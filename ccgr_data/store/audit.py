"""Checking one shard against the manifest, the index and webdataset's own reader."""

import hashlib
import json
import mmap
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from ccgr_data.catalog.keys import format_key
from ccgr_data.errors import DataError
from ccgr_data.modalities import Modality
from ccgr_data.modalities.base import Shape
from ccgr_data.store.format.codecs import Codec
from ccgr_data.store.format.codecs.lz4_blocks import check_table
from ccgr_data.store.format.index import Rows
from ccgr_data.store.format.manifest import Shard
from ccgr_data.store.format.members import (
    content_checksum,
    declaration,
    decode_array,
    field_name,
    is_video,
)
from ccgr_data.store.format.shards import describe
from ccgr_data.store.format.video import count_frames, video_frame_shape
from ccgr_data.store.io.location import Location


@dataclass(frozen=True)
class Fault:
    file: str
    key: str | None
    cause: str


class Audit(NamedTuple):
    faults: list[Fault]
    with_nan: int
    frame_shapes: Counter[Shape]


def prepare_worker() -> None:
    """webdataset imports torch if it can. That takes seconds, and its reader does not need it."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def audit_shard(
    location: Location, modality: Modality | str, codec: Codec, shard: Shard, rows: Rows
) -> Audit:
    """Decode every member that the index names, and see that the tar holds those and no others."""
    modality = declaration(modality)
    faults: list[tuple[str | None, str]] = []
    with_nan, shapes = 0, Counter[Shape]()
    try:
        with _mapped(location, shard) as data:
            if hashlib.sha256(data).hexdigest() != shard.sha256:
                faults.append((None, "does not match its SHA-256 in the manifest"))
            # What webdataset should find: where each member is, and what its .json says.
            expected = {}
            for code, offset, size, frames, checksum, content, _ in rows.tolist():
                key = format_key(code)
                try:
                    shape, has_nan = _check_member(
                        modality, codec, data[offset : offset + size], frames, checksum, content
                    )
                    with_nan += has_nan
                    shapes[shape] += 1
                    expected[key] = (slice(offset, offset + size), describe(code, frames))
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
    return Audit([Fault(shard.path, key, cause) for key, cause in faults], with_nan, shapes)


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
    if content and content_checksum(member, codec) != content:
        raise DataError("does not match its content checksum")
    if array is None:
        return video_frame_shape(member), False
    check_table(member, frames, array[0].nbytes)
    return array.shape[1:], array.dtype.kind == "f" and bool(np.isnan(array).any())


def _read_as_webdataset(
    modality: str,
    codec: Codec,
    data: mmap.mmap,
    expected: dict[str, tuple[slice, dict[str, int | str]]],
) -> Iterator[tuple[str | None, str]]:
    from webdataset.tariterators import group_by_keys, tar_file_expander

    try:
        for sample in group_by_keys(tar_file_expander([{"url": "shard", "stream": data}])):
            key = sample.pop("__key__")
            if key not in expected:
                yield key, "is in the tar but not in the index"
                continue
            place, about = expected.pop(key)
            member = data[place]
            wanted = {
                "json": json.dumps(about).encode(),
                field_name(modality, member, codec): member,
            }
            if {name: value for name, value in sample.items() if name[:2] != "__"} != wanted:
                yield key, "differs between the tar and the index"
    except Exception as error:  # tarfile and webdataset raise many kinds
        yield None, f"cannot be read by webdataset: {type(error).__name__}"
    # tarfile takes a bad header for the end of the archive, so only this shows one.
    yield from ((key, "is in the index, but webdataset does not find it") for key in expected)


@contextmanager
def _mapped(location: Location, shard: Shard) -> Iterator[mmap.mmap]:
    """The shard as a memory map, since one of video is gigabytes long."""
    with location.local_copy(shard.path) as path, ExitStack() as stack:
        with location.reaching(shard.path):
            file = stack.enter_context(path.open("rb"))
            data = stack.enter_context(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        yield data
