"""GaitPart (Fan et al., CVPR 2020)."""

import math
from dataclasses import replace
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional

from ccgr_data.training.models.base import BASELINE, GaitModel
from ccgr_data.training.models.declaration import ADAM, GREY_IMAGES, MINI_SGD, Output
from ccgr_data.training.models.layers import Banded, PartLinear, conv, leaky, stage, strip_pool
from ccgr_data.training.models.renaming import renamed
from ccgr_data.training.models.timeline import Timeline

_PARTS = 16
_BANDS = 8


class _MicroMotion(nn.Module):
    """Sliding mean + max over time, gated by a small network. Each part has its own weights."""

    def __init__(self, channels: int, window: int, second_kernel: int) -> None:
        super().__init__()
        wide, narrow = _PARTS * channels, _PARTS * (channels // 4)
        self.squeeze = conv(wide, narrow, 3, groups=_PARTS)
        self.expand = conv(narrow, wide, second_kernel, groups=_PARTS)
        self.mean = nn.AvgPool1d(window, 1, window // 2)
        self.max = nn.MaxPool1d(window, 1, window // 2)

    def forward(self, frames: Tensor, timeline: Timeline) -> Tensor:
        hidden = functional.leaky_relu(timeline.across(self.squeeze, frames))
        gate = timeline.across(self.expand, hidden).sigmoid()
        peaks = timeline.across(self.max, frames, -math.inf)
        return gate * (timeline.across(self.mean, frames) + peaks)


class GaitPart(GaitModel):
    """Convolutions on horizontal bands, then short-range motion for each of 16 parts."""

    declaration = replace(
        BASELINE,
        modalities=GREY_IMAGES,
        recipe={**ADAM, "slack": 10},
        mini_recipe=MINI_SGD,
    )
    opengait_prefix = "Backbone.forward_block.feature."

    def __init__(self, classes: int, width: float = 1.0) -> None:
        super().__init__(width)
        channels = self.scaled(32, 64, 128, 128, 256, 256)
        banded = leaky(*(conv(*pair, 3, 3) for pair in pairwise(channels[1:])))
        self.backbone = nn.Sequential(
            stage(1, channels[0], first_size=5),
            stage(channels[0], channels[1]),
            Banded(banded, _BANDS),
        )
        self.short = _MicroMotion(channels[-1], window=3, second_kernel=1)
        self.long = _MicroMotion(channels[-1], window=5, second_kernel=3)
        self.head = PartLinear(_PARTS, channels[-1], channels[-1])

    def encode(self, frames: Tensor, timeline: Timeline) -> Output:
        parts = strip_pool(self.backbone(frames), _PARTS).transpose(1, 2).flatten(1)
        motion = timeline.max(self.short(parts, timeline) + self.long(parts, timeline))
        return Output(self.head(motion.unflatten(1, (_PARTS, -1)).transpose(1, 2)))

    def opengait_weights(self) -> dict[str, Tensor]:
        layers = {"0.0": 0, "0.2": 2, "1.0": 5, "1.2": 7}
        layers |= {f"2.layer.{number}": 10 + number for number in (0, 2, 4, 6)}
        rules: dict[str, str | list[str]] = {
            f"backbone.{ours}": f"Backbone.forward_block.feature.{number}.conv"
            for ours, number in layers.items()
        }
        rules["head.weight"] = "Head.fc_bin"
        # OpenGait has a layer for each part, and this model has one grouped convolution.
        for ours, theirs in (("short", "conv1d3x1"), ("long", "conv1d3x3")):
            for layer, number in (("squeeze", 0), ("expand", 2)):
                rules[f"{ours}.{layer}"] = [
                    f"TFA.pooling_func.{theirs}.{part}.{number}.conv" for part in range(_PARTS)
                ]
        return renamed(self, rules)
