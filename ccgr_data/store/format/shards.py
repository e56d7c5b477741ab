"""Writing one shard. The same sequences always give the same bytes."""

import hashlib
import json
import tarfile
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from ccgr_data.catalog import VIEWS, WALKS
from ccgr_data.catalog.keys import format_key, unpack
from ccgr_data.modalities.base import Shape
from ccgr_data.store.format.codecs import Codec, Member
from ccgr_data.store.format.index import ROW, Rows
from ccgr_data.store.format.members import content_checksum, field_name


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


class Written(NamedTuple):
    rows: Rows
    frame_shapes: list[Shape]
    size: int
    sha256: str


def sequence_json(code: int, frames: int) -> dict[str, int | str]:
    """The contents of a sequence's .json member."""
    subject, walk, view = unpack(code)
    return {
        "subject": subject,
        "covariate": WALKS[walk].covariate,
        "walk": WALKS[walk].name,
        "view": VIEWS[view].name,
        "frames": frames,
    }


def write_shard(
    file: BinaryIO, modality: str, codec: Codec, sequences: Iterable[Encoded]
) -> Written:
    """Stream sequences, given in code order, into a tar. Returns their index rows."""
    digest = hashlib.sha256()
    position = 0

    def write(*parts: Member) -> None:
        nonlocal position
        for data in parts:
            file.write(data)
            digest.update(data)
            position += len(data)

    rows, shapes = [], []
    for code, frames, shape, member, content, state in sequences:
        key, about = format_key(code), json.dumps(sequence_json(code, frames)).encode()
        lead = _header(f"{key}.json", about) + about + _padding(about)
        lead += _header(f"{key}.{field_name(modality, member, codec)}", member)
        content = content or content_checksum(member, codec)
        checksums = crc32(member), content, content if state is None else state
        rows.append((code, position + len(lead), len(member), frames, *checksums))
        shapes.append(shape)
        write(lead, member, _padding(member))
    write(bytes(2 * tarfile.BLOCKSIZE))
    return Written(np.array(rows, ROW), shapes, position, digest.hexdigest())


def _header(name: str, data: Member) -> bytes:
    header = tarfile.TarInfo(name)  # no time and no owner
    header.size = len(data)
    return header.tobuf(tarfile.USTAR_FORMAT)


def _padding(data: Member) -> bytes:
    return bytes(-len(data) % tarfile.BLOCKSIZE)
