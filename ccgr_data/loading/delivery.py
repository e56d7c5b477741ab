"""The memory that batches are built in, and their way to the device."""

from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch.utils.data import get_worker_info

from ccgr_data.errors import UsageError
from ccgr_data.loading.buffers import Memory
from ccgr_data.loading.collate import Batch
from ccgr_data.modalities import MODALITIES


class SentBatch(NamedTuple):
    """A batch, and the event after which it may be used."""

    batch: Batch
    arrived: torch.cuda.Event | None


class Delivery:
    """One pass's way to a device. It is made on the caller's thread, whose GPU it takes.

    On CUDA a batch is built as uint8 in pinned memory, then copied and scaled on a side stream
    while the caller computes.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype | None) -> None:
        if get_worker_info() and device.type != "cpu":
            raise UsageError(
                f"A DataLoader worker cannot deliver to {device}. Iterate over the stream itself, "
                "or leave out device= and give the DataLoader pin_memory=True."
            )
        self._memory = Memory()
        self._dtype = dtype or torch.uint8
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._device = self._stream.device if self._stream else device
        #: What images are built as. Scaling each clip while it is in the CPU's cache is quickest.
        self.image_dtype = (
            torch.float32 if (device.type, dtype) == ("cpu", torch.float32) else torch.uint8
        )

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if self._stream:
            with torch.cuda.device(self._device):
                return torch.empty(shape, dtype=dtype, pin_memory=True)
        return self._memory.empty(shape, dtype)

    def send(self, batch: Batch) -> SentBatch:
        """Start the batch on its way. Lengths stay on the CPU, where reading them costs no wait."""
        if not self._stream and self._device.type == "cpu" and self._dtype == torch.uint8:
            return SentBatch(batch, None)
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            for name, value in batch.items():
                if isinstance(value, torch.Tensor) and not name.endswith("_length"):
                    batch[name] = self._scaled(name, self._moved(value))
        return SentBatch(batch, self._stream.record_event() if self._stream else None)

    def receive(self, sent: SentBatch) -> Batch:
        """Make the caller's stream wait for the batch, and keep its memory until that is done."""
        if sent.arrived:
            current = torch.cuda.current_stream(self._device)
            current.wait_event(sent.arrived)
            for value in sent.batch.values():
                if isinstance(value, torch.Tensor) and value.is_cuda:
                    value.record_stream(current)
        return sent.batch

    def _moved(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._stream and tensor.is_cpu:
            return tensor.pin_memory().to(self._device, non_blocking=True)
        return tensor.to(self._device)

    def _scaled(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if not (name in MODALITIES and MODALITIES[name].is_image) or self._dtype == torch.uint8:
            return tensor
        if tensor.dtype == torch.uint8:
            wide = torch.promote_types(self._dtype, torch.float32)
            # By a tensor, since CUDA turns division by a number into a less exact product.
            tensor = tensor / torch.full((1,), 255, dtype=wide, device=tensor.device)
        return tensor.to(self._dtype) if tensor.is_floating_point() else tensor
