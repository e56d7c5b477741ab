"""What a model tells the trainer about itself. Baselines and users' models say it the same way.

Any `nn.Module` whose `forward(clips)` returns embeddings will do. All the rest is optional. After
the first argument, a method gets those that it names:

    declaration = Declaration(...)
    def forward(self, clips, lengths, labels, batch): ...  # labels is None in testing
    def training_losses(self, output, labels, recipe, batch): ...  # a loss, or a dict of terms
    def configure_optimizer(self, recipe): ...          # an optimizer, or (optimizer, scheduler)
    def augment(self, clips, lengths, draws, batch): ...  # one or more views of the batch
    def test_embeddings(self, clips, lengths, batch): ...  # if testing differs from `forward`
    def recomputed_layers(self): ...                    # the submodules that `recompute` wraps
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from ccgr_data.datasets.ccgr import CCGR_MINI
from ccgr_data.datasets.info import RecipeValues

#: The authors' schedules, as values of a `Recipe`. Those of SGD are the recipe's defaults.
ADAM: RecipeValues = {"optimizer": "adam", "steps": 320_000, "drops": (200_000,)}
MINI_SGD: RecipeValues = CCGR_MINI.schedule

GREY_IMAGES = ("silhouette", "parsing")


class Output(NamedTuple):
    embeddings: Tensor  #: (N, channels, parts), or (N, channels)
    logits: Tensor | None = None  #: (N, classes, parts) or (N, classes), if there is a classifier


@dataclass(frozen=True, kw_only=True)
class Declaration:
    """A model's inputs, recipes and scoring. The defaults are safe for any network."""

    #: The model takes one of these modalities, by default the first. Empty: any, one or several.
    modalities: tuple[str, ...] = ()
    #: Whether poses come as they are stored, and not through `transforms.normalize_pose`.
    raw_pose: bool = False
    #: Whether frames past a clip's length have no effect. If not, the model never sees any.
    handles_padding: bool = False
    #: Whether a GPU trains it in float16 by default.
    half_precision: bool = True
    #: The values in which its recipe differs from the defaults of `Recipe`.
    recipe: RecipeValues = field(default_factory=dict)
    #: Further changes on CCGR-Mini, which recipes for other datasets start from too.
    mini_recipe: RecipeValues = field(default_factory=dict)
    #: Test sequences are cut at this many frames. None: they are whole.
    longest: int | None = None
    metric: Literal["euclidean", "cosine"] = "euclidean"
    #: Whether its parts are joined into one vector for scoring on the full set. On Mini, never.
    flatten_on_full: bool = False
    #: Frozen submodules that the constructor rebuilds, by name. Checkpoints hold only a digest.
    unsaved: tuple[str, ...] = ()
    #: Whether the model has a `fold_norms()` method, which merges its BatchNorm layers into their
    #: convolutions. A GPU then embeds with a folded copy, in float16 if `half_precision` is true.
    fold_norms: bool = False
    #: Whether the recipe's optimizer is built with `fused=True`.
    fused_optimizer: bool = False
    #: Whether `lengths` stays on the CPU, where reading it does not wait for the GPU.
    cpu_lengths: bool = False
    #: Fields of its output, besides embeddings and logits, that are joined over the ranks.
    gathered: tuple[str, ...] = ()
    #: More arguments for `DistributedDataParallel`, such as `{"static_graph": True}`.
    ddp: Mapping[str, Any] = field(default_factory=dict)
    #: Whether its BatchNorm layers become `SyncBatchNorm` on several GPUs.
    sync_batchnorm: bool = True


def declaration_of(model: nn.Module | type[nn.Module]) -> Declaration:
    return getattr(model, "declaration", None) or Declaration()


def method_of(model: nn.Module, name: str) -> Callable[..., Any] | None:
    """One of the optional methods. A layer that happens to have its name is not taken for it."""
    return getattr(model, name) if hasattr(type(model), name) else None
