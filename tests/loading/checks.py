"""Comparing what loaders give."""

import threading
import time
import zlib
from itertools import islice

import torch


def digest(item):
    """A sample's or batch's keys, and a checksum of its tensors."""
    tensors = [value for _, value in sorted(item.items()) if isinstance(value, torch.Tensor)]
    return item["key"], zlib.crc32(b"".join(t.cpu().numpy().tobytes() for t in tensors))


def digests(items):
    return [digest(item) for item in items]


def take(stream, count):
    return digests(islice(stream, count))


def threads_end():
    """Whether the library's threads all end, given time to."""
    for _ in range(3000):
        if not any(thread.name == "ccgr" for thread in threading.enumerate()):
            return True
        time.sleep(0.01)
    return False


def keys(samples):
    return [sample["key"] for sample in samples]
