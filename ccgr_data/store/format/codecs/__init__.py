"""The ways that an array may be compressed. Each is declared in one file."""

from ccgr_data.store.format.codecs.base import Codec
from ccgr_data.store.format.codecs.lz4 import LZ4
from ccgr_data.store.format.codecs.zstd import Zstd
from ccgr_data.store.format.packed import Member

#: Every codec by the name that manifests record.
CODECS: dict[str, Codec] = {codec.name: codec for codec in (Zstd(), LZ4())}

__all__ = ["CODECS", "Codec", "Member"]
