"""Working on a device, and reaching it without waiting for it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ccgr_data._runtime.devices import compute_device
from ccgr_data._runtime.ranks import joined


@contextmanager
def working_on(name: str | torch.device | None) -> Iterator[torch.device]:
    """This rank's device, with the other ranks joined. By default CUDA, if there is a GPU."""
    device = compute_device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with joined("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"):
        yield device


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a small tensor to the device. A plain `.to` would wait for all queued GPU work."""
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)
