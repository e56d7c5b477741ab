"""Everything that decides what a run learns, with the paper's values as defaults."""

from collections.abc import Mapping
from copy import deepcopy
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from pydantic import (
    Field,
    PositiveInt,
    PrivateAttr,
    SerializerFunctionWrapHandler,
    ValidationError,
    model_serializer,
    model_validator,
)
from pydantic_core import ErrorDetails
from torch import nn

from ccgr_data._runtime.names import Record, choose
from ccgr_data._runtime.user_code import files_to_keep
from ccgr_data.datasets import DATASETS, DatasetInfo, dataset_named
from ccgr_data.datasets.ccgr import CCGR, CCGR_MINI
from ccgr_data.datasets.info import RecipeValues
from ccgr_data.errors import UsageError
from ccgr_data.modalities import MODALITIES, RGBFit, modalities_named
from ccgr_data.selection import as_list
from ccgr_data.training.augment import Augmentation
from ccgr_data.training.models.declaration import declaration_of
from ccgr_data.training.models.registry import BUILT_IN, DEFAULT_MODEL, Model, model_class, name_of
from ccgr_data.training.recipe_values import changed, layered, published

_Several = Annotated[int, Field(ge=2, le=1024)]
_Length = Annotated[int, Field(ge=1, le=720)]
_Side = Annotated[int, Field(ge=1, le=4096)]
_Count = Annotated[int, Field(ge=0)]
_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_NotNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]


def _option(default: object, description: str, **typed: str) -> Any:
    """A field that is also an option of `ccgr train`. `typed` says how it is written there."""
    return Field(default, description=description, json_schema_extra={**typed})


class _Request(NamedTuple):
    """What `Recipe.paper` was asked for, which gives a recipe for each dataset."""

    network: type[nn.Module]
    like: type[nn.Module]  #: the model whose recipes it follows
    changes: tuple[RecipeValues, ...]


