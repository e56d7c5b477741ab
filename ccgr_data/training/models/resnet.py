"""The residual network that GaitBase and DeepGaitV2 both are."""

from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor, nn

from ccgr_data.training.models.base import GaitModel
from ccgr_data.training.models.declaration import Output
from ccgr_data.training.models.layers import (
    BNNeck,
    PartLinear,
    batch_norm,
    conv,
    folded,
    relu_after,
    strip_pool,
)
from ccgr_data.training.models.timeline import Timeline

_PARTS = 16
_STRIDES = (1, 2, 2, 1)

#: OpenGait's names for the layers of a plain block, and for those after the last block.
OPENGAIT_BLOCK = {
    "first.0": "conv1",
    "first.1": "bn1",
    "second.0": "conv2",
    "second.1": "bn2",
    "shortcut.0": "downsample.0",
    "shortcut.1": "downsample.1",
}
OPENGAIT_HEAD = {
    "head.weight": "FCs.fc_bin",
    "neck.classifier.weight": "BNNecks.fc_bin",
    "neck.norm": "BNNecks.bn1d",
}


def block_rules(number: int, name: str, layers: Mapping[str, str]) -> dict[str, str]:
    """The renaming of one block's layers, where the other program calls the block `name`."""
    return {f"blocks.{number}.{ours}": f"{name}.{theirs}" for ours, theirs in layers.items()}


def _normed(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(conv(inputs, outputs, size, size, stride=stride), batch_norm(outputs, 2))


class _Block(nn.Module):
    """A ResNet basic block. With `temporal`, a convolution along time joins in the middle."""

    def __init__(self, inputs: int, outputs: int, stride: int, temporal: bool) -> None:
        super().__init__()
        self.first = _normed(inputs, outputs, 3, stride)
        self.second = _normed(outputs, outputs, 3)
        same = inputs == outputs and stride == 1
        self.shortcut = nn.Identity() if same else _normed(inputs, outputs, 1, stride)
        self.temporal = conv(outputs, outputs, 3, 1, 1) if temporal else None
        self.temporal_norm = batch_norm(outputs, 2) if temporal else nn.Identity()

    def forward(self, frames: Tensor, timeline: Timeline) -> Tensor:
        maps = relu_after(self.first, frames)
        if self.temporal is not None:
            maps = self.temporal_norm(timeline.across(self.temporal, maps)).add_(maps).relu_()
        return relu_after(self.second, maps, plus=self.shortcut(frames))

    def fold_norms(self) -> None:
        if self.temporal is not None:
            self.temporal = folded(self.temporal, self.temporal_norm)
            self.temporal_norm = nn.Identity()


class ResNet(GaitModel):
    """Four stages of blocks on each frame, the maximum over time, and 16 horizontal parts."""

    #: For each stage, its number of blocks and whether they also look along time.
    depths: ClassVar[tuple[int, ...]]
    temporal: ClassVar[tuple[bool, ...]]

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
        frames = relu_after(self.stem, frames)
        for block in self.blocks:
            frames = block(frames, timeline)
        embeddings = self.head(strip_pool(timeline.max(frames), _PARTS))
        return Output(embeddings, self.neck(embeddings))
