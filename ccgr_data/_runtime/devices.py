"""Choosing a device, copying to it, and computing on it in true float32."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from ccgr_data._runtime.ranks import started_by_slurm
from ccgr_data.errors import UsageError

Device = torch.device | str | int | None


def existing_device(given: torch.device | str | int) -> torch.device:
    try:
        device = torch.device(given)
    except (RuntimeError, TypeError):
        raise UsageError(f"A device is like cpu, cuda or cuda:N; got {given!r}.") from None
    if device.type != "cpu":
        present = getattr(getattr(torch, device.type, None), "device_count", int)()
        if (number := device.index or 0) >= present:
            raise UsageError(
                f"The device {device} needs GPU {number}, and torch sees {present} of that kind. "
                "Start one process for each GPU, or use the device cpu."
            )
    return device


def compute_device(given: Device, *, may_share: bool = False) -> torch.device:
    """A CPU or CUDA device, by default this rank's GPU. With `may_share`, ranks may share one."""
    if given is None:
        given = "cuda" if torch.cuda.is_available() else "cpu"
    device = existing_device(given)
    if device.type not in ("cpu", "cuda"):
        raise UsageError(f"This runs on cpu, cuda or cuda:N; got {given!r}.")
    if device.type != "cuda" or device.index is not None:
        return device
    number, visible = int(os.environ.get("LOCAL_RANK", -1)), torch.cuda.device_count()
    if number < 0:
        number = torch.cuda.current_device()
    elif may_share or (visible == 1 and started_by_slurm()):  # Slurm shows a task only its own GPU
        number %= visible
    return existing_device(f"cuda:{number}")


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a tensor to the device. Unless pinned, a copy to a GPU waits for all its queued work."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@contextmanager
def without_tf32() -> Iterator[None]:
    """Switch off TF32 and its CPU counterpart for the block. cuDNN uses TF32 by default."""
    backends: Any = torch.backends
    # Since torch 2.9 each kind of operation has a setting too, which the general ones overwrite.
    kinds: list[Any] = [backends.cuda.matmul, getattr(backends.mkldnn, "matmul", None)]
    kinds += [getattr(backends.cudnn, name, None) for name in ("conv", "rnn")]
    kinds = [kind for kind in kinds if hasattr(kind, "fp32_precision")]
    with ExitStack() as undo:
        for kind in kinds:
            undo.callback(setattr, kind, "fp32_precision", kind.fp32_precision)
        # A general setting cannot be read once the user has set one of the newer ones against it.
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            undo.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        for kind in kinds:
            kind.fp32_precision = "ieee"
        yield