class Recipe(Record):
    """A model and how to train it. Start from the paper's, and change what you need.

    Recipe.paper(Mine, modality=["silhouette", "pose"], steps=2000, model_args={"size": 6})

    Until its dataset is known, a recipe has only the fields that are the same on all datasets.
    """

    model: str
    model_args: dict[str, Any] = Field(default={})
    modality: str = _option("silhouette", "The model's input. For several: silhouette,pose.")
    width: Annotated[_Positive, Field(le=8)] = _option(
        1.0, "Scales the channels of a baseline. 0.125 suits a CPU."
    )
    batch: tuple[_Several, _Several] = _option(
        (8, 16), "P subjects x K sequences, over all ranks.", form=r"\d+x\d+", example="8x16"
    )
    balanced: bool = _option(
        True, "Sample P subjects x K sequences. If false, sample P * K sequences uniformly."
    )
    frames: tuple[_Length, _Length] = _option(
        (30, 30), "Frames in a clip.", form=r"\d+(-\d+)?", example="30 or 20-40"
    )
    ordered: bool = _option(True, "Keep a clip's frames in order.", opposite="unordered")
    slack: _Count = _option(0, "Frames that an ordered clip may skip.")
    rgb_size: tuple[_Side, _Side] = _option(
        (128, 64), "Height x width of RGB frames.", form=r"\d+x\d+", example="128x64"
    )
    rgb_fit: RGBFit = _option("stretch", "How RGB frames get that size: stretch, frame or person.")
    augment: bool = _option(False, "Augment images, and add noise to poses.")
    augmentation: Augmentation = _option(
        "warp", "How to augment images: warp (also flips and rotates) or erase (also rotates)."
    )
    margin: _NotNegative = _option(0.2, "The margin of the triplet loss.")
    logit_scale: _Positive = _option(16.0, "Multiplies the logits before cross-entropy.")
    optimizer: Literal["sgd", "adam", "adamw"] = _option(
        "sgd", "The optimizer: sgd, adam or adamw."
    )
    rate: _Positive = _option(0.1, "The peak learning rate.")
    decay: _NotNegative = _option(5e-4, "Weight decay.")
    steps: PositiveInt = _option(240_000, "Optimizer steps. The drops move in proportion.")
    schedule: Literal["drops", "cosine", "constant", "one-cycle"] = _option(
        "drops", "The learning rate schedule: drops, cosine, constant or one-cycle."
    )
    drops: tuple[PositiveInt, ...] = _option(
        (100_000, 140_000, 170_000),
        "Steps at which the learning rate falls tenfold.",
        form=r"(\d+(,\d+)*)?",
        example="500,800",
    )
    warmup: _Count = _option(0, "Steps over which the learning rate rises linearly at the start.")
    clip_norm: _NotNegative = _option(0.0, "Clip the gradient to this norm. 0 turns that off.")
    accumulate: Annotated[int, Field(ge=1, le=4096)] = _option(
        1, "Batches whose gradients are averaged for each optimizer step."
    )
    seed: Annotated[int, Field(ge=0, lt=2**63)] = _option(
        0, "Seeds the weights, the batches and the augmentation."
    )

    # None of these is saved: a run's files never say what code to import.
    _model_class: type[nn.Module] | None = PrivateAttr(None)
    _request: _Request | None = PrivateAttr(None)  # until the dataset is known
    _source: str = PrivateAttr("")

    @classmethod
    def paper(
        cls,
        model: Model = DEFAULT_MODEL,
        *,
        like: str | None = None,
        dataset: str | DatasetInfo | None = None,
        mini: bool | None = None,
        **changes: object,
    ) -> "Recipe":
        """A model's own recipe, or that of the baseline `like`. Changes that are None are ignored.

        Without `dataset`, `train` takes the recipe for its store's. `mini` chooses between CCGR's
        two. Values that depend on a change follow it, unless they are given too: the drops keep
        their places in a run of another length, and another optimizer brings its rate and decay.
        """
        if dataset is not None and mini is not None:
            raise UsageError(f"mini names a dataset too. Give only one; got {dataset!r} as well.")
        network = model_class(model)
        files_to_keep(network)  # reads them now, in case they are edited before the run starts
        followed = model_class(choose("model for like", like, BUILT_IN)) if like else network
        declared = declaration_of(network).recipe
        # These belong to the network, so they are never taken from `like`.
        fixed = {
            "logit_scale": declared.get("logit_scale", 16 if name_of(network) in BUILT_IN else 1),
            "modality": declared.get("modality"),
        }
        given = {name: value for name, value in changes.items() if value is not None}
        request = _Request(network, followed, (fixed | given,))
        if dataset is not None:
            return cls._on(request, dataset)
        recipe = cls._on_any_dataset(request)
        return recipe if mini is None else recipe.for_store(mini=mini)

    def for_dataset(self, dataset: str | DatasetInfo) -> "Recipe":
        """The whole recipe, as `train` uses it: `recipe.for_dataset(ds.dataset)`.

        A recipe that already has its dataset is returned as it is.
        """
        return self._on(self._request, dataset) if self._request else self

    def for_store(self, *, mini: bool) -> "Recipe":
        """`for_dataset`, for CCGR-Mini or the full set."""
        return self.for_dataset(CCGR_MINI if mini else CCGR)

    def model_copy(
        self, *, update: Mapping[str, Any] | None = None, deep: bool = False
    ) -> "Recipe":
        """A copy with changes that are checked and followed as in `paper`."""
        update = update or {}
        if update.get("model", self.model) != self.model:
            raise UsageError("A recipe keeps its model. For another, call Recipe.paper.")
        if request := self._request:
            return self._on_any_dataset(request._replace(changes=(*request.changes, update)))
        return self._of(self._model_class, changed(dict(self), update), self._source)

    @property
    def depends_on_store(self) -> bool:
        """Whether it lacks fields, which `for_dataset` fills in."""
        return len(vars(self)) < len(_DEFAULTS)

    @property
    def source(self) -> str:
        """A sentence that says whose recipe it is. Empty until `for_dataset`, and in saved runs."""
        return self._source

    @classmethod
    def _on(cls, request: _Request, dataset: str | DatasetInfo) -> "Recipe":
        dataset = dataset_named(dataset) if isinstance(dataset, str) else dataset
        values, source = published(_DEFAULTS, request.like, dataset)
        arguments = values["model_args"] if request.like is request.network else {}
        values |= {"model": name_of(request.network), "model_args": arguments}
        values = layered(values, *request.changes)
        if isinstance(given := values["model_args"], dict):
            values["model_args"] = arguments | given
        return cls._of(request.network, values, f"The recipe is based on {source}.")

    @classmethod
    def _on_any_dataset(cls, request: _Request) -> "Recipe":
        """Only the fields that all datasets agree on, so that it shows no value that is wrong."""
        recipe, *others = (cls._on(request, dataset) for dataset in DATASETS.values())
        for name, value in list(recipe):
            if any(getattr(other, name) != value for other in others):
                del vars(recipe)[name]
        recipe._request, recipe._source = deepcopy(request), ""
        return recipe

    @classmethod
    def _of(cls, network: type[nn.Module] | None, values: dict[str, Any], source: str) -> "Recipe":
        if len(frames := as_list(values["frames"])) == 1:
            values["frames"] = frames * 2
        if network:
            values["modality"] = _modality(network, values["modality"])
        _check_plain(values["model_args"])
        try:
            recipe = cls.model_validate(deepcopy(values))
        except ValidationError as error:
            raise UsageError(" ".join(map(_explain, error.errors()))) from None
        recipe._model_class, recipe._source = network, source
        return recipe

    if not TYPE_CHECKING:  # or mypy would accept any attribute

        def __getattr__(self, name: str) -> Any:
            if name in type(self).model_fields:
                raise UsageError(
                    f"This recipe's {name} depends on the dataset. Name that with "
                    "Recipe.paper(..., dataset=NAME), or call recipe.for_dataset(ds.dataset)."
                )
            return super().__getattr__(name)

    @property
    def modalities(self) -> list[str]:
        return self.modality.split(",")

    def network(self, given: Model | None = None) -> type[nn.Module]:
        """The model's class. A recipe read from a run knows it only if it is built in."""
        if found := given or self._model_class or (self.model in BUILT_IN and self.model):
            return model_class(found)
        name = self.model.split()[0]
        raise UsageError(
            f"This run trained a model of your own, {name}, and opening a run never imports code. "
            f"Pass the model again: --model FILE.py:{name}, or model={name} in Python."
        )

    @model_serializer(mode="wrap")
    def _without_usual_augmentation(self, dump: SerializerFunctionWrapHandler) -> Any:
        """A run's digest covers these values, and runs of release 0.3.0 lack this field."""
        return {
            name: value
            for name, value in dump(self).items()
            if (name, value) != ("augmentation", "warp")
        }

    @model_validator(mode="after")
    def _frames_run_upwards(self) -> "Recipe":
        if self.frames[0] > self.frames[1]:
            raise ValueError(f"frames runs from fewest to most; got {self.frames}.")
        return self


