"""Clips of unequal length, held as one stack of frames with no padding."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ccgr_data._runtime.devices import upload

# cuDNN builds a plan for each new shape. So on a GPU, the number of frames in a stack and the
# length of a padded clip are rounded up to multiples of these.
STACK_ROUNDING = {"cuda": 64}
LENGTH_ROUNDING = {"cuda": 8}


def is_exporting() -> bool:
    """True while a graph is being traced, so that the values in `lengths` cannot be read."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined]


def take_frames(clips: Tensor, times: Tensor) -> Tensor:
    """Frames `times[i]` of each clip `clips[i]`. `times` is on the CPU."""
    return clips.take_along_dim(_align(upload(times, clips.device), clips.ndim), 1)


class Timeline:
    """Says which frames of a stack `(F, C, ...)` belong to which clip.

    Models keep their features stacked, so BatchNorm never sees padding and no work is spent on it.
    Only a temporal layer gets padded clips `(N, C, T, ...)`, filled with its own padding value.

    `lengths` stays on the CPU, so nothing here waits for the GPU. Channels are last in memory,
    so for clips of one length `stack` and `pad` are views.
    """

    def __init__(
        self,
        lengths: Tensor | None,
        count: int,
        padded_length: int,
        device: torch.device,
        *,
        filler: bool = False,
    ) -> None:
        """For `count` clips of `padded_length` frames. Without `lengths`, all frames are real.

        With `filler`, a GPU's stack is rounded up with repeated frames, which are never pooled.
        """
        self.count, self.longest, self.device = count, padded_length, device
        self.ragged = lengths is not None
        if lengths is None:
            return
        if not is_exporting():
            longest = int(lengths.max())
            longest += -longest % LENGTH_ROUNDING.get(device.type, 1)
            self.longest = min(padded_length, longest)
            self.ragged = int(lengths.min()) < self.longest
            if not self.ragged:
                return
        times = torch.arange(self.longest)
        real = times < lengths[:, None]
        if is_exporting():  # no shape may depend on the lengths, so the padding is stacked too
            slots = torch.arange(count * self.longest)
            starts = slots[:: self.longest]
        else:
            slots, starts = real.flatten().nonzero()[:, 0], lengths.cumsum(0) - lengths
            if filler:
                slots = functional.pad(slots, (0, -len(slots) % STACK_ROUNDING.get(device.type, 1)))
        self._lengths, self._filler = lengths, filler
        self._slots = upload(slots, device)
        self._padding = upload(~real, device)
        self._rows = upload(starts[:, None] + torch.minimum(times, lengths[:, None] - 1), device)

    def stack(self, clips: Tensor) -> Tensor:
        """Padded clips `(N, C, T, ...)` as a stack of frames `(F, C, ...)`."""
        frames = clips[:, :, : self.longest].movedim(1, -1).flatten(0, 1)
        if self.ragged:
            frames = frames.index_select(0, self._slots)
        return frames.movedim(-1, 1)

    def pad(self, frames: Tensor, fill: float = 0.0) -> Tensor:
        """The inverse of `stack`."""
        frames = frames.movedim(1, -1)
        if not self.ragged:
            return frames.unflatten(0, (self.count, self.longest)).movedim(-1, 1)
        padding = _align(self._padding, frames.ndim + 1)
        return frames[self._rows].masked_fill_(padding, fill).movedim(-1, 1)

    def across(
        self, layer: Callable[[Tensor], Tensor], frames: Tensor, fill: float = 0.0
    ) -> Tensor:
        """Apply a temporal layer. It must keep the length, and its own padding must be `fill`."""
        return self.stack(layer(self.pad(frames, fill)))

    def strided(self, stride: int, *, partial: bool) -> "Timeline":
        """The timeline after a stride in time. `partial`: a last, short window gives a frame."""
        extra = partial * (stride - 1)
        sizes = (self.count, (self.longest + extra) // stride, self.device)
        if not self.ragged:
            return Timeline(None, *sizes)
        return _eager_timeline((self._lengths + extra) // stride, *sizes, filler=self._filler)

    def spread(self, values: Tensor) -> Tensor:
        """Each clip's value `(N, C, ...)`, repeated at each of its frames."""
        return self.stack(values.unsqueeze(2).expand(-1, -1, self.longest, *values.shape[2:]))

    def max(self, frames: Tensor) -> Tensor:
        """Each clip's maximum over time, `(N, C, ...)`."""
        if not self.ragged:
            return self.pad(frames).movedim(1, -1).max(1).values.movedim(-1, 1)
        frames = frames.movedim(1, -1)
        if not frames.requires_grad:
            return frames[self._rows].amax(1).movedim(-1, 1)
        # Taking the argmax first keeps the padded copy out of the backward pass.
        winners = frames.detach()[self._rows].max(1).indices
        return frames.gather(0, winners + _align(self._rows[:, 0], frames.ndim)).movedim(-1, 1)

    def mean(self, frames: Tensor) -> Tensor:
        """Each clip's mean over time, `(N, C, ...)`."""
        if not self.ragged:
            return self.pad(frames).mean(2)
        return self.pad(frames).sum(2) / _align((~self._padding).sum(1), frames.ndim)


@torch.compiler.disable  # type: ignore[untyped-decorator,misc]
def _eager_timeline(lengths: Tensor, *sizes: Any, filler: bool) -> Timeline:
    """Compiling would specialise on the values of `lengths`."""
    return Timeline(lengths, *sizes, filler=filler)


def _align(tensor: Tensor, ndim: int) -> Tensor:
    """Add trailing axes, to broadcast along the leading ones."""
    return tensor.reshape(*tensor.shape, *[1] * (ndim - tensor.ndim))
