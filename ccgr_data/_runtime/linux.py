"""A system call of Linux. Conda builds Python for old systems, so its `os` lacks it."""

import ctypes
import errno
import os
import sys
from functools import cache

_RWF_NOWAIT = 8


def read_without_waiting(descriptor: int, buffer: memoryview, offset: int) -> int:
    """Read as much as is in memory, or raise BlockingIOError if none of it is.

    Network filesystems, sandboxes and other systems cannot tell, and raise another OSError.
    """
    if hasattr(os, "RWF_NOWAIT"):  # the same call, with less to do under the GIL
        return os.preadv(descriptor, [buffer], offset, _RWF_NOWAIT)
    address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
    iovec = (ctypes.c_size_t * 2)(address, len(buffer))
    return _call("preadv2", descriptor, iovec, 1, ctypes.c_int64(offset), _RWF_NOWAIT)


def _call(name: str, *arguments: object) -> int:
    function = getattr(_libc(), name, None) if sys.platform == "linux" else None
    if function and (result := function(*arguments)) >= 0:
        return int(result)
    number = ctypes.get_errno() if function else errno.ENOSYS
    raise OSError(number, os.strerror(number))


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)
