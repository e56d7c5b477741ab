"""GaitSet (Chao et al., AAAI 2019)."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from ccgr_data.training.models.base import BASELINE, GaitModel
from ccgr_data.training.models.declaration import ADAM, GREY_IMAGES, MINI_SGD, Output
from ccgr_data.training.models.layers import PartLinear, stage, strip_pool
from ccgr_data.training.models.renaming import renamed
from ccgr_data.training.models.timeline import Timeline

_PYRAMID = (16, 8, 4, 2, 1)


class GaitSet(GaitModel):
    """Treats a clip as a set of frames, with a second branch on their running maximum."""

    declaration = replace(
        BASELINE,
        modalities=GREY_IMAGES,
        recipe={**ADAM, "ordered": False},
        mini_recipe=MINI_SGD,
        flatten_on_full=True,
    )
    opengait_prefix = "set_block1."

    def __init__(self, classes: int, width: float = 1.0) -> None:
        super().__init__(width)
        small, medium, large = self.scaled(64, 128, 256)
        self.stem = stage(1, small, first_size=5)
        self.frame_stages, self.set_stages = (
            nn.ModuleList([stage(small, medium), stage(medium, large, pool=False)])
            for _ in range(2)
        )
        self.head = PartLinear(2 * sum(_PYRAMID), large, large)

    def encode(self, frames: Tensor, timeline: Timeline) -> Output:
        frames = self.stem(frames)
        pooled = whole = timeline.max(frames)
        for frame_stage, set_stage in zip(self.frame_stages, self.set_stages, strict=True):
            frames = frame_stage(frames)
            pooled = timeline.max(frames)
            whole = set_stage(whole) + pooled
        parts = torch.cat([strip_pool(pooled, *_PYRAMID), strip_pool(whole, *_PYRAMID)], 2)
        return Output(self.head(parts))

    def opengait_weights(self) -> dict[str, Tensor]:
        stages = {
            "stem": "set_block1.forward_block",
            "frame_stages.0": "set_block2.forward_block",
            "frame_stages.1": "set_block3.forward_block",
            "set_stages.0": "gl_block2",
            "set_stages.1": "gl_block3",
        }
        rules = {f"{ours}.{n}": f"{name}.{n}.conv" for ours, name in stages.items() for n in (0, 2)}
        return renamed(self, rules | {"head.weight": "Head.fc_bin"})
