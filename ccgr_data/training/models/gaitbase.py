"""GaitBase (Fan et al., CVPR 2023) and its deeper, pseudo-3-D form, DeepGaitV2."""

from torch import Tensor, nn

from ccgr_data.training.models.base import GaitModel, Output
from ccgr_data.training.models.layers import BNNeck, PartLinear, conv, strip_pool
from ccgr_data.training.models.timeline import Timeline

_PARTS = 16
_STRIDES = (1, 2, 2, 1)


def _normed(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(conv(inputs, outputs, size, size, stride=stride), nn.BatchNorm2d(outputs))


class _Block(nn.Module):
    """A ResNet basic block. With `temporal`, a convolution along time joins in the middle."""

    def __init__(self, inputs: int, outputs: int, stride: int, temporal: bool) -> None:
        super().__init__()
        self.first = _normed(inputs, outputs, 3, stride)
        self.second = _normed(outputs, outputs, 3)
        same = inputs == outputs and stride == 1
        self.shortcut = nn.Identity() if same else _normed(inputs, outputs, 1, stride)
        self.temporal = conv(outputs, outputs, 3, 1, 1) if temporal else None
        self.temporal_norm = nn.BatchNorm2d(outputs) if temporal else nn.Identity()

    def forward(self, frames: Tensor, timeline: Timeline) -> Tensor:
        maps = self.first(frames).relu_()
        if self.temporal is not None:
            maps = self.temporal_norm(timeline.across(self.temporal, maps)).add_(maps).relu_()
        return self.second(maps).add_(self.shortcut(frames)).relu_()


class GaitBase(GaitModel):
    """A small ResNet on each frame, the maximum over time, and 16 horizontal parts."""

    depths = (1, 1, 1, 1)
    temporal = (False, False, False, False)

    def __init__(self, classes: int, width: float = 1.0) -> None:
        super().__init__(width)
        *stages, embedding = self.scaled(64, 128, 256, 512, 256)
        inputs = stages[0]
        self.stem = _normed(1, inputs, 3)
        self.blocks = nn.ModuleList()
        for outputs, depth, stride, temporal in zip(
            stages, self.depths, _STRIDES, self.temporal, strict=True
        ):
            self.blocks.append(_Block(inputs, outputs, stride, temporal))
            self.blocks.extend(_Block(outputs, outputs, 1, temporal) for _ in range(depth - 1))
            inputs = outputs
        self.head = PartLinear(_PARTS, inputs, embedding)
        self.neck = BNNeck(_PARTS, embedding, classes)

    def encode(self, frames: Tensor, timeline: Timeline) -> Output:
        frames = self.stem(frames).relu_()
        for block in self.blocks:
            frames = block(frames, timeline)
        embeddings = self.head(strip_pool(timeline.max(frames), _PARTS))
        return Output(embeddings, self.neck(embeddings))


class DeepGaitV2(GaitBase):
    """GaitBase with more blocks, which from the second stage on also look along time."""

    depths = (1, 4, 4, 1)
    temporal = (False, True, True, True)
