"""Where a tensor is, who may touch it, and how much the GPU holds."""

import weakref
from collections import Counter

import torch
from torch import Tensor

from tests.cudasim.state import settings, thread_state
from tests.cudasim.streams import current_stream, host_saw, wait

CAPACITY = 24 * 2**30
#: The bytes of tensors on the GPUs: "live" now, and at their "peak".
held = Counter()


class Note:
    gpu, pinned = None, False
    written = read = None  # the (stream, tick) of the last queued write, or read of pinned memory


ON_HOST = Note()


def storage_of(tensor):
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def note_of(tensor):
    return getattr(storage_of(tensor), "note", ON_HOST)


def place(tensor, gpu, pinned=False):
    storage = storage_of(tensor) if isinstance(tensor, Tensor) else tensor
    if not hasattr(storage, "note") and (pinned or gpu is not None):
        if gpu is not None:
            _allocate(storage)
        storage.note = note = Note()
        note.gpu, note.pinned = gpu, pinned
        note.streams = {current_stream(gpu)}  # those that the allocator knows to use it
    return tensor


def _allocate(storage):
    size = storage.nbytes()
    if held["live"] + size > CAPACITY * settings.memory_fraction:
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
    held["live"] += size
    held["peak"] = max(held["peak"], held["live"])
    weakref.finalize(storage, held.subtract, {"live": size})


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    items = value.values() if isinstance(value, dict) else value
    is_nested = isinstance(value, list | tuple | dict)
    return [tensor for item in items for tensor in tensors_in(item)] if is_nested else []


def use(tensor, *, writing=False):
    """Check that the host, or the current stream, may touch this tensor now."""
    note = note_of(tensor)
    if note.gpu is None:
        for pending in (note.written, writing and note.read):
            if pending and host_saw[pending[0]] < pending[1]:
                raise RuntimeError("Race: the host uses pinned memory during a non-blocking copy.")
        return
    stream = current_stream(note.gpu)
    if (
        note.written
        and max(stream.saw[note.written[0]], host_saw[note.written[0]]) < note.written[1]
    ):
        raise RuntimeError(
            "Race: a stream uses a tensor without waiting for the one that wrote it."
        )
    if stream not in note.streams:
        raise RuntimeError("Race: a tensor is used on another stream without record_stream.")
    if writing:
        note.written = stream.tick()


def transfer(result, source, non_blocking):
    """The rules of a copy between the host and a GPU, or between two GPUs."""
    to, origin = note_of(result), note_of(source)
    stream = current_stream(origin.gpu if to.gpu is None else to.gpu)
    use(source)
    use(result, writing=True)
    if None not in (to.gpu, origin.gpu):
        return
    if not (non_blocking and (to.pinned or origin.pinned)):
        wait("download" if to.gpu is None else "blocking or pageable upload", stream)
    elif origin.pinned:
        origin.read = stream.tick()
    else:
        to.written = stream.tick()


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, gpu, non_blocking):
        context.home = note_of(tensor).gpu
        with thread_state(moving=True):
            result = place(tensor.clone(), gpu, pinned=gpu is None and non_blocking)
        transfer(result, tensor, non_blocking)
        return result

    @staticmethod
    def backward(context, gradient):
        return _Move.apply(gradient, context.home, False), None, None


def moved(tensor, gpu, non_blocking=False):
    if note_of(tensor).gpu == gpu:
        return tensor
    with torch._C.DisableTorchFunction():
        if isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
            return place(torch.empty(0, dtype=tensor.dtype), gpu)
        return _Move.apply(tensor, gpu, non_blocking)
