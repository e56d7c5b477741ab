"""CSTL (Huang et al., ICCV 2021). The CCGR authors released no code for it."""

import math
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional

from ccgr_data.training.losses import triplet_and_cross_entropy
from ccgr_data.training.models.base import BASELINE, GaitModel
from ccgr_data.training.models.declaration import ADAM, GREY_IMAGES, Output
from ccgr_data.training.models.layers import PartLinear, PartNorm, check_frame, conv, leaky, stage
from ccgr_data.training.models.timeline import Timeline

if TYPE_CHECKING:
    from ccgr_data.training.recipe import Recipe


def _part_conv(parts: int, inputs: int, outputs: int, window: int = 1) -> PartLinear:
    """A temporal convolution for each part. Its input has `window` frames stacked as channels."""
    layer = PartLinear(parts, window * inputs, outputs)
    bound = math.sqrt(6 / (window * (inputs + parts * outputs)))  # Xavier's, for all parts as one
    nn.init.uniform_(layer.weight, -bound, bound)
    return layer


def _gate(parts: int, inputs: int, outputs: int, *, normed: bool) -> nn.Sequential:
    """A bottleneck whose output, after a sigmoid, is the weight of each frame."""
    hidden = max(1, inputs // 16)
    return nn.Sequential(
        _part_conv(parts, inputs, hidden),
        PartNorm(hidden * parts) if normed else nn.Identity(),
        nn.LeakyReLU(),
        _part_conv(parts, hidden, outputs),
    )


def _with_neighbours(clips: Tensor) -> Tensor:
    """Stack each frame with the previous and next ones: `(N, C, T, P)` to `(N, 3C, T, P)`."""
    padded = functional.pad(clips, (0, 0, 1, 1))
    return torch.cat([padded[:, :, :-2], clips, padded[:, :, 2:]], 1)


def _weighted_mean(values: Tensor, scores: Tensor, timeline: Timeline, scales: int = 1) -> Tensor:
    """Over time, and over `scales` equal groups of channels, weighted by sigmoids of the scores."""
    weights = scores.float().sigmoid()
    total, weight = (
        timeline.mean(frames).unflatten(1, (scales, -1)).sum(1)
        for frames in (values * weights, weights)
    )
    return total / weight.clamp(min=torch.finfo(weight.dtype).tiny)


class CSTL(GaitModel):
    """Each row of the feature map is a part, seen at three scales of time and at its key frame."""

    declaration = replace(
        BASELINE,
        modalities=GREY_IMAGES,
        recipe={**ADAM, "logit_scale": 1.0},
        mini_recipe={"steps": 80_000},
    )

    def __init__(self, classes: int, width: float = 1.0, height: int = 64) -> None:
        super().__init__(width)
        small, medium, channels, embedding = self.scaled(32, 64, 128, 256)
        self.height, parts, stacked = height, height // 2, 3 * channels
        convs = [conv(*pair, 3, 3) for pair in pairwise((1, small, medium))]
        self.backbone = nn.Sequential(
            leaky(*convs), nn.MaxPool2d(2), stage(medium, channels, pool=False)
        )
        self.short = nn.ModuleList(
            nn.Sequential(_part_conv(parts, channels, channels, 3), PartNorm(channels * parts))
            for _ in range(2)
        )
        self.long_gate = _gate(parts, channels, channels, normed=True)
        self.scale_gate = _gate(parts, stacked, stacked, normed=False)
        self.saliency = _gate(parts, stacked, 1, normed=True)
        self.salient = _part_conv(parts, stacked, channels)
        self.head = PartLinear(parts, stacked, embedding)
        self.classifier = nn.Sequential(PartNorm(channels * parts), conv(channels, classes, 1))
        # The authors' Xavier initialisation takes its fans from a weight (1, channels, classes).
        bound = math.sqrt(6 / (channels * classes + classes))
        nn.init.uniform_(self.classifier[1].weight, -bound, bound)  # type: ignore[arg-type]

    def arrange(self, clips: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor | None]:
        check_frame(self, clips, (self.height, clips.shape[-1]))
        return self._as_grey(clips), lengths

    def encode(self, frames: Tensor, timeline: Timeline) -> Output:
        maps = self.backbone(frames)
        single = maps.mean(3) + maps.amax(3)  # (frames, channels, parts), as is all that follows
        once = self.short[0](timeline.across(_with_neighbours, single))
        short = once + self.short[1](timeline.across(_with_neighbours, once))
        long = timeline.spread(
            _weighted_mean(single, self.long_gate(single), timeline).to(single.dtype)
        )

        sums = torch.cat([single, single + short, single + short + long], 1)
        overall = functional.leaky_relu(_weighted_mean(sums, self.scale_gate(sums), timeline, 3))

        scales = torch.cat([single, short, long], 1)
        scores = self.saliency(scales)
        salient = _weighted_mean(self.salient(scales), scores, timeline)
        best_frames = timeline.pad(scores.detach(), -math.inf).argmax(2, keepdim=True)
        selected = timeline.pad(single).take_along_dim(best_frames, 2)[:, :, 0]

        embeddings = self.head(torch.cat([overall, salient, selected], 1).to(single.dtype))
        return Output(embeddings, self.classifier(salient.to(single.dtype)))

    def training_losses(
        self, output: Output, labels: Tensor, recipe: "Recipe"
    ) -> dict[str, Tensor]:
        return triplet_and_cross_entropy(output, labels, recipe, smoothing=0)
