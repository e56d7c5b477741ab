"""What the ranks of a training job do together. With one rank, these do nothing extra."""

import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ccgr_data._runtime.progress import stderr
from ccgr_data._runtime.ranks import current_rank
from ccgr_data.errors import CCGRError

T = TypeVar("T")


def whole_batch(local: Tensor) -> Tensor:
    """Every rank's rows, in rank order, for a loss that compares samples with each other.

    Each rank then computes the same loss but holds only its own rows' share of the gradient.
    DistributedDataParallel averages where these shares should add up, so they are scaled here.
    """
    rank, world_size = current_rank()
    if world_size == 1:
        return local
    fixed = local.detach().contiguous()
    shares = [torch.empty_like(fixed) for _ in range(world_size)]
    dist.all_gather(shares, fixed)
    if local.requires_grad:
        shares[rank] = fixed + world_size * (local - fixed)
    return torch.cat(shares)


def share_buffers(model: nn.Module) -> None:
    """Give every rank the first one's BatchNorm statistics, which are those that are saved."""
    if current_rank().world_size > 1:
        for buffer in model.buffers():
            dist.broadcast(buffer, 0)


def on_any_rank() -> Callable[[bool], bool]:
    """A function that says whether its argument is true on any rank. It never waits for a GPU."""
    if current_rank().world_size == 1:
        return bool
    group = None if "gloo" in dist.get_backend_config() else dist.new_group(backend="gloo")

    def agree(own: bool) -> bool:
        flag = torch.tensor(int(own))
        dist.all_reduce(flag, group=group)
        return bool(flag)

    return agree


def say(message: str) -> None:
    """Tell the user once, however many ranks there are."""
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


def in_rank_order(items: Iterable[T], scratch: Path) -> Iterator[T]:
    """On rank 0, yields its own items, then rank 1's, and so on. Elsewhere, yields nothing.

    All ranks make their items at once. Until their turn, these wait on disk in `scratch`.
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
