"""DeepGaitV2 (Fan et al., 2023), in its pseudo-3-D form."""

from dataclasses import replace

from torch import Tensor

from ccgr_data.training.models.gaitbase import GaitBase
from ccgr_data.training.models.renaming import renamed
from ccgr_data.training.models.resnet import OPENGAIT_BLOCK, OPENGAIT_HEAD, ResNet, block_rules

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
    depths = (1, 4, 4, 1)
    temporal = (False, True, True, True)

    def opengait_weights(self) -> dict[str, Tensor]:
        rules = {"stem.0": "layer0.forward_block.0", "stem.1": "layer0.forward_block.1"}
        rules |= block_rules(0, "layer1.forward_block.0", OPENGAIT_BLOCK)
        later = enumerate(self.depths[1:], 2)
        names = [f"layer{stage}.{place}" for stage, depth in later for place in range(depth)]
        for number, name in enumerate(names, 1):
            rules |= block_rules(number, name, _OPENGAIT_TEMPORAL_BLOCK)
        # OpenGait's shortcuts are 3-D convolutions.
        return {
            name: weight[..., None] if name.endswith("downsample.0.weight") else weight
            for name, weight in renamed(self, rules | OPENGAIT_HEAD).items()
        }
