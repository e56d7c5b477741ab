"""DeepGaitV2 (Fan et al., 2023), in its pseudo-3-D form."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from ccgr_data.errors import UsageError
from ccgr_data.training.models.gaitbase import GaitBase
from ccgr_data.training.models.renaming import renamed
from ccgr_data.training.models.resnet import OPENGAIT_BLOCK, OPENGAIT_HEAD, ResNet, block_rules

_OPENGAIT_BLOCK_NAME = re.compile(r"layer([1-4])\.(?:forward_block\.)?(\d+)\.")
_OPENGAIT_TEMPORAL_BLOCK = OPENGAIT_BLOCK | {
    "first.0": "conv1.forward_block.0",
    "first.1": "conv1.forward_block.1",
    "second.0": "conv2.forward_block.0",
    "second.1": "conv2.forward_block.1",
    "temporal": "shortcut3d",
    "temporal_norm": "sbn",
}


class DeepGaitV2(ResNet):
    """GaitBase with more blocks, which have temporal convolutions after the first stage."""

    declaration = replace(GaitBase.declaration, recipe={"slack": 4, "logit_scale": 16.0})
    opengait_prefix = "layer0."
    temporal = (False, True, True, True)

    def __init__(
        self, classes: int, width: float = 1.0, depths: Sequence[int] = (1, 4, 4, 1)
    ) -> None:
        """`depths` has the number of blocks in each stage."""
        self.depths = tuple(depths) if isinstance(depths, Sequence) else ()
        if len(self.depths) != 4 or not all(type(n) is int and 1 <= n <= 64 for n in self.depths):
            raise UsageError(
                f"depths gives each of four stages 1 to 64 blocks, as (1, 4, 4, 1); got {depths!r}."
            )
        super().__init__(classes, width)

    @staticmethod
    def opengait_arguments(weights: Mapping[str, Tensor]) -> dict[str, object]:
        blocks = {found.groups() for key in weights if (found := _OPENGAIT_BLOCK_NAME.match(key))}
        return {"depths": tuple(sum(stage == n for stage, _ in blocks) or 1 for n in "1234")}

    def opengait_weights(self) -> dict[str, Tensor]:
        rules = {"stem.0": "layer0.forward_block.0", "stem.1": "layer0.forward_block.1"}
        places = [(n, place) for n, depth in enumerate(self.depths, 1) for place in range(depth)]
        for number, (stage, place) in enumerate(places):
            if stage == 1:
                rules |= block_rules(number, f"layer1.forward_block.{place}", OPENGAIT_BLOCK)
            else:
                rules |= block_rules(number, f"layer{stage}.{place}", _OPENGAIT_TEMPORAL_BLOCK)
        # OpenGait's shortcuts are 3-D convolutions.
        return {
            name: weight[..., None] if name.endswith("downsample.0.weight") else weight
            for name, weight in renamed(self, rules | OPENGAIT_HEAD).items()
        }
