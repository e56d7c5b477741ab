"""A reference trainer for the paper's baselines.

report = train(Recipe.paper("gaitbase", modality="parsing"), "runs/parsing")
model = load_model("runs/parsing")
"""

from ccgr_data.training.embedding import embed
from ccgr_data.training.log import read_log
from ccgr_data.training.loop import train, training_data
from ccgr_data.training.recipes import Recipe, is_mini
from ccgr_data.training.runs import load_model
from ccgr_data.training.settings import Settings
from ccgr_data.training.trainer import Trainer

__all__ = [
    "Recipe",
    "Settings",
    "Trainer",
    "embed",
    "is_mini",
    "load_model",
    "read_log",
    "train",
    "training_data",
]
