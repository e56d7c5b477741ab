"""GaitGL (Lin, Zhang and Yu, ICCV 2021)."""

from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from ccgr_data.training.models.base import BASELINE, GaitModel
from ccgr_data.training.models.declaration import ADAM, GREY_IMAGES, MINI_SGD, Output
from ccgr_data.training.models.layers import Banded, PartLinear, batch_norm, conv, leaky
from ccgr_data.training.models.renaming import renamed
from ccgr_data.training.models.timeline import Timeline, is_exporting, take_frames

_PARTS = 64
_STRIDE = 3


def generalised_mean(rows: Tensor, exponent: Tensor) -> Tensor:
    """Over the last axis. Each row's peak is factored out, or a blank row's powers underflow."""
    rows = rows.clamp(min=1e-6)
    peaks = rows.detach().amax(-1)
    return peaks * (rows / peaks[..., None]).pow(exponent).mean(-1).pow(1 / exponent)


class _GlobalLocal(nn.Module):
    """One 3-D convolution on the whole map and another on its halves, added or stacked."""

    def __init__(self, inputs: int, outputs: int, *, stacked: bool) -> None:
        super().__init__()
        self.whole = leaky(conv(inputs, outputs, 3, 3, 3))
        self.halves = leaky(Banded(conv(inputs, outputs, 3, 3, 3), 2))
        self.stacked = stacked

    def forward(self, clips: Tensor) -> Tensor:
        whole, halves = self.whole(clips), self.halves(clips)
        return torch.cat([whole, halves], -2) if self.stacked else whole + halves


class GaitGL(GaitModel):
    """3-D convolutions on the whole body and on its halves, pooled into 64 rows."""

    declaration = replace(
        BASELINE,
        modalities=GREY_IMAGES,
        recipe={**ADAM, "logit_scale": 1.0},
        mini_recipe=MINI_SGD,
        flatten_on_full=True,
    )
    opengait_prefix = "conv3d."

    def __init__(self, classes: int, width: float = 1.0) -> None:
        super().__init__(width)
        channels = self.scaled(32, 64, 64, 128, 128, 256, 256)
        first, last = channels[0], channels[-1]
        self.stem = nn.ModuleList(leaky(conv(inputs, first, 3, 3, 3)) for inputs in (1, first))
        self.shorten = leaky(conv(first, first, _STRIDE, 1, 1, stride=(_STRIDE, 1, 1), padding=0))
        self.layers = nn.ModuleList(
            _GlobalLocal(*pair, stacked=number == 5)
            for number, pair in enumerate(pairwise(channels))
        )
        self.exponent = nn.Parameter(torch.tensor([6.5]))
        self.head = nn.Sequential(PartLinear(_PARTS, last, last), batch_norm(last, 1))
        self.classifier = PartLinear(_PARTS, last, classes)

    def recomputed_layers(self) -> list[nn.Module]:
        return [*self.stem, *self.layers]

    def arrange(self, clips: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Repeat short clips whole, until they fill one temporal stride."""
        if lengths is None:
            if clips.shape[1] < _STRIDE:
                clips = torch.cat([clips] * -(-_STRIDE // clips.shape[1]), 1)
        elif is_exporting() or lengths.min() < _STRIDE:
            times = torch.arange(max(clips.shape[1], _STRIDE + 1)) % lengths[:, None]
            repeats = (_STRIDE + lengths - 1) // lengths
            clips, lengths = take_frames(clips, times), lengths * repeats
        return super().arrange(clips, lengths)

    def encode(self, frames: Tensor, timeline: Timeline) -> Output:
        for layer in self.stem:
            frames = timeline.across(layer, frames)
        clips = self.shorten(timeline.pad(frames))
        timeline = timeline.strided(_STRIDE, partial=False)
        frames = timeline.stack(clips)
        for number, layer in enumerate(self.layers):
            frames = timeline.across(layer, frames)
            if number == 1:
                frames = functional.max_pool2d(frames, 2)
        rows = timeline.max(frames).float().unflatten(2, (_PARTS, -1)).flatten(3)
        embeddings = self.head(generalised_mean(rows, self.exponent))
        return Output(embeddings, self.classifier(embeddings))

    def opengait_weights(self) -> dict[str, Tensor]:
        rules = {
            "stem.0.0": "conv3d.0.conv3d",
            "stem.1.0": "conv3d.2.conv3d",
            "shorten.0": "LTA.0.conv3d",
            "head.0.weight": "Head0.fc_bin",
            "head.1": "Bn",
            "classifier.weight": "Head1.fc_bin",
            "exponent": "HPP.p",
        }
        names = (f"GLConv{pair}.{place}" for pair in ("A0", "A1", "B2") for place in (0, 1))
        for number, name in enumerate(names):
            rules[f"layers.{number}.whole.0"] = f"{name}.global_conv3d.conv3d"
            rules[f"layers.{number}.halves.0.layer"] = f"{name}.local_conv3d.conv3d"
        return renamed(self, rules)
