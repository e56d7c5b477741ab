"""Files with holes, and locks on their byte ranges, as each system has them."""

import errno
import os
import struct
import sys
from pathlib import Path

if sys.platform == "win32":
    import ctypes
    import msvcrt
    from ctypes import wintypes

    _FSCTL_SET_SPARSE = 0x900C4

    def allow_holes(descriptor: int) -> None:
        """Unless a file is marked, NTFS fills it with zeros up to each write."""
        handle, returned = wintypes.HANDLE(msvcrt.get_osfhandle(descriptor)), wintypes.DWORD()
        ctypes.windll.kernel32.DeviceIoControl(
            handle, _FSCTL_SET_SPARSE, None, 0, None, 0, ctypes.byref(returned), None
        )

    def size_on_disk(path: Path, stat: os.stat_result) -> int:
        high = wintypes.DWORD()
        low = ctypes.windll.kernel32.GetCompressedFileSizeW(str(path), ctypes.byref(high))
        return stat.st_size if low == -1 else (high.value << 32) + low % 2**32
else:

    def allow_holes(descriptor: int) -> None:
        """Every file may have them here."""

    def size_on_disk(path: Path, stat: os.stat_result) -> int:
        return stat.st_blocks * 512


def lock_range(descriptor: int, start: int, size: int, *, release: bool = False) -> bool:
    """False if someone else holds the bytes. Linux's OFD locks exclude threads too."""
    if sys.platform == "linux":
        import fcntl

        kind = fcntl.F_UNLCK if release else fcntl.F_WRLCK
        try:
            fcntl.fcntl(
                descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, 0, start, size, 0)
            )
        except OSError as error:
            return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True
