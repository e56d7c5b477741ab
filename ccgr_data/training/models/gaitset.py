"""GaitSet (Chao et al., AAAI 2019)."""

import torch
from torch import Tensor, nn

from ccgr_data.training.models.base import GaitModel, Output
from ccgr_data.training.models.layers import PartLinear, conv, leaky, strip_pool
from ccgr_data.training.models.timeline import Timeline

_PYRAMID = (16, 8, 4, 2, 1)


def stage(inputs: int, outputs: int, *, first_size: int = 3, pool: bool = True) -> nn.Sequential:
    """Two convolutions, then 2 x 2 max pooling."""
    layers = leaky(conv(inputs, outputs, first_size, first_size), conv(outputs, outputs, 3, 3))
    return layers.append(nn.MaxPool2d(2)) if pool else layers


class GaitSet(GaitModel):
    """Treats a clip as a set of frames, with a second branch on their running maximum."""

    def __init__(self, classes: int, width: float = 1.0) -> None:
        super().__init__(width)
        small, medium, large = self.scaled(64, 128, 256)
        self.stem = stage(1, small, first_size=5)
        self.frame_stages, self.set_stages = (
            nn.ModuleList([stage(small, medium), stage(medium, large, pool=False)])
            for _ in range(2)
        )
        self.head = PartLinear(2 * sum(_PYRAMID), large, large)

    def encode(self, frames: Tensor, timeline: Timeline) -> Output:
        frames = self.stem(frames)
        pooled = whole = timeline.max(frames)
        for frame_stage, set_stage in zip(self.frame_stages, self.set_stages, strict=True):
            frames = frame_stage(frames)
            pooled = timeline.max(frames)
            whole = set_stage(whole) + pooled
        parts = torch.cat([strip_pool(pooled, *_PYRAMID), strip_pool(whole, *_PYRAMID)], 2)
        return Output(self.head(parts))
