"""The parts that OpenGait's recipes for the datasets other than CCGR share."""

from ccgr_data.datasets.info import RecipeValues

#: GaitBase's clips, where they have one length.
UNORDERED_30: RecipeValues = {"frames": 30, "ordered": False}
#: Warp, flip and rotate, as on CCGR-Mini.
WARPED: RecipeValues = {"augment": True, "augmentation": "warp"}
#: Rotate, and black out a rectangle.
ERASED: RecipeValues = {"augment": True, "augmentation": "erase"}


def sgd(batch: tuple[int, int], drops: tuple[int, ...], steps: int) -> RecipeValues:
    return {"optimizer": "sgd", "batch": batch, "steps": steps, "drops": drops}


def deepgaitv2(depths: tuple[int, ...], frames: int = 30) -> RecipeValues:
    return {**WARPED, "frames": frames, "slack": 4, "model_args": {"depths": depths}}
