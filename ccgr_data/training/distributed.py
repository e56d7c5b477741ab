"""What the ranks of a job do together. With one rank, these do nothing extra."""

import pickle
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parameter import is_lazy

from ccgr_data._runtime.devices import Device, compute_device
from ccgr_data._runtime.progress import stderr
from ccgr_data._runtime.ranks import current_rank, joined
from ccgr_data.errors import CCGRError, UsageError

T = TypeVar("T")

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


@contextmanager
def working_on(name: Device) -> Iterator[torch.device]:
    """This rank's device, with the other ranks joined. By default CUDA, if there is a GPU."""
    device = compute_device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with joined("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"):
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


class Replicas:
    """Keeps the ranks' copies of a model equal, by averaging gradients and sharing buffers.

    DistributedDataParallel would also overlap that with the backward pass. But no one setting of it
    takes lazy layers, unused weights and reentrant checkpointing, and it changes the order of its
    sums after the first step, so that a resumed run would round differently.
    """

    def __init__(self, model: nn.Module) -> None:
        self.rank, self._model, self._group = current_rank(), model, None
        if self.rank.world_size == 1:
            return
        if not dist.is_initialized():
            raise UsageError("With several ranks, call torch.distributed.init_process_group first.")
        if "gloo" not in dist.get_backend_config():  # plain values must not wait for the GPU
            self._group = dist.new_group(backend="gloo")
        _broadcast([*model.parameters(), *model.buffers()])
        for layer in model.modules():
            if any(map(is_lazy, layer.parameters(recurse=False))):
                _broadcast_once_built(layer)

    def gather(self, value: T) -> list[T]:
        """Every rank's plain value."""
        return self.rank.gather(value, self._group)

    def average_gradients(self) -> None:
        """A weight that no rank has used keeps no gradient, so the optimizer leaves it alone."""
        if self.rank.world_size == 1:
            return
        weights = list(self._model.parameters())
        own = {n: w.grad.sparse_dim() for n, w in enumerate(weights) if w.grad is not None}
        used = {number: axes for theirs in self.gather(own) for number, axes in theirs.items()}
        gradients = {
            number: (torch.zeros_like(weight) if weight.grad is None else weight.grad).to_dense()
            for number, weight in enumerate(weights)
            if number in used
        }
        _in_buckets(
            gradients.values(), lambda flat: dist.all_reduce(flat.div_(self.rank.world_size))
        )
        for number, gradient in gradients.items():
            weights[number].grad = gradient.to_sparse(used[number]) if used[number] else gradient

    def share_buffers(self) -> None:
        """Give every rank the buffers of rank 0, which are the ones that are saved."""
        if self.rank.world_size > 1:
            saved = self._model.state_dict()
            _broadcast(buffer for name, buffer in self._model.named_buffers() if name in saved)

    def close(self) -> None:
        if self._group is not None:
            dist.destroy_process_group(self._group)
            self._group = None


def _broadcast(tensors: Iterable[Tensor]) -> None:
    dense = (tensor for tensor in tensors if not (is_lazy(tensor) or tensor.is_sparse))
    _in_buckets(dense, lambda flat: dist.broadcast(flat.view(torch.uint8), 0))


def _broadcast_once_built(layer: nn.Module) -> None:
    """A lazy layer draws its weights in its first call, where each rank has its own seed."""

    def share(*_: object) -> None:
        hook.remove()
        _broadcast(layer.parameters(recurse=False))

    hook = layer.register_forward_pre_hook(share)


@torch.no_grad()
def _in_buckets(tensors: Iterable[Tensor], collective: Callable[[Tensor], object]) -> None:
    """Run an in-place collective on the tensors, in one call for each dtype."""
    buckets = defaultdict(list)
    for tensor in tensors:
        buckets[tensor.dtype, tensor.device].append(tensor)
    for bucket in buckets.values():
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        collective(flat)
        for tensor, values in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
            tensor.data.copy_(values.view(tensor.shape))


def synchronise_batch_norms(model: nn.Module) -> None:
    """Replace plain BatchNorm layers that are in training mode with SyncBatchNorm.

    Subclasses stay, since torch's conversion would drop their own `forward`.
    """
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if type(layer) in BATCH_NORMS and layer.training:
            parent, _, child = name.rpartition(".")
            converted = nn.SyncBatchNorm.convert_sync_batchnorm(layer)
            setattr(model.get_submodule(parent), child, converted)


def all_gather_with_grad(local: Tensor, shapes: Sequence[Sequence[int]]) -> Tensor:
    """Join the ranks' tensors, of these shapes, along axis 0. Other axes are padded with zeros.

    Each rank then computes the same loss, but holds only its own rows' share of the gradient. The
    shares should add up, and gradients are averaged, so each is scaled by the number of ranks.
    """
    rank, world_size = current_rank()
    largest = [max(sizes) for sizes in zip(*shapes, strict=True)]
    missing = [size - own for size, own in zip(largest, local.shape, strict=True)]
    local = functional.pad(local, [side for gap in reversed(missing) for side in (0, gap)])
    fixed = local.detach().contiguous()
    shares = [torch.empty_like(fixed) for _ in range(world_size)]
    dist.all_gather([_as_bytes(share) for share in shares], _as_bytes(fixed))
    if local.requires_grad:
        shares[rank] = fixed + world_size * (local - fixed)
    return torch.cat([share[: shape[0]] for share, shape in zip(shares, shapes, strict=True)])


def _as_bytes(tensor: Tensor) -> Tensor:
    """The backends know only some dtypes."""
    return tensor.view(-1).view(torch.uint8)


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
