"""Where a store lives: a folder or any fsspec URL."""

import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import fsspec

from ccgr_data._runtime.files import atomic_write, user_path
from ccgr_data._runtime.processes import PerProcess
from ccgr_data.errors import CCGRError, DataError, UsageError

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


class Location:
    """A root under which files are named with `/`. `str()` of it never shows credentials."""

    def __init__(
        self,
        url: str | os.PathLike[str],
        storage_options: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> None:
        self._url = os.fspath(url)
        self._options = dict(storage_options or {})
        self.is_s3 = self._url.startswith(("s3://", "s3a://"))
        #: The folder, if the root is on this machine.
        self.folder: Path | None = None
        if "://" not in self._url or self._url.startswith("file://"):
            self.folder = user_path(self._url.removeprefix("file://")).resolve()
        self._name = name or str(self.folder or without_secrets(self._url))
        self._connection = PerProcess(self._connect)

    def __str__(self) -> str:
        return self._name

    @property
    def fs(self) -> Any:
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
            raise DataError(f"Cannot use {self}/{name}: {cause}") from None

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
    def writing(self, name: str) -> Iterator[BinaryIO]:
        """A file that appears, whole, only when the block succeeds."""
        with self.reaching(name) as path:
            if self.folder:
                with atomic_write(self.folder / name) as local:
                    yield local
                return
            file = self.fs.open(path, "wb", autocommit=False)
            try:
                with file:
                    yield file
            except BaseException:
                file.discard()
                raise
            file.commit()
            self.fs.invalidate_cache()

    def write(self, name: str, data: bytes) -> None:
        with self.writing(name) as file:
            file.write(data)

    def copy(self, name: str, to: str) -> None:
        with self.reaching(name) as path:
            if self.folder:
                with (self.folder / name).open("rb") as original, self.writing(to) as copy:
                    shutil.copyfileobj(original, copy)
            else:
                self.fs.cp_file(path, self.path(to))

    def move(self, name: str, to: str) -> None:
        """Replace a file in one step, so that it is never missing or half written."""
        if self.folder:
            with self.reaching(name):
                (self.folder / name).replace(self.folder / to)
        else:
            self.copy(name, to)
            self.remove(name)

    def remove(self, name: str) -> None:
        with self.reaching(name) as path, suppress(FileNotFoundError):
            self.fs.rm_file(path)

    def _connect(self) -> tuple[Any, str]:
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


_at_last_fork: list[Any] = []


def _keep_s3_clients() -> None:
    """fsspec drops its instances in a child, and their finalisers close the parent's sockets."""
    if s3fs := sys.modules.get("s3fs"):
        _at_last_fork[:] = s3fs.S3FileSystem._cache.values()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_keep_s3_clients)
