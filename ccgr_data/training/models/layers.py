"""Pieces that several models share."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

from ccgr_data.errors import UsageError


class _Conv2d(nn.Conv2d):
    def forward(self, maps: Tensor) -> Tensor:
        if not maps.is_cpu or self.kernel_size != (1, 1):
            return super().forward(maps)
        # The same result. On several threads, torch 2.13's backward pass of a narrow, strided,
        # channels-last 1 x 1 convolution corrupts memory.
        kept = maps[..., :: self.stride[0], :: self.stride[1]]
        return functional.conv2d(kept, self.weight, self.bias, groups=self.groups)


_CONVS: dict[int, Any] = {
    1: nn.Conv1d,
    2: _Conv2d,
    3: nn.Conv3d,
}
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


def batch_norm(channels: int, axes: int) -> nn.Module:
    """For maps with one or two axes after the channels. Its scales start as the authors' do."""
    layer = nn.BatchNorm1d(channels) if axes == 1 else nn.BatchNorm2d(channels)
    nn.init.normal_(layer.weight, 1, 0.02)
    return layer


def folded(convolution: nn.Module, norm: nn.Module) -> nn.Module:
    """One convolution that does the work of both layers in evaluation mode."""
    return fuse_conv_bn_eval(convolution, norm)  # type: ignore[type-var,arg-type]


def relu_after(layers: nn.Sequential, maps: Tensor, plus: Tensor | None = None) -> Tensor:
    """`relu(layers(maps) + plus)`, for a convolution and its BatchNorm.

    Once the BatchNorm is folded in, cuDNN does it all in one pass over memory instead of four.
    """
    convolution, norm = layers
    if maps.is_cuda and isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.Identity):
        dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled() else maps.dtype
        maps, weight, bias = (x.to(dtype) for x in (maps, convolution.weight, convolution.bias))  # type: ignore[union-attr]
        form: Any = (convolution.stride, convolution.padding, convolution.dilation, 1)
        if plus is None:
            return torch.cudnn_convolution_relu(maps, weight, bias, *form)
        return torch.cudnn_convolution_add_relu(maps, weight, plus, 1, bias, *form)
    return (layers(maps) if plus is None else layers(maps).add_(plus)).relu_()


def leaky(*layers: nn.Module) -> nn.Sequential:
    """The layers in order, with a LeakyReLU after each."""
    return nn.Sequential(*(m for layer in layers for m in (layer, nn.LeakyReLU(inplace=True))))


def stage(inputs: int, outputs: int, *, first_size: int = 3, pool: bool = True) -> nn.Sequential:
    """Two convolutions, then 2 x 2 max pooling."""
    layers = leaky(conv(inputs, outputs, first_size, first_size), conv(outputs, outputs, 3, 3))
    return layers.append(nn.MaxPool2d(2)) if pool else layers


def check_frame(model: nn.Module, clips: Tensor, frame: tuple[int, int]) -> None:
    """For a model whose weights fix the size of its input."""
    if clips.shape[2:] != frame:
        raise UsageError(
            f"This {type(model).__name__} takes clips (N, T, {frame[0]}, {frame[1]}); got "
            f"{tuple(clips.shape)}. For larger frames, build it with --model-arg height=128."
        )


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


class PartNorm(nn.Module):
    """BatchNorm over all channels and parts of `(N, channels, parts)`."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.norm = batch_norm(features, 1)

    def forward(self, features: Tensor) -> Tensor:
        return self.norm(features.flatten(1)).view(features.shape)


class BNNeck(PartNorm):
    """That BatchNorm, then a cosine classifier for each part."""

    def __init__(self, parts: int, channels: int, classes: int) -> None:
        super().__init__(channels * parts)
        self.classifier = PartLinear(parts, channels, classes, cosine=True)

    def forward(self, features: Tensor) -> Tensor:
        return self.classifier(super().forward(features))
