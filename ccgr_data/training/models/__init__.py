"""The paper's baselines. Each is one file, and is built as `Model(classes, width=1.0)`."""

from ccgr_data.training.models.base import GaitModel
from ccgr_data.training.models.cstl import CSTL
from ccgr_data.training.models.declaration import Declaration, Output
from ccgr_data.training.models.deepgaitv2 import DeepGaitV2
from ccgr_data.training.models.gaitbase import GaitBase
from ccgr_data.training.models.gaitgl import GaitGL
from ccgr_data.training.models.gaitgraph import GaitGraph
from ccgr_data.training.models.gaitgraph2 import GaitGraph2
from ccgr_data.training.models.gaitpart import GaitPart
from ccgr_data.training.models.gaitset import GaitSet
from ccgr_data.training.models.geinet import GEINet

__all__ = [
    "CSTL",
    "DEFAULT_MODEL",
    "MODELS",
    "Declaration",
    "DeepGaitV2",
    "GEINet",
    "GaitBase",
    "GaitGL",
    "GaitGraph",
    "GaitGraph2",
    "GaitModel",
    "GaitPart",
    "GaitSet",
    "Output",
]

_BASELINES = (GaitBase, DeepGaitV2, GaitSet, GaitPart, GaitGL, GEINet, CSTL, GaitGraph, GaitGraph2)

#: Each baseline by its name in lower case.
MODELS: dict[str, type[GaitModel]] = {model.__name__.lower(): model for model in _BASELINES}
DEFAULT_MODEL = "gaitbase"
