"""Where a store lives: a folder or any fsspec URL."""

import copy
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
from ccgr_data.errors import CCGRError, DataError, UsageError
from ccgr_data.store.uploads import upload, upload_to_s3
from ccgr_data.store.urls import local_path

CONNECTIONS = 128

_S3_CONFIG = {"max_pool_connections": CONNECTIONS, "retries": {"total_max_attempts": 3}}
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
    """A refused request. To those who may not list a root, S3 says so of a missing file too."""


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
        except CCGRError:
            raise
        except Exception as error:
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
            return self.fs.size(path)
        return None

    @contextmanager
    def local_copy(self, name: str) -> Iterator[Path]:
        """A file on this machine's disk, for the length of the block."""
        if self.folder:
            yield self.folder / name
            return
        with tempfile.TemporaryDirectory() as scratch:
            with self.reaching(name) as path:
                self.fs.get_file(path, f"{scratch}/copy")
            yield Path(scratch, "copy")

    def guarded(self, guard: Callable[[], None]) -> "Location":
        """The same remote root, where `guard` is called just before each change, and may raise."""
        guarded = copy.copy(self)
        guarded._guard = guard
        return guarded

    @contextmanager
    def writing(self, name: str) -> Iterator[BinaryIO]:
        """A file that appears, whole, only when the block succeeds."""
        with self.reaching(name) as path:
            if self.folder:
                writer = atomic_write(self.folder / name)
            else:
                writer = (upload_to_s3 if self.is_s3 else upload)(self.fs, path)
            with writer as file:
                yield file
                self._before_change()

    def write(self, name: str, data: bytes) -> None:
        with self.writing(name) as file:
            file.write(data)

    def copy(self, name: str, to: str) -> None:
        with self.reaching(name) as path:
            if self.folder:
                with (self.folder / name).open("rb") as original, self.writing(to) as file:
                    shutil.copyfileobj(original, file)
            else:
                self._before_change()
                self.fs.cp_file(path, self.path(to))

    def move(self, name: str, to: str) -> None:
        """Replace a file in one step, so that it is never missing or half written."""
        if self.folder:
            with self.reaching(name):
                replace_file(self.folder / name, self.folder / to)
        else:
            self.copy(name, to)
            self.remove(name)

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
            options = fsspec.config.conf.get("s3", {}) | options
            config = _S3_CONFIG | {"signature_version": "s3v4"} | options.get("config_kwargs", {})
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
