"""The base class of the built-in models, which keeps padding out of their networks."""

import warnings
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from ccgr_data.errors import UsageError
from ccgr_data.training.models.declaration import Declaration, Output
from ccgr_data.training.models.layers import ConvNorm
from ccgr_data.training.models.timeline import Timeline, is_exporting

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)

#: What every built-in model declares. Each adds its own fields with `dataclasses.replace`.
BASELINE = Declaration(
    handles_padding=True, cpu_lengths=True, fused_optimizer=True, fold_norms=True
)


class GaitModel(nn.Module):
    """Turns clips into embeddings.

        model(batch["silhouette"], batch["silhouette_length"]).embeddings

    Clips are floats: images `(N, T, 64, 44)` in 0..1, or poses `(N, T, 17, 3)`. Frames past a
    clip's length have no effect, in training or in evaluation. Without `lengths`, all T count.
    """

    declaration: ClassVar[Declaration]

    def __init__(self, width: float) -> None:
        super().__init__()
        self.width = width
        self.frame_shape: tuple[int, ...] | None = None

    def expect_frames(self, shape: Sequence[int] | None) -> None:
        """From now on, refuse frames of any other shape. None lifts the restriction."""
        self.frame_shape = None if shape is None else tuple(shape)

    def forward(self, clips: Tensor, lengths: Tensor | None = None) -> Output:
        if self.frame_shape and clips.shape[2:] != self.frame_shape:
            raise UsageError(
                f"This {type(self).__name__} was trained on frames of shape {self.frame_shape}; "
                f"got clips {tuple(clips.shape)}. Prepare the frames as in training (crop=True "
                "cuts 64 x 64 to 64 x 44), or call model.expect_frames(shape) to allow others."
            )
        if lengths is None:
            return self.encode(*self._stack(clips, None))
        return self.encode(*self._stack_eagerly(clips, lengths.cpu().long()))

    def arrange(self, clips: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Check the clips, and return them as `(N, C, T, ...)` with their lengths."""
        if clips.ndim != 4 or clips.shape[2] % 64:
            raise UsageError(
                f"{type(self).__name__} takes clips (N, T, H, W) whose height is a multiple of 64; "
                f"got {tuple(clips.shape)}. Align the frames to 64 x 64 before ingesting them."
            )
        return self._as_grey(clips), lengths

    def encode(self, frames: Tensor, timeline: Timeline) -> Output:
        """The network itself, on a stack of the real frames `(F, C, ...)`."""
        raise NotImplementedError

    def scaled(self, *channels: int) -> list[int]:
        """The paper's channel counts at this model's width."""
        return [max(4, round(count * self.width)) for count in channels]

    def fold_norms(self) -> None:
        """Merge BatchNorm layers into their convolutions, in place. For evaluation mode only."""
        for layer in list(self.modules()):
            if isinstance(layer, ConvNorm):
                layer.fold_norm()

    def allows_filler(self) -> bool:
        """Whether a stack may be rounded up with repeated frames, which BatchNorm would count."""
        return not any(isinstance(layer, _NORMS) and layer.training for layer in self.modules())

    def _as_grey(self, clips: Tensor) -> Tensor:
        # OpenGait's checkpoints, and those of early releases, do not record their frame shape.
        if not (self.frame_shape or self.training) and clips.shape[2] == clips.shape[3]:
            warnings.warn(
                f"{type(self).__name__} got square frames, but is normally trained on cut ones "
                "(crop=True cuts 64 x 64 to 64 x 44). If it was trained on square frames, call "
                "model.expect_frames(shape).",
                stacklevel=2,
            )
        return clips[:, None]

    def _stack(self, clips: Tensor, lengths: Tensor | None) -> tuple[Tensor, Timeline]:
        if lengths is not None and self.training and is_exporting():
            raise UsageError("Padding would reach BatchNorm. Call model.eval() before exporting.")
        clips, lengths = self.arrange(clips, lengths)
        filler = lengths is not None and self.allows_filler()
        timeline = Timeline(lengths, clips.shape[0], clips.shape[2], clips.device, filler=filler)
        return timeline.stack(clips), timeline

    # Compiling would specialise on the values of `lengths`.
    _stack_eagerly = torch.compiler.disable(_stack)
