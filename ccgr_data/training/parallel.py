"""One training step on several ranks. With one rank, these do nothing extra."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from itertools import islice

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from ccgr_data._runtime.private import collective_timeout
from ccgr_data._runtime.ranks import LONGEST_WAIT, Rank
from ccgr_data.errors import UsageError
from ccgr_data.training.distributed import BATCH_NORMS
from ccgr_data.training.models.declaration import declaration_of, method_of

#: Ranks begin a step together, so one that waits this long inside it is deadlocked.
STEP_TIMEOUT = timedelta(minutes=10)


class Ranks:
    """The collectives that a step adds to DistributedDataParallel's. None pickles anything."""

    def __init__(self, rank: Rank) -> None:
        self.rank, self.several = rank, rank.world_size > 1
        self._host_group: dist.ProcessGroup | None = None

    def timeout(self) -> AbstractContextManager[None]:
        """Within the block, any collective fails after `STEP_TIMEOUT`."""
        return collective_timeout(STEP_TIMEOUT) if self.several else nullcontext()

    def gather(self, numbers: Sequence[int]) -> list[list[int]]:
        """Every rank's numbers, as many from each. This does not wait for the GPU."""
        if not self.several:
            return [list(numbers)]
        if not dist.is_initialized():
            raise UsageError("With several ranks, call torch.distributed.init_process_group first.")
        if self._host_group is None and "gloo" not in dist.get_backend_config():
            self._host_group = dist.new_group(backend="gloo", timeout=LONGEST_WAIT)
        sent = torch.tensor(numbers, dtype=torch.int64)
        received = [torch.empty_like(sent) for _ in range(self.rank.world_size)]
        dist.all_gather(received, sent, self._host_group)
        return [row.tolist() for row in received]

    def any(self, flag: bool) -> bool:
        """True if the flag is set on any rank."""
        return [1] in self.gather([flag])

    def concatenate(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Join each tensor over the ranks along axis 0. Other axes are padded with zeros."""
        sizes = [size for tensor in tensors for size in tensor.shape]
        layouts = self.gather([len(tensors), len(sizes)])
        if any(layout != layouts[0] for layout in layouts):
            raise UsageError(
                "What is gathered must hold the same tensors on every rank; the ranks have "
                f"{layouts} tensors and axes. Return each gathered field on all ranks, or on none."
            )
        by_rank = [iter(row) for row in self.gather(sizes)]
        return [
            self._all_gather(tensor, [list(islice(row, tensor.ndim)) for row in by_rank])
            for tensor in tensors
        ]

    def _all_gather(self, local: Tensor, shapes: Sequence[Sequence[int]]) -> Tensor:
        """Every rank computes the same loss from the result, but gets only its rows' gradient.

        Those shares should add up, and DistributedDataParallel averages them, so each is scaled by
        the number of ranks.
        """
        rank, world_size = self.rank
        largest = [max(sizes) for sizes in zip(*shapes, strict=True)]
        missing = [size - present for size, present in zip(largest, local.shape, strict=True)]
        local = functional.pad(local, [side for gap in reversed(missing) for side in (0, gap)])
        fixed = local.detach().contiguous()
        shares = [torch.empty_like(fixed) for _ in range(world_size)]
        dist.all_gather([_as_bytes(share) for share in shares], _as_bytes(fixed))
        if local.requires_grad:
            shares[rank] = fixed + world_size * (local - fixed)
        return torch.cat([share[: shape[0]] for share, shape in zip(shares, shapes, strict=True)])

    def close(self) -> None:
        if self._host_group is not None:
            dist.destroy_process_group(self._host_group)
            self._host_group = None


def _as_bytes(tensor: Tensor) -> Tensor:
    """The backends know only some dtypes."""
    return tensor.view(-1).view(torch.uint8)


def data_parallel(objective: nn.Module, model: nn.Module) -> DistributedDataParallel:
    """Wrap `objective`, which holds `model`, with the settings that the model declares."""
    declared = declaration_of(model).ddp
    settings = {"find_unused_parameters": not declared.get("static_graph"), **declared}
    for layer in model.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse:
            if method_of(model, "configure_optimizer") is None:
                # NCCL takes no sparse gradient, nor do the recipe's optimizers.
                layer.sparse = False
            elif layer.weight.requires_grad:
                # The gradient shares its values with other layers', and is averaged in place.
                layer.weight.register_hook(torch.clone)
    try:
        # Without `device_ids`, it leaves the inputs where they are, so lengths stay on the CPU.
        return DistributedDataParallel(objective, **settings)
    except dist.DistError:
        raise
    except (RuntimeError, TypeError, ValueError) as error:
        raise UsageError(
            f"DistributedDataParallel refuses {type(model).__name__} with {settings}. Change the "
            f"model or its Declaration(ddp=...), or train on one rank. The reason: {error}"
        ) from None


class SyncBatchNorm(nn.SyncBatchNorm):
    """torch's layer, which also takes float16 when it keeps no running statistics."""

    def forward(self, features: Tensor) -> Tensor:
        if self.track_running_stats:
            return super().forward(features)
        return super().forward(features.float()).to(features.dtype)


def synchronise_batch_norms(model: nn.Module) -> None:
    """Turn plain BatchNorm layers that are in training mode into SyncBatchNorm, in place.

    torch's conversion would also take subclasses, and drop their `forward` and any hooks.
    """
    for layer in model.modules():
        if type(layer) in (*BATCH_NORMS, nn.SyncBatchNorm) and layer.training:
            layer.__class__ = SyncBatchNorm
            vars(layer).setdefault("process_group", None)


@contextmanager
def local_batch_norms(model: nn.Module) -> Iterator[None]:
    """For the block, SyncBatchNorm layers use this rank's statistics and wait for no other."""
    layers = [layer for layer in model.modules() if isinstance(layer, nn.SyncBatchNorm)]
    for layer in layers:
        vars(layer)["forward"] = super(nn.SyncBatchNorm, layer).forward
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward
