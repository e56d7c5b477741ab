"""Writing remote files, in ways that every object store supports."""

import posixpath
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, BinaryIO

from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

if TYPE_CHECKING:
    from s3fs import S3FileSystem


@contextmanager
def open_upload(fs: AbstractFileSystem, path: str) -> Iterator[BinaryIO]:
    """Write a remote file, and leave nothing behind if the block fails.

    A kill may leave part of the file. fsspec's `autocommit=False` would not prevent that: Azure's
    filesystem ignores it, and Hugging Face's refuses it. `Location.move` is the atomic step.
    """
    file = fs.open(path, "wb")
    try:
        yield file
        file.close()
    except BaseException:
        with suppress(Exception):
            _discard(fs, file, path)
        raise


def _discard(fs: AbstractFileSystem, file: BinaryIO, path: str) -> None:
    if isinstance(file, AbstractBufferedFile):
        file.closed = True  # or the garbage collector would close it, which uploads it
        file.discard()
    else:
        file.close()
        fs.rm_file(path)


def replace_on_s3(fs: "S3FileSystem", path: str, to: str) -> None:
    """S3 has no rename. A copy also appears in one step, and fails if its source has gone."""
    keys = {f"CopySource{k}": v for k, v in fs.s3_additional_kwargs.items() if "SSECustomer" in k}
    fs.cp_file(path, to, **keys)
    fs.rm_file(path)


def abort_uploads(fs: "S3FileSystem", root: str, is_ours: Callable[[str], bool]) -> None:
    """Drop the parts that killed uploads left under a root, which S3 goes on billing for."""
    bucket, folder, _ = fs.split_path(root)
    prefix = posixpath.join(folder, "")
    with suppress(OSError):  # it takes two more permissions, and no data depends on it
        for unfinished in fs.list_multipart_uploads(bucket):
            key, number = unfinished["Key"], unfinished["UploadId"]
            if key.startswith(prefix) and is_ours(key.removeprefix(prefix)):
                fs.call_s3("abort_multipart_upload", Bucket=bucket, Key=key, UploadId=number)
