"""Saving memory by computing a layer's activations again in the backward pass."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ccgr_data.errors import UsageError
from ccgr_data.training.models.declaration import method_of


def can_recompute(network: type[nn.Module]) -> bool:
    return hasattr(network, "recomputed_layers")


def enable_recompute(model: nn.Module) -> None:
    """Checkpoint the layers that the model names. Its weights and their names stay as they are."""
    if (layers := method_of(model, "recomputed_layers")) is None:
        raise UsageError(
            f"{type(model).__name__} names no layers to recompute. Leave out --recompute, or give "
            "the model a method recomputed_layers() that returns its blocks."
        )
    for layer in dict.fromkeys(layers()):
        layer.forward = partial(_checkpointed, layer)


# Compiled code cannot swap the buffers.
@torch.compiler.disable  # type: ignore[untyped-decorator,misc]
def _checkpointed(layer: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
    forward = partial(type(layer).forward, layer, **keywords)
    if not torch.is_grad_enabled():
        return forward(*arguments)
    # The second pass works on copies, or BatchNorm would move its running statistics twice.
    copies = {name: buffer.clone() for name, buffer in layer.named_buffers()}
    contexts = (nullcontext(), _with_buffers(layer, copies))
    return checkpoint(forward, *arguments, use_reentrant=False, context_fn=lambda: contexts)


@contextmanager
def _with_buffers(layer: nn.Module, buffers: Mapping[str, Tensor]) -> Iterator[None]:
    originals = {name: layer.get_buffer(name) for name in buffers}
    _set_buffers(layer, buffers)
    try:
        yield
    finally:
        _set_buffers(layer, originals)


def _set_buffers(layer: nn.Module, buffers: Mapping[str, Tensor]) -> None:
    for path, buffer in buffers.items():
        owner, _, name = path.rpartition(".")
        setattr(layer.get_submodule(owner), name, buffer)
