"""GaitBase (Fan et al., CVPR 2023)."""

from dataclasses import replace

from torch import Tensor

from ccgr_data.training.models.base import BASELINE
from ccgr_data.training.models.declaration import GREY_IMAGES, MINI_SGD
from ccgr_data.training.models.renaming import renamed
from ccgr_data.training.models.resnet import OPENGAIT_BLOCK, OPENGAIT_HEAD, ResNet, block_rules


class GaitBase(ResNet):
    """One block in each stage, with no temporal layers."""

    declaration = replace(
        BASELINE,
        modalities=GREY_IMAGES,
        recipe={"frames": (20, 40), "ordered": False, "logit_scale": 16.0},
        mini_recipe={**MINI_SGD, "augment": True},
        longest=720,
    )
    opengait_prefix = "Backbone.forward_block.conv1."
    depths = (1, 1, 1, 1)
    temporal = (False, False, False, False)

    def opengait_weights(self) -> dict[str, Tensor]:
        backbone = "Backbone.forward_block"
        rules = {"stem.0": f"{backbone}.conv1.conv", "stem.1": f"{backbone}.bn1"}
        for number in range(len(self.blocks)):
            rules |= block_rules(number, f"{backbone}.layer{number + 1}.0", OPENGAIT_BLOCK)
        return renamed(self, rules | OPENGAIT_HEAD)
