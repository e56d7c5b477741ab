"""Choosing a device, and reaching it without waiting for it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ccgr_data.errors import UsageError
from ccgr_data.ranks import joined


@contextmanager
def working_on(name: str | None) -> Iterator[torch.device]:
    """This rank's device, with the other ranks joined. By default CUDA, if there is a GPU."""
    device = _choose(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with joined("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"):
        yield device


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a small tensor to the device. A plain `.to` would wait for all queued GPU work."""
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def _choose(name: str) -> torch.device:
    kind, _, number = name.partition(":")
    if name == "cpu":
        return torch.device(name)
    if kind != "cuda" or not (number or "0").isdecimal():
        raise UsageError(f"A device is cpu, cuda or cuda:N; got {name!r}.")
    index = int(number or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise UsageError(
            f"This process needs GPU {index}, and torch sees {torch.cuda.device_count()} GPUs. "
            "Start one process for each GPU, or pass --device cpu."
        )
    return torch.device(kind, index)
