"""Pieces that several models share."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class _Conv2d(nn.Conv2d):
    def forward(self, maps: Tensor) -> Tensor:
        if not maps.is_cpu or self.kernel_size != (1, 1):
            return super().forward(maps)
        # The same result. On several threads, torch 2.13's backward pass of a narrow, strided,
        # channels-last 1 x 1 convolution corrupts memory.
        kept = maps[..., :: self.stride[0], :: self.stride[1]]
        return functional.conv2d(kept, self.weight, self.bias, groups=self.groups)


_CONVS: dict[int, Any] = {1: nn.Conv1d, 2: _Conv2d, 3: nn.Conv3d}
_CHANNELS_LAST = {2: torch.channels_last, 3: torch.channels_last_3d}


def conv(inputs: int, outputs: int, *kernel: int, **options: Any) -> nn.Module:
    """A convolution with one axis for each size in `kernel`: `conv(1, 64, 3, 3)`.

    Unless `options` say otherwise, it has no bias and keeps the size of its input.
    """
    options = {"bias": False, "padding": tuple(size // 2 for size in kernel), **options}
    layer = _CONVS[len(kernel)](inputs, outputs, kernel, **options)
    for group in layer.weight.detach().chunk(layer.groups):
        nn.init.xavier_uniform_(group)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer.to(memory_format=_CHANNELS_LAST.get(len(kernel), torch.contiguous_format))


def leaky(*layers: nn.Module) -> nn.Sequential:
    """The layers in order, with a LeakyReLU after each."""
    return nn.Sequential(*(m for layer in layers for m in (layer, nn.LeakyReLU(inplace=True))))


def strip_pool(maps: Tensor, *counts: int) -> Tensor:
    """Mean + max of horizontal strips: `(N, C, H, W)` to `(N, C, sum(counts))`."""
    cuts = [maps.unflatten(2, (count, -1)) for count in counts]
    return torch.cat([strips.mean((3, 4)) + strips.amax((3, 4)) for strips in cuts], 2)


class Banded(nn.Module):
    """Applies one layer to each horizontal band separately."""

    def __init__(self, layer: nn.Module, bands: int) -> None:
        super().__init__()
        self.layer = layer
        self.bands = bands

    def forward(self, maps: Tensor) -> Tensor:
        return torch.cat([self.layer(band) for band in maps.chunk(self.bands, -2)], -2)


class PartLinear(nn.Module):
    """A separate linear map for each part: `(N, inputs, parts)` to `(N, outputs, parts)`."""

    def __init__(self, parts: int, inputs: int, outputs: int, *, cosine: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(parts, inputs, outputs)))
        self.cosine = cosine

    def forward(self, features: Tensor) -> Tensor:
        weight: Tensor = self.weight
        if self.cosine:
            features, weight = functional.normalize(features), functional.normalize(weight)
        return torch.einsum("nip,pio->nop", features, weight)


class BNNeck(nn.Module):
    """BatchNorm over all channels and parts, then a cosine classifier for each part."""

    def __init__(self, parts: int, channels: int, classes: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(channels * parts)
        self.classifier = PartLinear(parts, channels, classes, cosine=True)

    def forward(self, embeddings: Tensor) -> Tensor:
        return self.classifier(self.norm(embeddings.flatten(1)).view(embeddings.shape))
