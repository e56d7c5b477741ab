"""Everything that decides what a run learns, with the paper's values as defaults."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, PrivateAttr, ValidationError, model_validator
from pydantic_core import ErrorDetails
from torch import nn

from ccgr_data._runtime.user_code import describe
from ccgr_data.catalog.names import Record, choose
from ccgr_data.catalog.selection import as_list
from ccgr_data.errors import UsageError
from ccgr_data.modalities import MODALITIES, RGBFit, modalities_named
from ccgr_data.training.models.declaration import MINI_SGD, RecipeValues, declaration_of
from ccgr_data.training.models.registry import BUILT_IN, DEFAULT_MODEL, Model, model_class, name_of

#: PyTorch's names for three of the fields.
ALIASES = {"lr": "rate", "weight_decay": "decay", "milestones": "drops"}

_Several = Annotated[int, Field(ge=2, le=1024)]
_Length = Annotated[int, Field(ge=1, le=720)]
_Side = Annotated[int, Field(ge=1, le=4096)]
_Count = Annotated[int, Field(ge=0)]
_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_NotNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]

_OPTIMIZERS: dict[object, RecipeValues] = {
    "sgd": {"rate": 0.1, "decay": 5e-4},
    "adam": {"rate": 1e-4, "decay": 0.0},
    "adamw": {"rate": 1e-4, "decay": 0.01},
}


def _option(default: object, description: str, **typed: str) -> Any:
    """A field that is also an option of `ccgr train`. `typed` says how it is written there."""
    return Field(default, description=description, json_schema_extra={**typed})


class Recipe(Record):
    """A model and how to train it. Start from the paper's, and change what you need.

    Recipe.paper(Mine, modality=["silhouette", "pose"], steps=2000, model_args={"size": 6})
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
    augment: bool = _option(False, "Warp, flip and rotate images, and add noise to poses.")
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

    # Neither is saved: a run's files never say what code to import.
    _model_class: type[nn.Module] | None = PrivateAttr(None)
    _on_mini: "Recipe | None" = PrivateAttr(None)

    @classmethod
    def paper(
        cls,
        model: Model = DEFAULT_MODEL,
        *,
        like: str | None = None,
        mini: bool | None = None,
        **changes: object,
    ) -> "Recipe":
        """A model's own recipe, or that of the baseline `like`. Changes that are None are ignored.

        Unless `mini` decides it, `train` takes Mini's recipe or the full set's, as the store is.
        Values that depend on a change follow it, unless they are given too: the drops keep their
        places in a run of another length, and another optimizer brings its own rate and decay.
        """
        network = model_class(model)
        describe(network)  # reads its files now, in case they are edited before the run starts
        own = followed = declaration_of(network)
        if like:
            followed = declaration_of(model_class(choose("model for like", like, BUILT_IN)))
        # The scale belongs to the network's classifier, so it is never taken from `like`.
        scale = own.recipe.get("logit_scale", 16.0 if name_of(network) in BUILT_IN else 1.0)
        given = {name: value for name, value in changes.items() if value is not None}
        given = {"logit_scale": scale, "modality": own.recipe.get("modality"), **given}

        defaults = {name: field.default for name, field in cls.model_fields.items()}
        defaults["model"] = name_of(network)
        on_mini = cls._of(network, defaults, MINI_SGD, followed.recipe, followed.mini_recipe, given)
        recipe = on_mini if mini else cls._of(network, defaults, followed.recipe, given)
        recipe._on_mini = on_mini if mini is None else None
        return recipe

    @classmethod
    def _of(
        cls, network: type[nn.Module] | None, values: dict[str, Any], *layers: RecipeValues
    ) -> "Recipe":
        for layer in layers:
            values = _changed(values, layer)
        if len(frames := as_list(values["frames"])) == 1:
            values["frames"] = frames * 2
        if network:
            values["modality"] = _modality(network, values["modality"])
        _check_plain(values["model_args"])
        try:
            recipe = cls.model_validate(deepcopy(values))
        except ValidationError as error:
            raise UsageError(" ".join(map(_explain, error.errors()))) from None
        recipe._model_class = network
        return recipe

    def model_copy(
        self, *, update: Mapping[str, Any] | None = None, deep: bool = False
    ) -> "Recipe":
        """A copy with changes that are checked and followed as in `paper`, on Mini too."""
        if (update or {}).get("model", self.model) != self.model:
            raise UsageError("A recipe keeps its model. For another, call Recipe.paper.")
        recipe = self._of(self._model_class, dict(self), update or {})
        recipe._on_mini = self._on_mini and self._on_mini.model_copy(update=update)
        return recipe

    def for_store(self, *, mini: bool) -> "Recipe":
        """The recipe to use on a store: `recipe.for_store(mini=ds.mini)`. `train` calls this."""
        chosen = self._on_mini if mini and self._on_mini else self
        return self._of(self._model_class, dict(chosen))

    @property
    def depends_on_store(self) -> bool:
        """Whether it has other values on Mini, and `for_store` has not yet chosen between them."""
        return self._on_mini is not None and dict(self._on_mini) != dict(self)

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

    @model_validator(mode="after")
    def _frames_run_upwards(self) -> "Recipe":
        if self.frames[0] > self.frames[1]:
            raise ValueError(f"frames runs from fewest to most; got {self.frames}.")
        return self


def _changed(values: dict[str, Any], given: RecipeValues) -> dict[str, Any]:
    """`values` with the changes, and with what follows from them."""
    if twice := [alias for alias, name in ALIASES.items() if alias in given and name in given]:
        raise UsageError(f"{twice[0]} is another spelling of {ALIASES[twice[0]]}. Give only one.")
    changes = {ALIASES.get(name, name): value for name, value in given.items()}
    following: dict[str, object] = {}
    if (optimizer := str(changes.get("optimizer", values["optimizer"]))) != values["optimizer"]:
        following |= _OPTIMIZERS.get(optimizer, {})
    if isinstance(steps := changes.get("steps"), int):
        drops = (drop * steps // values["steps"] for drop in values["drops"])
        following["drops"] = tuple(drop for drop in drops if drop > 0)
    if changes.get("ordered") is False:
        following["slack"] = 0
    if (schedule := changes.get("schedule", "drops")) != "drops":
        if changes.get("drops"):
            raise UsageError(f"The {schedule} schedule has no drops; got {changes['drops']}.")
        following["drops"] = ()
    elif "drops" in changes:
        following["schedule"] = "drops"
    return {**values, **following, **changes}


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
