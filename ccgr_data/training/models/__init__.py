"""The paper's baselines. Each is built as `Model(classes, width=1.0)`."""

from collections.abc import Callable

from ccgr_data.training.models.base import GaitModel, Output
from ccgr_data.training.models.gaitbase import DeepGaitV2, GaitBase
from ccgr_data.training.models.gaitgl import GaitGL
from ccgr_data.training.models.gaitgraph import GaitGraph
from ccgr_data.training.models.gaitpart import GaitPart
from ccgr_data.training.models.gaitset import GaitSet

__all__ = [
    "MODELS",
    "DeepGaitV2",
    "GaitBase",
    "GaitGL",
    "GaitGraph",
    "GaitModel",
    "GaitPart",
    "GaitSet",
    "Output",
]

MODELS: dict[str, Callable[[int, float], GaitModel]] = {
    "gaitbase": GaitBase,
    "deepgaitv2": DeepGaitV2,
    "gaitset": GaitSet,
    "gaitpart": GaitPart,
    "gaitgl": GaitGL,
    "gaitgraph": GaitGraph,
}
