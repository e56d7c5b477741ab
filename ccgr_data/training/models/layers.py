"""Layers that several models share."""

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
        # On several threads, torch 2.13's backward pass of a narrow, strided, channels-last 1 x 1
        # convolution corrupts memory. Slicing first gives the same result.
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


def batch_norm(channels: int, axes: int) -> nn.Module:
    """For maps with one or two axes after the channels. Its scales start as the authors' do."""
    layer = nn.BatchNorm1d(channels) if axes == 1 else nn.BatchNorm2d(channels)
    nn.init.normal_(layer.weight, 1, 0.02)
    return layer


def apply_norm(norm: nn.Module, features: Tensor) -> Tensor:
    """`norm(features)`, for channels-last maps `(N, C, H, W)` or rows `(N, C)`.

    In those layouts the CPU's kernel sums a whole batch in float32, one value after another, which
    puts gradients off by several percent. With channels first it is accurate. This is a function
    and not a subclass, so that the layer can still be converted to SyncBatchNorm.
    """
    if not (features.is_cpu and norm.training):
        return norm(features)
    if features.ndim == 2:
        return norm(features.T.contiguous()[None])[0].T.contiguous()
    # Flattening makes the gradient contiguous too, which the fast backward kernel needs.
    flat = norm(features.contiguous()).flatten(1)
    return flat.view(features.shape).contiguous(memory_format=torch.channels_last)


def folded(convolution: nn.Module, norm: nn.Module) -> nn.Module:
    """One convolution that does the work of both layers in evaluation mode."""
    if isinstance(norm, nn.Identity):  # folded already
        return convolution
    return fuse_conv_bn_eval(convolution, norm)  # type: ignore[type-var,arg-type]


def has_fused_convolution(maps: Tensor) -> bool:
    """Whether cuDNN can fuse a convolution with its ReLU here. `is_cuda` is true on AMD too."""
    on_nvidia = maps.is_cuda and torch.version.hip is None and torch.backends.cudnn.enabled
    in_float16 = torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda") == torch.float16
    return on_nvidia and in_float16 and not torch.is_grad_enabled()


class ConvNorm(nn.Sequential):
    """A convolution and its BatchNorm."""

    def forward(self, features: Tensor) -> Tensor:
        convolution, norm = self
        return apply_norm(norm, convolution(features))

    def relu(self, maps: Tensor, plus: Tensor | None = None) -> Tensor:
        """`relu(self(maps) + plus)`. After folding, cuDNN does it in one pass over memory."""
        layer, norm = self
        if not (isinstance(norm, nn.Identity) and has_fused_convolution(maps)):
            return (self(maps) if plus is None else self(maps).add_(plus)).relu_()
        maps, (weight, bias) = maps.half(), (tensor.half() for tensor in layer.parameters())
        geometry: Any = (layer.stride, layer.padding, layer.dilation, 1)
        if plus is None:
            return torch.cudnn_convolution_relu(maps, weight, bias, *geometry)
        return torch.cudnn_convolution_add_relu(maps, weight, plus, 1, bias, *geometry)

    def fold_norm(self) -> None:
        self[0], self[1] = folded(*self), nn.Identity()


def leaky(*layers: nn.Module) -> nn.Sequential:
    """The layers in order, with a LeakyReLU after each."""
    return nn.Sequential(*(m for layer in layers for m in (layer, nn.LeakyReLU(inplace=True))))


def stage(inputs: int, outputs: int, *, first_size: int = 3, pool: bool = True) -> nn.Sequential:
    """Two convolutions, then 2 x 2 max pooling."""
    layers = leaky(conv(inputs, outputs, first_size, first_size), conv(outputs, outputs, 3, 3))
    return layers.append(nn.MaxPool2d(2)) if pool else layers


def check_frame(model: nn.Module, clips: Tensor, frame: tuple[int, int]) -> None:
    """Refuse other frame sizes, for a model whose weights fix the size."""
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
    """`PartNorm`, then a cosine classifier for each part."""

    def __init__(self, parts: int, channels: int, classes: int) -> None:
        super().__init__(channels * parts)
        self.classifier = PartLinear(parts, channels, classes, cosine=True)

    def forward(self, features: Tensor) -> Tensor:
        return self.classifier(super().forward(features))
