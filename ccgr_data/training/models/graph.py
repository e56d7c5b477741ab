"""The layers of the graph networks on the 17 joints.

Features are rows, `(frames x joints, channels)`. A pointwise layer is then one matrix product,
which a GPU does several times as fast as a convolution over 17 joints.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ccgr_data.catalog import BONES, JOINTS
from ccgr_data.errors import UsageError
from ccgr_data.training.models.layers import ConvNorm, apply_norm, conv
from ccgr_data.training.models.timeline import Timeline

_HOPS = 3
_USED_HOPS = 3  # 0, 1 and 2
_WINDOW = 9


def check_poses(model: nn.Module, clips: Tensor) -> None:
    if clips.shape[2:] != (len(JOINTS), 3):
        raise UsageError(
            f"{type(model).__name__} takes poses (N, T, 17, 3); got {tuple(clips.shape)}."
        )


def _adjacency() -> Tensor:
    """`(hop, joint, joint)`: joints up to three bones apart, normalised by column."""
    linked = torch.eye(len(JOINTS))
    for one, other in BONES:
        linked[one, other] = linked[other, one] = 1
    within = torch.stack([linked.matrix_power(hop) > 0 for hop in range(_HOPS + 1)]).float()
    exactly = within.diff(dim=0, prepend=torch.zeros_like(within[:1]))
    return exactly / within[-1].sum(0)


def as_rows(frames: Tensor) -> Tensor:
    """A stack `(frames, channels, joints)` as rows."""
    return frames.mT.flatten(0, 1)


def as_frames(rows: Tensor) -> Tensor:
    """The inverse of `as_rows`."""
    return rows.unflatten(0, (-1, len(JOINTS))).mT


class Pointwise(nn.Conv1d):
    """A linear map of each row, with the weights of a convolution of width 1."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 1)
        nn.init.xavier_uniform_(self.weight)
        nn.init.zeros_(self.bias)  # type: ignore[arg-type]

    def forward(self, rows: Tensor) -> Tensor:
        return functional.linear(rows, self.weight[:, :, 0], self.bias)


def _normed(inputs: int, outputs: int) -> ConvNorm:
    return ConvNorm(Pointwise(inputs, outputs), nn.BatchNorm1d(outputs))


class GraphConv(nn.Module):
    """Mixes each joint with its neighbours, through a learnt mask on the skeleton."""

    adjacency: Tensor

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.register_buffer("adjacency", _adjacency(), persistent=False)
        self.mask = nn.Parameter(torch.ones_like(self.adjacency))
        self.conv = Pointwise(inputs, _USED_HOPS * outputs)
        self.norm = nn.BatchNorm1d(outputs)

    def forward(self, rows: Tensor) -> Tensor:
        # The weights and the adjacency are both small, so they are combined first. All frames then
        # need one matrix product, instead of a tiny product for each frame.
        edges = (self.adjacency * self.mask)[:_USED_HOPS]
        by_hop = self.conv.weight.view(_USED_HOPS, -1, rows.shape[1])
        weight = torch.einsum("hvw,hoi->wovi", edges, by_hop).flatten(2).flatten(0, 1)
        bias = edges.sum(1).T @ self.conv.bias.view(_USED_HOPS, -1)  # type: ignore[union-attr]
        mixed = functional.linear(rows.reshape(-1, weight.shape[1]), weight, bias.flatten())
        return apply_norm(self.norm, mixed.view(rows.shape[0], -1)).relu()


class GraphStem(nn.Sequential):
    """BatchNorm on the input, then a graph convolution."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(nn.BatchNorm1d(inputs), GraphConv(inputs, outputs))

    def forward(self, rows: Tensor) -> Tensor:
        norm, graph = self
        return graph(apply_norm(norm, rows))


class TemporalConv(nn.Module):
    """Mixes each joint with itself in nearby frames. `after` is the timeline of the result."""

    def __init__(self, channels: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = conv(channels, channels, _WINDOW, 1, stride=(stride, 1), bias=True)
        self.norm = nn.BatchNorm1d(channels)

    def forward(self, rows: Tensor, before: Timeline, after: Timeline) -> Tensor:
        mixed = after.stack(self.conv(before.pad(as_frames(rows))))
        return apply_norm(self.norm, as_rows(mixed)).relu()


class Bottleneck(nn.Module):
    """A graph convolution, then a temporal one, each inside a residual bottleneck."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        inner = max(4, outputs // 8)
        self.stride = stride
        self.graph = nn.Sequential(
            _normed(inputs, inner), nn.ReLU(), GraphConv(inner, inner), _normed(inner, outputs)
        )
        self.graph_shortcut = nn.Identity() if inputs == outputs else _normed(inputs, outputs)
        self.down = _normed(outputs, inner)
        self.temporal = TemporalConv(inner, stride)
        self.up = _normed(inner, outputs)
        self.temporal_shortcut = nn.Identity() if stride == 1 else _normed(outputs, outputs)

    def forward(self, rows: Tensor, before: Timeline) -> tuple[Tensor, Timeline]:
        rows = kept = (self.graph(rows) + self.graph_shortcut(rows)).relu()
        after = before
        if self.stride > 1:
            after = before.strided(self.stride, partial=True)
            kept = as_rows(after.stack(before.pad(as_frames(rows))[:, :, :: self.stride]))
        rows = self.up(self.temporal(self.down(rows).relu(), before, after))
        return (rows + self.temporal_shortcut(kept)).relu(), after
