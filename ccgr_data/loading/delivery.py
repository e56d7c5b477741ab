"""The memory that batches are built in, and their way to the device."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple

import torch
from torch.utils.data import get_worker_info

from ccgr_data._runtime.devices import upload
from ccgr_data.errors import UsageError
from ccgr_data.loading.buffers import Memory
from ccgr_data.loading.collate import Batch
from ccgr_data.modalities import MODALITIES, Modality


def scale_images(images: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """uint8 images as floats from 0 to 1. Floats are only cast, and other types are kept."""
    if images.dtype == torch.uint8:
        wide = torch.promote_types(dtype, torch.float32)
        # By a tensor, since CUDA turns division by a number into a less exact product.
        images = images / torch.full((1,), 255, dtype=wide, device=images.device)
    return images.to(dtype) if images.is_floating_point() else images


@cache
def _copy_stream(index: int) -> torch.cuda.Stream:
    """One for each GPU. torch caches memory by stream, so a new stream would strand the old's."""
    return torch.cuda.Stream(index)


class SentBatch(NamedTuple):
    """A batch, and the event after which it may be used."""

    batch: Batch
    arrived: torch.cuda.Event | None


class Delivery:
    """One pass's way to a device. It is made on the caller's thread, whose GPU it takes.

    On CUDA a batch is built as uint8 in pinned memory, then copied and scaled on a side stream
    while the caller computes.
    """

    def __init__(
        self, device: torch.device, dtype: torch.dtype | None, modalities: Mapping[str, Modality]
    ) -> None:
        if get_worker_info() and device.type != "cpu":
            raise UsageError(
                f"A DataLoader worker cannot deliver to {device}. Iterate over the stream itself, "
                "or leave out device= and give the DataLoader pin_memory=True."
            )
        self._memory = Memory()
        self._dtype = dtype or torch.uint8
        # A transform may add a built-in modality, such as silhouettes made from parsing maps.
        images = {name for name, kind in {**MODALITIES, **modalities}.items() if kind.is_image}
        self._scaled = () if self._dtype == torch.uint8 else images
        self._stream = None
        if device.type == "cuda":
            index = torch.cuda.current_device() if device.index is None else device.index
            device, self._stream = torch.device("cuda", index), _copy_stream(index)
        self._device = device
        #: What images are built as. Scaling each clip while it is in the CPU's cache is quickest.
        self.image_dtype = (
            torch.float32 if (device.type, dtype) == ("cpu", torch.float32) else torch.uint8
        )

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if self._stream:
            return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
        return self._memory.empty(shape, dtype)

    def send(self, build: Callable[[], Batch]) -> SentBatch:
        """On one of the loader's threads, build a batch and start it on its way."""
        if not self._stream:
            is_there = self._device.type == "cpu" and not self._scaled
            return SentBatch(build() if is_there else self._move(build()), None)
        # A new thread starts on GPU 0, and even pinning memory would open a context there.
        torch.cuda.set_device(self._device)
        batch = build()
        with torch.cuda.stream(self._stream):
            return SentBatch(self._move(batch), self._stream.record_event())

    def receive(self, sent: SentBatch) -> Batch:
        """Make the caller's stream wait for the batch, and keep its memory until that is done."""
        if sent.arrived:
            current = torch.cuda.current_stream(self._device)
            current.wait_event(sent.arrived)
            for value in sent.batch.values():
                if isinstance(value, torch.Tensor) and value.is_cuda:
                    value.record_stream(current)
        return sent.batch

    def _move(self, batch: Batch) -> Batch:
        """Lengths stay on the CPU, where reading them costs no wait."""
        for name, value in batch.items():
            if isinstance(value, torch.Tensor) and not name.endswith("_length"):
                moved = upload(value, self._device)
                batch[name] = scale_images(moved, self._dtype) if name in self._scaled else moved
        return batch
