"""This process's place among the ranks of a job."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from itertools import count
from typing import Any, NamedTuple, TypeVar

from ccgr_data._runtime.private import gloo_backend

T = TypeVar("T")

# Ranks may finish their shares hours apart; torchrun ends the job when one dies.
LONGEST_WAIT = timedelta(days=1)
_joins = count()


class Rank(NamedTuple):
    rank: int
    world_size: int

    def gather(self, value: T) -> list[T]:
        """Every rank's value. `ALONE` waits for no other, even inside a process group."""
        return gather(value) if self.world_size > 1 else [value]


ALONE = Rank(0, 1)


def _distributed() -> Any:
    """torch.distributed if it has a process group, else None. Never imports torch."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def current_rank() -> Rank:
    """From the process group if there is one, else from torchrun's variables, else rank 0 of 1."""
    if dist := _distributed():
        return Rank(dist.get_rank(), dist.get_world_size())
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return Rank(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    return ALONE


def started_by_slurm() -> bool:
    """Whether this rank is a Slurm task itself, and not started by torchrun inside a task."""
    return "SLURM_LOCALID" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ


@contextmanager
def process_group(backend: str = "gloo") -> Iterator[Rank]:
    """Join the process group for the block, if torchrun started several ranks and none exists."""
    rank = current_rank()
    if rank.world_size == 1 or _distributed():
        yield rank
        return
    import torch.distributed as dist

    prefix = f"ccgr/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_joins)}"
    dist.init_process_group(
        backend,
        # Under its own prefix, or it would read the addresses that an earlier group left.
        store=dist.PrefixStore(prefix, _rendezvous_store()),  # type: ignore[attr-defined]
        rank=rank.rank,
        world_size=rank.world_size,
        timeout=LONGEST_WAIT,
    )
    # Freeing gloo waits for its threads, which need the GIL to let go of their last message. Only
    # this handle releases the GIL while it waits, so it must be the last thing to refer to gloo.
    gloo = gloo_backend(dist.group.WORLD)
    may_leave = "nccl" not in backend
    try:
        yield rank
        may_leave = True
    finally:
        # NCCL waits for all ranks to leave, so one rank's error would hang the job, unprinted.
        if may_leave:
            dist.destroy_process_group()
        del gloo


@cache  # kept for good: rank 0 may be its server
def _rendezvous_store() -> Any:
    from torch.distributed.rendezvous import rendezvous

    store, _, _ = next(rendezvous("env://"))
    store.set_timeout(LONGEST_WAIT)
    return store


def gather(value: T) -> list[T]:
    """Every rank's value, in rank order. Waits for all of them."""
    dist = _distributed()
    if dist is None:
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
