"""GaitGraph2 (Teepe et al., CVPRW 2022), in OpenGait's form."""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional

from ccgr_data._runtime.devices import upload
from ccgr_data.catalog import JOINTS
from ccgr_data.training.augment import OTHER_SIDE, Draws
from ccgr_data.training.losses import distance_contrastive_loss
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
from ccgr_data.training.models.timeline import Timeline, take_frames

if TYPE_CHECKING:
    from ccgr_data.training.recipe import Recipe

_FRAMES = 60
_BRANCH_CHANNELS = 5
_PARENTS = torch.tensor([5, 0, 0, 1, 2, 0, 0, 5, 6, 7, 8, 5, 6, 11, 12, 13, 14])


def branches(poses: Tensor, lengths: Tensor | None) -> Tensor:
    """Joints, motion and bones, five channels each: `(N, T, 17, 3)` to `(N, T, 17, 15)`.

    The empty channels, and the missing x beside the last y of each, are as in the authors' code.
    """
    points, confidence = poses.nan_to_num(0, 0, 0).split([2, 1], 3)
    empty = torch.zeros_like(confidence)
    ends = poses.shape[1] if lengths is None else lengths[:, None]
    has_motion = upload(torch.arange(poses.shape[1])[None] < ends - 2, poses.device)
    step, two_steps = (
        (points.roll(-ahead, 1) - points).where(has_motion[:, :, None, None], 0) for ahead in (1, 2)
    )
    bones = points - points[:, :, upload(_PARENTS, poses.device)]
    angles = (bones[..., 1:] / (bones.norm(dim=3, keepdim=True) + 1e-4)).clamp(-1, 1).acos()
    joints = [points, confidence, points - points[:, :, :1]]
    motion = [step, empty, confidence, two_steps[..., 1:]]
    return torch.cat([*joints, *motion, bones, empty, confidence, angles], 3)


def _swap_sides(poses: Tensor) -> Tensor:
    return poses[:, :, upload(OTHER_SIDE, poses.device)]


class _Branch(nn.Module):
    def __init__(self, wide: int, narrow: int) -> None:
        super().__init__()
        self.graph = GraphStem(_BRANCH_CHANNELS, wide)
        self.temporal = TemporalConv(wide)
        self.block = Bottleneck(wide, narrow)

    def forward(self, rows: Tensor, timeline: Timeline) -> Tensor:
        return self.block(self.temporal(self.graph(rows), timeline, timeline), timeline)[0]


class GaitGraph2(GaitModel):
    """A graph network with a branch each for joints, motion and bones."""

    declaration = replace(
        BASELINE,
        modalities=("pose",),
        raw_pose=True,
        half_precision=False,  # pixel coordinates need more digits than float16 has
        recipe={
            "batch": (48, 16),
            "balanced": False,
            "frames": _FRAMES,
            "augment": True,
            "optimizer": "adamw",
            "rate": 0.005,
            "decay": 1e-5,
            "schedule": "one-cycle",
            "steps": 50_000,  # ours: the CCGR authors published no configuration for GaitGraph2
        },
        metric="cosine",
    )

    def __init__(self, classes: int, width: float = 1.0) -> None:
        super().__init__(width)
        wide, narrow, middle, last, embedding = self.scaled(64, 32, 128, 256, 128)
        self.branches = nn.ModuleList(_Branch(wide, narrow) for _ in range(3))
        self.blocks = nn.ModuleList(
            [Bottleneck(3 * narrow, middle, 2), Bottleneck(middle, last, 2)]
        )
        self.head = Pointwise(last, embedding)

    def arrange(self, clips: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor | None]:
        check_poses(self, clips)
        return branches(clips, lengths).movedim(-1, 1), lengths

    def encode(self, frames: Tensor, timeline: Timeline) -> Output:
        inputs = zip(self.branches, as_rows(frames).split(_BRANCH_CHANNELS, 1), strict=True)
        rows = torch.cat([branch(own, timeline) for branch, own in inputs], 1)
        for block in self.blocks:
            rows, timeline = block(rows, timeline)
        return Output(self.head(timeline.mean(as_frames(rows).mean(2))))

    def augment(self, clips: Tensor, lengths: Tensor, draws: Draws) -> Tensor:
        """Reverse time, swap sides in some frames, add noise, and shift the whole clip."""
        length = clips.shape[1]
        backwards = take_frames(clips, (lengths[:, None] - 1 - torch.arange(length)).clamp(min=0))
        clips = backwards.where(draws.uniform(1, 1, 1) < 0.5, clips)
        swapped = draws.uniform(1, 1, frames=length) < 0.1
        clips = _swap_sides(clips).where(swapped, clips)
        across, down = (limit * (2 * draws.uniform(1, 1, 1) - 1) for limit in (4, 1))
        moves = 0.25 * draws.normal(1, len(JOINTS), 2) + torch.cat([across, down], 3)
        noise = 0.05 * draws.normal(len(JOINTS), 3, frames=length)
        return clips + functional.pad(moves, (0, 1)) + noise

    def training_losses(
        self, output: Output, labels: Tensor, recipe: "Recipe"
    ) -> dict[str, Tensor]:
        return {"contrastive": distance_contrastive_loss(output.embeddings, labels)}

    def test_embeddings(self, clips: Tensor, lengths: Tensor) -> Tensor:
        """Joins the embeddings of the central 60 frames: plain, reversed, and sides swapped."""
        starts = (lengths - _FRAMES).clamp(min=0) // 2
        clips = take_frames(clips, (starts[:, None] + torch.arange(_FRAMES)) % lengths[:, None])
        views = torch.cat([clips, clips.flip(1), _swap_sides(clips)])
        return torch.cat(self(views).embeddings.chunk(3), 1)
