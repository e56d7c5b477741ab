"""The most that one input may claim. All are far above what CCGR holds."""

from ccgr_data.errors import DataError

#: Frames in one sequence: 400 seconds of video, where CCGR's average is 110 frames.
MAX_FRAMES = 10_000
#: Bytes in one source file, one shard member or one decoded sequence.
MAX_BYTES = 2**30
#: Bytes in a manifest or an index. A full store's are about 0.7 MB and 15 MB.
MAX_METADATA_BYTES = 2**26


def check_limits(*, frames: int = 0, size: int = 0) -> None:
    """Call this before taking the memory."""
    if frames > MAX_FRAMES:
        raise DataError(f"claims {frames:,} frames; the limit is {MAX_FRAMES:,}")
    if size > MAX_BYTES:
        raise DataError(f"claims {size:,} bytes; the limit is {MAX_BYTES:,}")
