"""Writing one shard. The same sequences always give the same bytes."""

import hashlib
import json
import re
import tarfile
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
from zlib_ng.zlib_ng import crc32

from ccgr_data.keys import KeySpace
from ccgr_data.modalities.base import Shape
from ccgr_data.store.format.codecs import Codec, Member
from ccgr_data.store.format.frame_shapes import format_shape
from ccgr_data.store.format.index import index_table
from ccgr_data.store.format.members import content_checksum, field_name

# WebDataset ends a key at its first dot, and skips names like __x__. Windows forbids the rest.
_UNSAFE = re.compile(r'^_|[.%\\:*?"<>|]')


class Encoded(NamedTuple):
    """A sequence that is ready to be written."""

    code: int
    frames: int
    frame_shape: Shape
    member: Member
    #: If known, this saves decoding the member. 0 means unknown, as in the index.
    content_checksum: int = 0
    #: Its row's value, for a sequence that is kept or copied from a store.
    state_checksum: int | None = None
    #: For a function's result, the state checksum of each input.
    inputs: tuple[int, ...] = ()


class Written(NamedTuple):
    table: pa.Table  #: the shard's part of the index
    size: int
    sha256: str


def tar_key(key: str) -> str:
    """A key as members' names spell it, with % escapes that `urllib.parse.unquote` undoes."""
    return _UNSAFE.sub(lambda found: f"%{ord(found[0]):02X}", key)


def sequence_json(keys: KeySpace, code: int, frames: int, inputs: Iterable[int] = ()) -> bytes:
    """The contents of a sequence's .json member."""
    fields = {**keys.describe(code), "frames": frames}
    return json.dumps(fields | ({"inputs": list(inputs)} if inputs else {})).encode()


def write_shard(
    file: BinaryIO, keys: KeySpace, modality: str, codec: Codec, sequences: Iterable[Encoded]
) -> Written:
    """Stream sequences, given in code order, into a tar."""
    digest = hashlib.sha256()
    position = 0

    def write(*parts: Member) -> None:
        nonlocal position
        for data in parts:
            file.write(data)
            digest.update(data)
            position += len(data)

    codes, rows = [], []
    for code, frames, shape, member, content, state, inputs in sequences:
        key, about = tar_key(keys.format(code)), sequence_json(keys, code, frames, inputs)
        lead = _header(f"{key}.json", about) + about + _padding(about)
        lead += _header(f"{key}.{field_name(modality, member, codec)}", member)
        content = content or content_checksum(member, codec)
        checksums = crc32(member), content, None if state == content else state
        place = position + len(lead), len(member)
        codes.append(code)
        rows.append((*place, frames, *checksums, format_shape(shape), inputs or None))
        write(lead, member, _padding(member))
    write(bytes(2 * tarfile.BLOCKSIZE))
    table = index_table(keys, np.array(codes, keys.dtype), rows)
    return Written(table, position, digest.hexdigest())


def _header(name: str, data: Member) -> bytes:
    header = tarfile.TarInfo(name)  # no time and no owner
    header.size = len(data)
    return header.tobuf(tarfile.PAX_FORMAT)  # which is plain ustar for a short ASCII name


def _padding(data: Member) -> bytes:
    return bytes(-len(data) % tarfile.BLOCKSIZE)
