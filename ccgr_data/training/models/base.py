"""What every model takes and returns."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ccgr_data.errors import UsageError
from ccgr_data.training.models.timeline import Timeline


class Output(NamedTuple):
    embeddings: Tensor  #: (N, channels, parts), or (N, channels)
    logits: Tensor | None = None  #: (N, classes, parts), from models that have a classifier


class GaitModel(nn.Module):
    """Turns clips into embeddings.

        model(batch["silhouette"], batch["silhouette_length"]).embeddings

    Clips are floats: images `(N, T, 64, 44)` in 0..1, or poses `(N, T, 17, 3)`. Frames past a
    clip's length have no effect, in training or in evaluation.
    """

    def __init__(self, width: float) -> None:
        super().__init__()
        self.width = width

    def forward(self, clips: Tensor, lengths: Tensor | None = None) -> Output:
        if lengths is None:
            lengths = torch.full((len(clips),), clips.shape[1])
        clips, lengths = self.arrange(clips, lengths.cpu().long())
        timeline = Timeline(lengths, clips.device)
        frames = timeline.stack(clips)
        if timeline.ragged:  # one compiled graph then serves every number of frames
            torch._dynamo.maybe_mark_dynamic(frames, 0)
        return self.encode(frames, timeline)

    def arrange(self, clips: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """The input as `(N, C, T, ...)`, and its lengths."""
        if clips.ndim != 4 or clips.shape[2] % 64:
            raise UsageError(
                "Models take clips (N, T, H, W) whose height is a multiple of 64; "
                f"got {tuple(clips.shape)}. Align the frames to 64 x 64 before ingesting them."
            )
        return clips[:, None], lengths

    def encode(self, frames: Tensor, timeline: Timeline) -> Output:
        """The network itself. This is the part that `torch.compile` sees."""
        raise NotImplementedError

    def scaled(self, *channels: int) -> list[int]:
        """The paper's channel counts at this model's width."""
        return [max(4, round(count * self.width)) for count in channels]
