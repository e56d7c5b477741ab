"""The residual network of GaitBase and DeepGaitV2, whose blocks BiggerGait uses too."""

from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor, nn

from ccgr_data.training.models.base import GaitModel
from ccgr_data.training.models.declaration import Output
from ccgr_data.training.models.layers import (
    BNNeck,
    ConvNorm,
    PartLinear,
    apply_norm,
    batch_norm,
    conv,
    folded,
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
    """The renaming rules for one block's layers, where OpenGait calls the block `name`."""
    return {f"blocks.{number}.{ours}": f"{name}.{theirs}" for ours, theirs in layers.items()}


def conv_norm(inputs: int, outputs: int, size: int, stride: int = 1) -> ConvNorm:
    return ConvNorm(conv(inputs, outputs, size, size, stride=stride), batch_norm(outputs, 2))


class Block(nn.Module):
    """A ResNet basic block. With `temporal`, a temporal convolution is added in the middle."""

    def __init__(self, inputs: int, outputs: int, stride: int, temporal: bool = False) -> None:
        super().__init__()
        self.first = conv_norm(inputs, outputs, 3, stride)
        self.second = conv_norm(outputs, outputs, 3)
        same = inputs == outputs and stride == 1
        self.shortcut = nn.Identity() if same else conv_norm(inputs, outputs, 1, stride)
        self.temporal = conv(outputs, outputs, 3, 1, 1) if temporal else None
        self.temporal_norm = batch_norm(outputs, 2) if temporal else nn.Identity()

    def forward(self, frames: Tensor, timeline: Timeline) -> Tensor:
        maps = self.first.relu(frames)
        if self.temporal is not None:
            motion = apply_norm(self.temporal_norm, timeline.across(self.temporal, maps))
            maps = motion.add_(maps).relu_()
        return self.second.relu(maps, plus=self.shortcut(frames))

    def fold_temporal_norm(self) -> None:
        if self.temporal is not None:
            self.temporal = folded(self.temporal, self.temporal_norm)
            self.temporal_norm = nn.Identity()


class ResNet(GaitModel):
    """Four stages of blocks on each frame, the maximum over time, and 16 horizontal parts."""

    #: For each stage, its number of blocks and whether they have a temporal convolution.
    depths: tuple[int, ...]
    temporal: ClassVar[tuple[bool, ...]]

    def __init__(self, classes: int, width: float = 1.0) -> None:
        super().__init__(width)
        *stages, embedding = self.scaled(64, 128, 256, 512, 256)
        inputs = stages[0]
        self.stem = conv_norm(1, inputs, 3)
        self.blocks = nn.ModuleList()
        for outputs, depth, stride, temporal in zip(
            stages, self.depths, _STRIDES, self.temporal, strict=True
        ):
            self.blocks.append(Block(inputs, outputs, stride, temporal))
            self.blocks.extend(Block(outputs, outputs, 1, temporal) for _ in range(depth - 1))
            inputs = outputs
        self.head = PartLinear(_PARTS, inputs, embedding)
        self.neck = BNNeck(_PARTS, embedding, classes)

    def encode(self, frames: Tensor, timeline: Timeline) -> Output:
        frames = self.stem.relu(frames)
        for block in self.blocks:
            frames = block(frames, timeline)
        embeddings = self.head(strip_pool(timeline.max(frames), _PARTS))
        return Output(embeddings, self.neck(embeddings))

    def recomputed_layers(self) -> list[nn.Module]:
        return [self.stem, *self.blocks]

    def fold_norms(self) -> None:
        super().fold_norms()
        for block in self.blocks:
            block.fold_temporal_norm()  # type: ignore[operator]
