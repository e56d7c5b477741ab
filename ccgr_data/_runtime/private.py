"""Every private name of another library that we use, with the versions that need it."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from fsspec.asyn import AsyncFileSystem


def before_threads_are_joined(call: Callable[[], object]) -> None:
    """Python 3.9 and later join a pool's threads at exit before they run `atexit` handlers."""
    threading._register_atexit(call)  # type: ignore[attr-defined]


def shared_storage(size: int) -> "torch.UntypedStorage":
    """Bytes in shared memory. In torch 2.6 to 2.13, the public `share_memory_` makes a copy."""
    import torch

    return torch.UntypedStorage._new_shared(size)


def storage_on_file(descriptor: int, size: int) -> "torch.UntypedStorage":
    """Shared memory on a copy of this descriptor. torch 2.6 to 2.13 receive tensors this way."""
    import torch

    return torch.UntypedStorage._new_shared_fd_cpu(descriptor, size)  # type: ignore[attr-defined]


def s3_filesystems() -> list[object]:
    """The instances that s3fs keeps for reuse. fsspec 2025.5 to 2026.9 cannot list them."""
    s3fs = sys.modules.get("s3fs")
    return list(s3fs.S3FileSystem._cache.values()) if s3fs else []


async def read_range(fs: "AsyncFileSystem", path: str, start: int, stop: int) -> bytes:
    """Every version of fsspec names a method's coroutine with an underscore."""
    return await fs._cat_file(path, start=start, end=stop)


async def signed_url(fs: "AsyncFileSystem", path: str, lifetime: int) -> str:
    """The coroutine of s3fs's `url`, in every version."""
    return await fs._url(path, expires=lifetime)


def gloo_backend(group: object) -> object:
    """A process group's gloo part. torch 2.6 to 2.13 have no public way to reach it."""
    import torch

    return group._get_backend(torch.device("cpu"))  # type: ignore[attr-defined]


@contextmanager
def collective_timeout(timeout: timedelta) -> Iterator[None]:
    """The default process group's timeout, for the block. torch 2.6 to 2.13 keep it private."""
    import torch.distributed as dist

    group: Any = dist.group.WORLD
    backends = [group._get_backend(device) for device in group._device_types]
    before = [(b, b.options._timeout) for b in backends if hasattr(b, "_set_default_timeout")]
    for backend, _ in before:
        backend._set_default_timeout(timeout)
    try:
        yield
    finally:
        for backend, earlier in before:
            backend._set_default_timeout(earlier)
