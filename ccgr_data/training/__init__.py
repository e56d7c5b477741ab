"""Training and embedding, with the paper's baselines or any `nn.Module`.

report = train(Recipe.paper(Mine, modality="parsing"), "runs/mine")
model = load_model("runs/mine", Mine)
"""

from ccgr_data.training import losses
from ccgr_data.training.data import training_data
from ccgr_data.training.embedding import embed, embed_model, embed_sequence, load_model
from ccgr_data.training.models import Declaration, Output
from ccgr_data.training.recipe import Recipe
from ccgr_data.training.run.checkpoint import export
from ccgr_data.training.run.log import read_log
from ccgr_data.training.settings import Settings
from ccgr_data.training.train import train
from ccgr_data.training.trainer import Trainer

__all__ = [
    "Declaration",
    "Output",
    "Recipe",
    "Settings",
    "Trainer",
    "embed",
    "embed_model",
    "embed_sequence",
    "export",
    "load_model",
    "losses",
    "read_log",
    "train",
    "training_data",
]
