"""Folders, zip files and plain tar files, behind one read-only interface."""

import os
import posixpath
import sqlite3
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from ccgr_data._runtime.files import AnyPath, user_path
from ccgr_data.errors import DataError, UsageError
from ccgr_data.sources.clutter import is_clutter
from ccgr_data.sources.faults import printable
from ccgr_data.store.io.location import without_secrets

#: Says whether to go into a folder, given its path inside the source.
Wanted = Callable[[str], bool]

# Zstandard needs Python 3.14.
_ZIP_METHODS = {
    getattr(zipfile, f"ZIP_{name}", None)
    for name in ("STORED", "DEFLATED", "BZIP2", "LZMA", "ZSTANDARD")
}


class SourceEntry(NamedTuple):
    """A file in a source."""

    name: str  #: its path inside the source, with `/`
    size: int = 0
    stamp: str = ""  #: changes when the file does
    place: int = 0  #: its position in an archive
    problem: str = ""  #: why it cannot be read


class Source:
    """A folder. Links are followed."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def entries(self, wanted: Wanted) -> Iterator[SourceEntry]:
        return self._walk("", wanted, (self.path,))

    def read(self, entry: SourceEntry) -> bytes:
        return (self.path / entry.name).read_bytes()

    def close(self) -> None: ...

    def path_of(self, name: str) -> str:
        """The whole path of a file or folder in the source, for messages."""
        return printable(f"{self.path}/{name}".rstrip("/"))

    def _walk(self, prefix: str, wanted: Wanted, links: tuple[Path, ...]) -> Iterator[SourceEntry]:
        try:
            with os.scandir(f"{self.path}/{prefix}") as listing:
                children = sorted(listing, key=lambda child: child.name)
        except OSError as error:
            yield SourceEntry(prefix.rstrip("/"), problem=f"cannot be listed: {error.strerror}")
            return
        for child in children:
            name = prefix + child.name
            try:
                if is_clutter(child.name):
                    yield SourceEntry(name)
                elif not child.is_dir():
                    stat = child.stat()
                    stamp = f"{stat.st_mtime_ns} {stat.st_ctime_ns}"
                    if child.is_file():
                        yield SourceEntry(name, stat.st_size, stamp)
                elif wanted(name) and not child.is_symlink():
                    yield from self._walk(f"{name}/", wanted, links)
                elif wanted(name):
                    target, here = Path(child).resolve(), Path(child).parent.resolve()
                    if not any(above.is_relative_to(target) for above in (*links, here)):  # a loop
                        yield from self._walk(f"{name}/", wanted, (*links, here))
            except OSError as error:
                yield SourceEntry(name, problem=f"cannot be read: {error.strerror}")


class SourceFile(NamedTuple):
    source: Source
    entry: SourceEntry


class _Zip(Source):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._archive = zipfile.ZipFile(path)
        if obstacle := self._obstacle():
            self.close()
            raise UsageError(
                f"{path} {obstacle}. Unpack it first (`7z x`), then ingest the folder."
            )

    def _obstacle(self) -> str | None:
        """Why the archive cannot be read, though it can be listed."""
        members = self._archive.infolist()
        if any(member.flag_bits & 1 for member in members):
            return "has a password"
        if any(member.compress_type not in _ZIP_METHODS for member in members):
            return "is compressed in a way that Python cannot read, such as Deflate64"
        elsewhere = any(member.volume or member.header_offset < 0 for member in members)
        if elsewhere or self.path.with_suffix(".z01").exists():
            return "is one part of a split zip"
        return None

    def entries(self, wanted: Wanted) -> Iterator[SourceEntry]:
        for place, member in enumerate(self._archive.infolist()):
            name = member.filename.replace("\\", "/")
            if not name.endswith("/"):
                yield SourceEntry(
                    posixpath.normpath(name), member.file_size, str(member.CRC), place
                )

    def read(self, entry: SourceEntry) -> bytes:
        try:
            with self._archive.open(self._archive.infolist()[entry.place]) as member:
                return member.read(entry.size + 1)
        except MemoryError:
            raise
        except Exception as error:  # each decompressor has its own kinds
            raise DataError(f"cannot be unpacked: {error}") from None

    def close(self) -> None:
        self._archive.close()


class _Tar(Source):
    def entries(self, wanted: Wanted) -> Iterator[SourceEntry]:
        try:
            yield from self._entries()
        except tarfile.TarError as error:
            raise DataError(f"{self.path} is damaged or cut short: {error}.") from None

    def read(self, entry: SourceEntry) -> bytes:
        with self.path.open("rb") as file:
            file.seek(entry.place)
            return file.read(entry.size)

    def _entries(self) -> Iterator[SourceEntry]:
        stat = self.path.stat()
        stamp = f"{stat.st_mtime_ns} {stat.st_ctime_ns}"
        # Links name other members, so those are remembered: on disk, as there may be millions.
        with tarfile.open(self.path, "r:") as archive, closing(sqlite3.connect("")) as seen:
            seen.execute("CREATE TABLE files (name PRIMARY KEY, size, place)")
            seen.execute("CREATE TABLE links (name PRIMARY KEY, target)")
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                name = posixpath.normpath(member.name)
                if member.islnk() or member.issym():
                    folder = posixpath.dirname(name) if member.issym() else ""
                    target = posixpath.normpath(posixpath.join(folder, member.linkname))
                    seen.execute("REPLACE INTO links VALUES (?, ?)", _encoded(name, target))
                elif member.issparse():
                    yield SourceEntry(name, problem="is a sparse member; unpack the archive first")
                elif member.isfile():
                    row = (*_encoded(name), member.size, member.offset_data)
                    seen.execute("REPLACE INTO files VALUES (?, ?, ?)", row)
            # tarfile takes a cut or a bad header for the end of the archive.
            ending = self.read(SourceEntry("", 2**20, place=archive.offset))
            if len(ending) < tarfile.BLOCKSIZE or any(ending):
                raise tarfile.ReadError(f"no valid header at byte {archive.offset:,}")
            for path, size, place in seen.execute(
                "SELECT * FROM files UNION ALL "
                "SELECT links.name, size, place FROM links LEFT JOIN files ON target = files.name"
            ):
                problem = "" if place else "is a link to no file in the archive; unpack it first"
                yield SourceEntry(os.fsdecode(path), size or 0, stamp, place or 0, problem)


def _encoded(*names: str) -> tuple[bytes, ...]:
    return tuple(map(os.fsencode, names))


def open_source(given: AnyPath) -> Source:
    path = user_path(given).resolve()
    if path.is_dir():
        return Source(path)
    if not path.is_file():
        raise UsageError(f"There is no folder or archive at {without_secrets(given)}.")
    with suppress(tarfile.TarError), tarfile.open(path, "r:"):
        return _Tar(path)
    with suppress(zipfile.BadZipFile, NotImplementedError, UnicodeError):
        return _Zip(path)
    raise UsageError(
        f"{path} is not a folder, a whole zip file or a plain tar file. Unpack it first "
        "(`tar -xf` for .tar.gz and .tar.xz; `7z x` for .7z, .rar and split archives), "
        "then ingest the folder."
    )