_DEFAULTS = {name: field.default for name, field in Recipe.model_fields.items()}


def _modality(network: type[nn.Module], given: object) -> str:
    """The modalities given, with the built-in ones first, if the model takes them."""
    accepted = declaration_of(network).modalities
    named = modalities_named(map(str, as_list(given or ()))) or [*(accepted or MODALITIES)][:1]
    modality = ",".join(
        name for name in dict.fromkeys([*MODALITIES, *sorted(named)]) if name in named
    )
    is_derived = len(named) == 1 and modality not in MODALITIES  # only the store knows its form
    if accepted and modality not in accepted and not is_derived:
        raise UsageError(f"{name_of(network)} takes {' or '.join(accepted)}; got {modality}.")
    return modality


def _check_plain(value: Any) -> None:
    """Subclasses are refused too, since a checkpoint could not give them back unchanged."""
    if type(value) in (list, tuple, dict):
        for item in value.items() if type(value) is dict else value:
            _check_plain(item)
    elif type(value) not in (type(None), bool, int, float, str):
        raise UsageError(
            "model_args are saved with the run, so they are numbers, text, None, and lists, tuples "
            f"and dicts of those; got a {type(value).__name__}: {value!r:.80}."
        )


def _explain(fault: ErrorDetails) -> str:
    if not fault["loc"]:
        return str(fault["ctx"]["error"])
    return f"{fault['loc'][0]}: {fault['msg']}; got {fault['input']!r}."
