"""GaitGraph (Teepe et al., ICIP 2021), in OpenGait's form."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from ccgr_data.catalog import BONES, JOINTS
from ccgr_data.errors import UsageError
from ccgr_data.training.models.base import GaitModel, Output
from ccgr_data.training.models.layers import conv
from ccgr_data.training.models.timeline import Timeline

_HOPS = 3
_USED_HOPS = 3  # 0, 1 and 2
_WINDOW = 9
_STRIDES = (1, 1, 2, 1, 2, 1)


def _adjacency() -> Tensor:
    """`(hop, joint, joint)`: joints up to three bones apart, normalised by column."""
    linked = torch.eye(len(JOINTS))
    for one, other in BONES:
        linked[one, other] = linked[other, one] = 1
    within = torch.stack([linked.matrix_power(hop) > 0 for hop in range(_HOPS + 1)]).float()
    exactly = within.diff(dim=0, prepend=torch.zeros_like(within[:1]))
    return exactly / within[-1].sum(0)


def _pointwise(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(conv(inputs, outputs, 1, bias=True), nn.BatchNorm1d(outputs))


class _GraphConv(nn.Module):
    """Mixes each joint with its neighbours, through a learnt mask on the skeleton."""

    adjacency: Tensor

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.register_buffer("adjacency", _adjacency(), persistent=False)
        self.mask = nn.Parameter(torch.ones_like(self.adjacency))
        self.conv = conv(inputs, _USED_HOPS * outputs, 1, bias=True)
        self.norm = nn.BatchNorm1d(outputs)

    def forward(self, frames: Tensor) -> Tensor:
        by_hop = self.conv(frames).unflatten(1, (_USED_HOPS, -1))
        edges = (self.adjacency * self.mask)[:_USED_HOPS]
        return self.norm(torch.einsum("fhcj,hjk->fck", by_hop, edges)).relu()


class _TemporalConv(nn.Module):
    """Mixes each joint with itself in nearby frames. `after` is the timeline of the result."""

    def __init__(self, channels: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = conv(channels, channels, _WINDOW, 1, stride=(stride, 1), bias=True)
        self.norm = nn.BatchNorm1d(channels)

    def forward(self, frames: Tensor, before: Timeline, after: Timeline) -> Tensor:
        return self.norm(after.stack(self.conv(before.pad(frames)))).relu()


class _Block(nn.Module):
    """A graph convolution, then a temporal one, each inside a residual bottleneck."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        inner = max(4, outputs // 8)
        self.stride = stride
        self.graph = nn.Sequential(
            _pointwise(inputs, inner),
            nn.ReLU(),
            _GraphConv(inner, inner),
            _pointwise(inner, outputs),
        )
        self.graph_shortcut = nn.Identity() if inputs == outputs else _pointwise(inputs, outputs)
        self.down = _pointwise(outputs, inner)
        self.temporal = _TemporalConv(inner, stride)
        self.up = _pointwise(inner, outputs)
        self.temporal_shortcut = nn.Identity() if stride == 1 else _pointwise(outputs, outputs)

    def forward(self, frames: Tensor, before: Timeline) -> tuple[Tensor, Timeline]:
        frames = kept = (self.graph(frames) + self.graph_shortcut(frames)).relu()
        after = before
        if self.stride > 1:
            after = before.strided(self.stride, partial=True)
            kept = after.stack(before.pad(frames)[:, :, :: self.stride])
        frames = self.up(self.temporal(self.down(frames).relu(), before, after))
        return (frames + self.temporal_shortcut(kept)).relu(), after


class GaitGraph(GaitModel):
    """A residual graph network on the 17 joints. Its embeddings have unit length and no parts."""

    def __init__(self, classes: int, width: float = 1.0) -> None:
        super().__init__(width)
        *channels, embedding = self.scaled(64, 64, 32, 128, 128, 256, 256, 128)
        self.stem = nn.Sequential(nn.BatchNorm1d(3), _GraphConv(3, channels[0]))
        self.stem_temporal = _TemporalConv(channels[0])
        self.blocks = nn.ModuleList(
            _Block(*pair, stride) for pair, stride in zip(pairwise(channels), _STRIDES, strict=True)
        )
        self.head = conv(channels[-1], embedding, 1, bias=True)

    def arrange(self, clips: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        if clips.shape[2:] != (len(JOINTS), 3):
            raise UsageError(f"GaitGraph takes poses (N, T, 17, 3); got {tuple(clips.shape)}.")
        return clips.movedim(-1, 1), lengths

    def encode(self, frames: Tensor, timeline: Timeline) -> Output:
        frames = self.stem_temporal(self.stem(frames), timeline, timeline)
        for block in self.blocks:
            frames, timeline = block(frames, timeline)
        pooled = timeline.mean(frames.mean(2, keepdim=True))
        return Output(functional.normalize(self.head(pooled)[:, :, 0]))
