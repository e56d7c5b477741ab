"""Streams and events. Work runs at once, and vector clocks say what would be known to be done."""

import time
from collections import Counter
from functools import cache

import torch

from tests.cudasim.state import gpu_index, settings, thread

#: For each stream, the last tick that the host has waited for.
host_saw = Counter()


class Stream:
    def __init__(self, device=None, **_):
        self.device, self.saw = torch.device("cuda", gpu_index(device)), Counter()

    def tick(self):
        self.saw[self] += 1
        return self, self.saw[self]

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        self.saw |= event.saw

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        wait("synchronize", self)


class Event:
    def __init__(self, enable_timing=False, **_):
        self.saw = Counter()

    def record(self, stream=None):
        self.saw, self.time = (stream or current_stream()).saw.copy(), time.perf_counter()

    def synchronize(self):
        wait("Event.synchronize", self)

    def elapsed_time(self, end):
        if not (self.saw <= host_saw and end.saw <= host_saw):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (end.time - self.time)


_default_stream = cache(Stream)


def current_stream(device=None):
    chosen, index = thread.stream, gpu_index(device)
    return chosen if chosen and chosen.device.index == index else _default_stream(index)


def wait(cause, stream_or_event):
    host_saw.update(stream_or_event.saw - host_saw)
    if settings.sync_debug == "error":
        raise RuntimeError(f"called a synchronizing CUDA operation: {cause}")
