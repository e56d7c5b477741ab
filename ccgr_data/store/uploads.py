"""Remote files that appear whole or not at all."""

import posixpath
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, BinaryIO

from fsspec import AbstractFileSystem

if TYPE_CHECKING:
    from s3fs import S3FileSystem


@contextmanager
def upload(fs: AbstractFileSystem, path: str) -> Iterator[BinaryIO]:
    fs.makedirs(path.rpartition("/")[0], exist_ok=True)
    file = fs.open(path, "wb", autocommit=False)
    try:
        with file:
            yield file
    except BaseException:
        file.discard()
        raise
    file.commit()
    fs.invalidate_cache()


@contextmanager
def upload_to_s3(fs: "S3FileSystem", path: str) -> Iterator[BinaryIO]:
    """A file under one block is a single PUT. `autocommit=False` would make it three requests."""
    file = fs.open(path, "wb")
    try:
        yield file
        file.close()
    except BaseException:
        file.closed = True  # or the garbage collector would close it, and so publish it
        with suppress(OSError):
            file.discard()
        raise


def abort_uploads(fs: "S3FileSystem", root: str, is_ours: Callable[[str], bool]) -> None:
    """Drop the parts that killed uploads left under a root, which S3 goes on billing for."""
    bucket, folder, _ = fs.split_path(root)
    prefix = posixpath.join(folder, "")
    with suppress(OSError):  # it takes two more permissions, and no data depends on it
        for unfinished in fs.list_multipart_uploads(bucket):
            key, number = unfinished["Key"], unfinished["UploadId"]
            if key.startswith(prefix) and is_ours(key.removeprefix(prefix)):
                fs.call_s3("abort_multipart_upload", Bucket=bucket, Key=key, UploadId=number)
