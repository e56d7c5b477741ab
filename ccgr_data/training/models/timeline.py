"""Clips of unequal length, held as one stack of frames with no padding."""

from collections.abc import Callable

import torch
from torch import Tensor

from ccgr_data.training.devices import send

# cuDNN plans and torch compiles anew for each shape. So on a GPU, the frames in a stack and in a
# padded clip are rounded up to multiples of these.
_ROUNDING = {"cuda": 64}
LENGTH_ROUNDING = {"cuda": 8}


def take_frames(clips: Tensor, times: Tensor) -> Tensor:
    """Frames `times[i]` of each clip `clips[i]`. `times` is on the CPU."""
    return clips.take_along_dim(_align(send(times, clips.device), clips.ndim), 1)


class Timeline:
    """Says which frames of a stack `(F, C, ...)` belong to which clip.

    Models keep their features stacked, so BatchNorm never sees padding and no work is spent on it.
    Only a layer that looks along time gets padded clips `(N, C, T, ...)`, and there the padding
    is the same as the layer's own.

    `lengths` stays on the CPU, so nothing here waits for the GPU. Channels are last in memory,
    so for clips of one length `stack` and `pad` are views.
    """

    def __init__(self, lengths: Tensor, device: torch.device, room: int) -> None:
        """`room` is the number of frames in each padded clip, real or not."""
        self.lengths = lengths
        self.device = device
        self.count = len(lengths)
        longest = int(lengths.max())
        self.longest = min(room, longest + -longest % LENGTH_ROUNDING.get(device.type, 1))
        self.ragged = int(lengths.min()) < self.longest
        if not self.ragged:
            return
        times = torch.arange(self.longest)
        real = times < lengths[:, None]
        slots = real.flatten().nonzero()[:, 0]
        # The filler repeats a few real frames from all over the batch, and is never pooled.
        filler = torch.linspace(0, len(slots) - 1, -len(slots) % _ROUNDING.get(device.type, 1))
        slots = torch.cat([slots, slots[filler.long()]])
        starts = lengths.cumsum(0) - lengths
        self._slots = send(slots, device)
        self._padding = send(~real, device)
        self._rows = send(starts[:, None] + torch.minimum(times, lengths[:, None] - 1), device)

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
        """Apply one layer along time. It must keep the length, and itself pad with `fill`."""
        return self.stack(layer(self.pad(frames, fill)))

    @torch.compiler.disable  # type: ignore[untyped-decorator,misc]
    def strided(self, stride: int, *, partial: bool) -> "Timeline":
        """The timeline after a stride in time. `partial`: a last, short window gives a frame."""
        extra = partial * (stride - 1)
        return Timeline(
            (self.lengths + extra) // stride, self.device, (self.longest + extra) // stride
        )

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
        # Finding the winners first keeps the padded copy out of the backward pass.
        winners = frames.detach()[self._rows].max(1).indices
        return frames.gather(0, winners + _align(self._rows[:, 0], frames.ndim)).movedim(-1, 1)

    def mean(self, frames: Tensor) -> Tensor:
        """Each clip's mean over time, `(N, C, ...)`."""
        if not self.ragged:
            return self.pad(frames).mean(2)
        return self.pad(frames).sum(2) / _align((~self._padding).sum(1), frames.ndim)


def _align(tensor: Tensor, ndim: int) -> Tensor:
    """Add trailing axes, to broadcast along the leading ones."""
    return tensor.reshape(*tensor.shape, *[1] * (ndim - tensor.ndim))
