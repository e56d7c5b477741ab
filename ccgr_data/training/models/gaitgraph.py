"""GaitGraph (Teepe et al., ICIP 2021), in OpenGait's form."""

from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional

from ccgr_data.training.augment import Draws, jitter_joints
from ccgr_data.training.losses import contrastive_loss
from ccgr_data.training.models.base import BASELINE, GaitModel
from ccgr_data.training.models.declaration import Output
from ccgr_data.training.models.graph import (
    Bottleneck,
    GraphStem,
    Pointwise,
    TemporalConv,
    as_frames,
    as_rows,
    check_poses,
)
from ccgr_data.training.models.timeline import Timeline

if TYPE_CHECKING:
    from ccgr_data.training.recipe import Recipe

_STRIDES = (1, 1, 2, 1, 2, 1)


class GaitGraph(GaitModel):
    """A residual graph network on the 17 joints. Its embeddings have unit length and no parts."""

    declaration = replace(
        BASELINE,
        modalities=("pose",),
        recipe={
            "frames": 60,
            "augment": True,
            "optimizer": "adam",
            "rate": 0.01,
            "decay": 1e-5,
            "schedule": "one-cycle",
            "steps": 80_000,  # ours: the CCGR authors published no configuration for GaitGraph
        },
    )

    def __init__(self, classes: int, width: float = 1.0) -> None:
        super().__init__(width)
        *channels, embedding = self.scaled(64, 64, 32, 128, 128, 256, 256, 128)
        self.stem = GraphStem(3, channels[0])
        self.stem_temporal = TemporalConv(channels[0])
        self.blocks = nn.ModuleList(
            Bottleneck(*pair, stride)
            for pair, stride in zip(pairwise(channels), _STRIDES, strict=True)
        )
        self.head = Pointwise(channels[-1], embedding)

    def arrange(self, clips: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor | None]:
        check_poses(self, clips)
        return clips.movedim(-1, 1), lengths

    def encode(self, frames: Tensor, timeline: Timeline) -> Output:
        rows = self.stem_temporal(self.stem(as_rows(frames)), timeline, timeline)
        for block in self.blocks:
            rows, timeline = block(rows, timeline)
        return Output(functional.normalize(self.head(timeline.mean(as_frames(rows).mean(2)))))

    def augment(self, clips: Tensor, lengths: Tensor, draws: Draws) -> Tensor:
        """Two views of each clip, with separate noise."""
        return torch.cat([jitter_joints(clips, draws) for _ in range(2)])

    def training_losses(
        self, output: Output, labels: Tensor, recipe: "Recipe"
    ) -> dict[str, Tensor]:
        return {"contrastive": contrastive_loss(output.embeddings, labels)}
