"""The base of the baselines, which keeps padding out of their networks."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from ccgr_data.errors import UsageError
from ccgr_data.training.models.declaration import Declaration, Output
from ccgr_data.training.models.timeline import Timeline


class GaitModel(nn.Module):
    """Turns clips into embeddings.

        model(batch["silhouette"], batch["silhouette_length"]).embeddings

    Clips are floats: images `(N, T, 64, 44)` in 0..1, or poses `(N, T, 17, 3)`. Frames past a
    clip's length have no effect, in training or in evaluation.
    """

    declaration: ClassVar[Declaration]

    def __init__(self, width: float) -> None:
        super().__init__()
        self.width = width

    def forward(self, clips: Tensor, lengths: Tensor | None = None) -> Output:
        return self.encode(*self._stacked(clips, lengths))

    def arrange(self, clips: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """The input as `(N, C, T, ...)`, and its lengths."""
        if clips.ndim != 4 or clips.shape[2] % 64:
            raise UsageError(
                f"{type(self).__name__} takes clips (N, T, H, W) whose height is a multiple of 64; "
                f"got {tuple(clips.shape)}. Align the frames to 64 x 64 before ingesting them."
            )
        return clips[:, None], lengths

    def encode(self, frames: Tensor, timeline: Timeline) -> Output:
        """The network itself, on a stack of the real frames `(F, C, ...)`."""
        raise NotImplementedError

    def scaled(self, *channels: int) -> list[int]:
        """The paper's channel counts at this model's width."""
        return [max(4, round(count * self.width)) for count in channels]

    @torch.compiler.disable  # type: ignore[untyped-decorator,misc]
    def _stacked(self, clips: Tensor, lengths: Tensor | None) -> tuple[Tensor, Timeline]:
        """Never compiled, since it depends on the values of `lengths`."""
        if lengths is None:
            lengths = torch.full((len(clips),), clips.shape[1])
        clips, lengths = self.arrange(clips, lengths.cpu().long())
        timeline = Timeline(lengths, clips.device, clips.shape[2])
        return timeline.stack(clips), timeline
