"""Where a store lives: a folder or any fsspec URL."""

import copy
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import fsspec

from ccgr_data._runtime.files import AnyPath, atomic_write, replace_file
from ccgr_data._runtime.private import s3_filesystems
from ccgr_data._runtime.processes import PerProcess
from ccgr_data.errors import CCGRError, DataError, UsageError, is_in_user_code
from ccgr_data.store.uploads import open_upload, replace_on_s3
from ccgr_data.store.urls import local_path

CONNECTIONS = 128

_S3_OPTIONS = {"fixed_upload_size": True}  # Cloudflare R2 needs an upload's parts to be equal
_S3_CONFIG = {
    "max_pool_connections": CONNECTIONS,
    "retries": {"total_max_attempts": 3},
    "signature_version": "s3v4",
    "request_checksum_calculation": "when_required",  # Aliyun OSS rejects botocore's default
}
_SECRETS = re.compile(
    r"""(?<=://)[^/\s:]*:(?!\d+/)\S*@  # user and password, even one with an unescaped slash
      | (?<=://)[^/\s]*@
      | \?[^\s'"]+
      | Credential=\S+""",
    re.VERBOSE,
)


def without_secrets(text: object) -> str:
    """Drop passwords and query strings, where signatures go, from any URLs in the text."""
    return _SECRETS.sub("", str(text))


class ForbiddenError(DataError):
    """Access was denied. Without permission to list, S3 also answers so for a missing file."""


class Location:
    """A root under which files are named with `/`. `str()` of it never shows credentials."""

    def __init__(
        self,
        url: AnyPath,
        storage_options: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> None:
        self._url = os.fspath(url)
        self._options = dict(storage_options or {})
        self.is_s3 = self._url.startswith(("s3://", "s3a://"))
        #: The folder, if the root is on this machine.
        self.folder = path.resolve() if (path := local_path(self._url)) else None
        self._guard: Callable[[], None] | None = None
        self._name = name or str(self.folder or without_secrets(self._url))
        self._connection = PerProcess(self._connect)

    def __str__(self) -> str:
        return self._name

    def is_same(self, other: "Location") -> bool:
        return (self.folder or (self._url.rstrip("/"), self._options)) == (
            other.folder or (other._url.rstrip("/"), other._options)
        )

    @property
    def fs(self) -> fsspec.AbstractFileSystem:
        return self._connection.get()[0]

    def path(self, name: str) -> str:
        """The name by which `fs` knows a file."""
        root = self._connection.get()[1]
        root, mark, query = root.partition("?") if "://" in root else (root, "", "")
        return f"{root.rstrip('/')}/{name}{mark}{query}" if root else name

    @contextmanager
    def reaching(self, name: str) -> Iterator[str]:
        """Yield a file's path, and turn any filesystem's errors into ours."""
        try:
            yield self.path(name)
        except Exception as error:
            if isinstance(error, CCGRError) or is_in_user_code(error):
                raise
            cause = f"{type(error).__name__}: {without_secrets(error)}"
            kind = ForbiddenError if isinstance(error, PermissionError) else DataError
            raise kind(f"Cannot use {self}/{name}: {cause}") from None

    def sizes(self, folder: str) -> dict[str, int]:
        """The size of each entry of a folder, by its name under the root. Empty if it is absent."""
        with self.reaching(folder) as path, suppress(FileNotFoundError):
            self.fs.invalidate_cache()
            prefix = f"{folder}/" if folder else ""
            entries = self.fs.ls(path, detail=True)
            return {
                prefix + name: entry["size"]
                for entry in entries
                if (name := entry["name"].rpartition("/")[2])  # S3 consoles add a nameless marker
            }
        return {}

    def size(self, name: str) -> int | None:
        with self.reaching(name) as path, suppress(FileNotFoundError):
            self.fs.invalidate_cache()
            return self.fs.size(path)
        return None

    @contextmanager
    def local_copy(self, name: str) -> Iterator[Path]:
        """The file on this machine's disk, downloaded if need be, until the block ends."""
        if self.folder:
            yield self.folder / name
            return
        with tempfile.TemporaryDirectory() as scratch:
            with self.reaching(name) as path:
                self.fs.get_file(path, f"{scratch}/copy")
            yield Path(scratch, "copy")

    def read(self, name: str) -> bytes | None:
        """A small file as it is now, past any cache of listings. None if it is absent."""
        with self.reaching(name) as path, suppress(FileNotFoundError):
            self.fs.invalidate_cache()
            return self.fs.cat_file(path)
        return None

    def sha256(self, name: str) -> str | None:
        """None if the file is absent."""
        digest = hashlib.sha256()
        with self.reaching(name) as path, suppress(FileNotFoundError):
            with self.fs.open(path, "rb") as file:
                while block := file.read(2**20):
                    digest.update(block)
            return digest.hexdigest()
        return None

    def guarded(self, guard: Callable[[], None]) -> "Location":
        """The same remote root, where `guard` is called just before each change, and may raise."""
        guarded = copy.copy(self)
        guarded._guard = guard
        return guarded

    @contextmanager
    def writing(self, name: str) -> Iterator[BinaryIO]:
        """A file that is kept only if the block succeeds."""
        with self.reaching(name) as path:
            if self.folder:  # whoever locks a store cleans all its folders at once
                writer = atomic_write(self.folder / name, clean_folder=False)
            else:
                if not self.is_s3:
                    self.fs.makedirs(path.rpartition("/")[0], exist_ok=True)
                writer = open_upload(self.fs, path)
            with writer as file:
                yield file
                self._before_change()

    def write(self, name: str, data: bytes) -> None:
        with self.writing(name) as file:
            file.write(data)

    def copy(self, name: str, to: str) -> None:
        with self.local_copy(name) as path, path.open("rb") as original, self.writing(to) as file:
            shutil.copyfileobj(original, file)

    def move(self, name: str, to: str) -> None:
        """Replace `to` in one step, so that it is never missing or half written.

        The server itself reads `name`, so a delayed request fails once `name` has been removed.
        """
        with self.reaching(name) as path:
            self._before_change()
            if self.folder:
                replace_file(self.folder / name, self.folder / to)
            elif self.is_s3:
                replace_on_s3(self.fs, path, self.path(to))
            else:
                self.fs.mv(path, self.path(to))

    def remove(self, name: str) -> None:
        with self.reaching(name) as path, suppress(FileNotFoundError):
            self._before_change()
            self.fs.rm_file(path)

    def _before_change(self) -> None:
        if self._guard:
            self._guard()

    def _connect(self) -> tuple[fsspec.AbstractFileSystem, str]:
        if self.folder:
            return fsspec.filesystem("file"), self.folder.as_posix()
        options = self._options
        if self.is_s3:
            options = _S3_OPTIONS | fsspec.config.conf.get("s3", {}) | options
            config = _S3_CONFIG | options.get("config_kwargs", {})
            options |= {"config_kwargs": config, "use_listings_cache": False}
        try:
            return fsspec.core.url_to_fs(self._url, **options)
        except Exception as error:
            raise UsageError(f"Cannot open {self}: {without_secrets(error)}") from None


_at_last_fork: list[object] = []


def _keep_s3_clients() -> None:
    """fsspec drops its instances in a child, and their finalisers close the parent's sockets."""
    _at_last_fork[:] = s3_filesystems()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_keep_s3_clients)
