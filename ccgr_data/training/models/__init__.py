"""The paper's baselines, and BiggerGait. Each is one file, and is built as `Model(classes)`."""

from ccgr_data.training.models.base import GaitModel
from ccgr_data.training.models.biggergait import BiggerGait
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
from ccgr_data.training.models.registry import BASELINES, DEFAULT_MODEL, model_class

__all__ = [
    "CSTL",
    "DEFAULT_MODEL",
    "MODELS",
    "BiggerGait",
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

#: The paper's baselines, each by its name in lower case.
MODELS = {name: model_class(name) for name in BASELINES}
