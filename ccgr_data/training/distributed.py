"""What the ranks of a job do together between steps. With one rank, these do nothing extra."""

import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from ccgr_data._runtime.devices import Device, compute_device
from ccgr_data._runtime.progress import stderr
from ccgr_data._runtime.ranks import current_rank, process_group
from ccgr_data.errors import CCGRError

T = TypeVar("T")

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


@contextmanager
def working_on(name: Device) -> Iterator[torch.device]:
    """This rank's device, with the other ranks joined. By default CUDA, if there is a GPU."""
    device = compute_device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"):
        yield device


def print_on_rank0(message: str) -> None:
    if current_rank().rank == 0:
        stderr.print(message)


def on_first_rank(work: Callable[[], T]) -> T:
    """Do `work` on rank 0 alone. Every rank gets its result, or its expected error."""
    rank, world_size = current_rank()
    if world_size == 1:
        return work()
    outcome: list[Any] = [None]
    if rank == 0:
        try:
            outcome = [work()]
        except (CCGRError, OSError) as error:
            outcome = [error]
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]


def share_buffers(model: nn.Module) -> None:
    """Give every rank's copy of the model the buffers of rank 0, which are the ones it saves."""
    buffers = on_first_rank(lambda: {name: buffer.cpu() for name, buffer in model.named_buffers()})
    for name, buffer in model.named_buffers():
        buffer.data = buffers[name].to(buffer.device)


def in_rank_order(items: Iterable[T], scratch: Path) -> Iterator[T]:
    """On rank 0, yields its own items, then rank 1's, and so on. Elsewhere, yields nothing.

    All ranks make their items at once. Until their turn, the items wait on disk in `scratch`.
    """
    rank, world_size = current_rank()
    if rank == 0:
        yield from items
        for sender in range(1, world_size):
            while (item := _receive(sender)) is not None:
                yield item
        return
    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=scratch) as spool:
        for item in items:
            pickle.dump(item, spool)
        size = spool.tell()
        spool.seek(0)
        while spool.tell() < size:
            dist.send_object_list([pickle.load(spool)], 0)
    dist.send_object_list([None], 0)


def _receive(sender: int) -> Any:
    message = [None]
    dist.recv_object_list(message, sender)
    return message[0]
