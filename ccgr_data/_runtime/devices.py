"""From what a user gives as `device` to one that exists."""

import os

import torch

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
    """A CPU or CUDA device. By default this rank's GPU, if the machine has any."""
    if given is None:
        given = "cuda" if torch.cuda.is_available() else "cpu"
    device = existing_device(given)
    if device.type not in ("cpu", "cuda"):
        raise UsageError(f"This runs on cpu, cuda or cuda:N; got {given!r}.")
    if device.type == "cpu" or device.index is not None:
        return device
    number = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    return existing_device(f"cuda:{number % torch.cuda.device_count() if may_share else number}")
