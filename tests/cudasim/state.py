"""The simulator's settings, and what each thread is doing."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import torch

GPUS = 2
#: With `shapes_only`, operators allocate their results and compute nothing.
settings = SimpleNamespace(sync_debug="default", memory_fraction=1.0, shapes_only=False)


class _Thread(threading.local):
    gpu = 0  # the current device
    stream = None  # None is the default stream
    ambient = None  # where the running call's C++ puts the tensors that it makes for itself
    moving = False  # inside a transfer, whose operators are not checked


thread = _Thread()


@contextmanager
def thread_state(**values):
    before = {name: getattr(thread, name) for name in values}
    vars(thread).update(values)
    try:
        yield
    finally:
        vars(thread).update(before)


def gpu_index(device):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return thread.gpu if index is None else index


def device_of(gpu):
    return torch.device("cpu") if gpu is None else torch.device("cuda", gpu)


def gpu_named(device):
    if torch.device("cuda" if isinstance(device, int) else device).type != "cuda":
        return None
    if gpu_index(device) >= GPUS:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return gpu_index(device)
