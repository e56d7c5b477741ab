"""The names of a store's files, chosen so that a late write or delete cannot harm the store.

Each shard, and each modality's index, has a slot in the manifest. A new file for a slot
is named `<slot>-<base>-<random>`, where `base` identifies the file that it would replace.

- The random part means that no name is written twice, so a late upload overwrites nothing.
- A file may enter the manifest only while its base is in the slot. Once the slot has moved on, the
  file can never be named, so deleting it is safe however late the request arrives.

In a folder, the holder of the lock then renames shards to plain `0001.tar`. That is safe because a
file lock lasts as long as its process, and a rename cannot arrive late.
"""

import hashlib
import re
import secrets

from ccgr_data.store import Location
from ccgr_data.store.format.manifest import Contents, File

#: The folder for all that writers keep and readers ignore.
JOURNAL = ".ingest"
#: The ending of a new shard in a folder, which a glob for `*.tar` must not find yet.
STAGED = ".staged"

#: The shards and indexes of every format.
DATA_FILE = re.compile(
    r"(?P<modality>[a-z][0-9a-z_]*)/(?P<slot>\d{4,7}|index)"
    r"(?:-(?P<base>[0-9a-f]{8})-[0-9a-f]{8}|-[0-9a-f]{16})?\.(?:tar|staged|parquet)"
)


def new_shard_path(location: Location, modality: str, number: int, old: File | None) -> str:
    return _new_name(modality, f"{number:04d}", old) + (STAGED if location.folder else ".tar")


def new_index_path(location: Location, modality: str, sha256: str, old: File | None) -> str:
    if location.folder:
        return f"{modality}/index-{sha256[:16]}.parquet"
    return f"{_new_name(modality, 'index', old)}.parquet"


def plain_shard_path(modality: str, number: int) -> str:
    return f"{modality}/{number:04d}.tar"


def may_replace(path: str, old: File | None) -> bool:
    """Whether the file at `path` was written for the slot that now holds `old`."""
    match = DATA_FILE.fullmatch(path)
    return match is not None and match["base"] == _base(old)


def slots(contents: Contents) -> dict[str, File]:
    return {"index": contents.index} | {f"{shard.number:04d}": shard for shard in contents.shards}


def is_obsolete(path: str, current: dict[str, File]) -> bool:
    """Whether a file is ours, and no manifest from the one with these slots onwards can name it."""
    if (match := DATA_FILE.fullmatch(path)) is None:
        return False
    named = current.get(match["slot"])
    if named is None and match["base"] is None:
        return False  # the manifest may be an old backup, and this the only copy of the shard
    return not (named and named.path == path) and not may_replace(path, named)


def _new_name(modality: str, slot: str, old: File | None) -> str:
    return f"{modality}/{slot}-{_base(old)}-{secrets.token_hex(4)}"


def _base(old: File | None) -> str:
    if old is None:
        return "0" * 8
    return hashlib.sha256(f"{old.path} {old.sha256}".encode()).hexdigest()[:8]
