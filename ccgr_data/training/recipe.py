"""Everything that decides what a run learns, with the paper's values as defaults."""

import math
from typing import Annotated, Any, Literal, NoReturn

from pydantic import Field, JsonValue, PositiveInt, PrivateAttr, ValidationError, model_validator
from pydantic_core import ErrorDetails, to_jsonable_python
from torch import nn

from ccgr_data.catalog.names import Record, choose
from ccgr_data.catalog.selection import as_list
from ccgr_data.errors import UsageError
from ccgr_data.modalities import MODALITIES, modalities_named
from ccgr_data.training.models import DEFAULT_MODEL, MODELS
from ccgr_data.training.models.declaration import MINI_SGD, Declaration, Values, declaration_of
from ccgr_data.training.models.registry import Model, model_class, name_of

_Several = Annotated[int, Field(ge=2, le=1024)]
_Length = Annotated[int, Field(ge=1, le=720)]
_Side = Annotated[int, Field(ge=1, le=4096)]
_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_NotNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]

_OPTIMIZERS: dict[object, Values] = {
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
    model_args: dict[str, JsonValue] = Field(default={})
    modality: str = _option("silhouette", "What the model takes. Several: silhouette,pose.")
    width: Annotated[_Positive, Field(le=8)] = _option(
        1.0, "Scales every layer; 0.125 suits a CPU."
    )
    batch: tuple[_Several, _Several] = _option(
        (8, 16), "Subjects x sequences, over all ranks.", form=r"\d+x\d+", example="8x16"
    )
    balanced: bool = _option(True, "If not, draw that many sequences whoever they are of.")
    frames: tuple[_Length, _Length] = _option(
        (30, 30), "Frames in a clip.", form=r"\d+(-\d+)?", example="30 or 20-40"
    )
    ordered: bool = _option(True, "Keep frames in order.", opposite="unordered")
    slack: Annotated[int, Field(ge=0)] = _option(0, "Frames that an ordered clip may skip.")
    rgb_size: tuple[_Side, _Side] = _option(
        (128, 64), "Height x width of RGB frames.", form=r"\d+x\d+", example="128x64"
    )
    augment: bool = _option(False, "Warp, flip and rotate; for pose, add noise.")
    margin: _NotNegative = _option(0.2, "Of the triplet loss.")
    logit_scale: _Positive = _option(16.0, "Of the cross-entropy loss.")
    optimizer: Literal["sgd", "adam", "adamw"] = _option("sgd", "sgd, adam or adamw.")
    rate: _Positive = _option(0.1, "The highest learning rate.")
    decay: _NotNegative = _option(5e-4, "Weight decay.")
    steps: PositiveInt = _option(240_000, "The rate's drops move in proportion.")
    schedule: Literal["drops", "one-cycle"] = _option("drops", "drops or one-cycle.")
    drops: tuple[PositiveInt, ...] = _option(
        (100_000, 140_000, 170_000),
        "Steps at which the rate falls tenfold.",
        form=r"(\d+(,\d+)*)?",
        example="500,800",
    )
    seed: Annotated[int, Field(ge=0, lt=2**63)] = _option(0, "Of weights, batches and noise.")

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
        own = declaration_of(network)
        followed = MODELS[choose("model for like", like, MODELS)].declaration if like else own
        # The scale belongs to the network's classifier, so it is never taken from `like`.
        scale = own.recipe.get("logit_scale", None if name_of(network) in MODELS else 1.0)
        changes = {name: value for name, value in changes.items() if value is not None}
        changes |= {"modality": _modality(network, changes.get("modality"))}
        changes = ({"logit_scale": scale} if scale else {}) | changes

        recipe = cls._of(network, followed, bool(mini), changes)
        if mini is None:
            recipe._on_mini = cls._of(network, followed, True, changes)
        return recipe

    @classmethod
    def _of(
        cls, network: type[nn.Module], followed: Declaration, mini: bool, changes: Values
    ) -> "Recipe":
        values = {name: field.default for name, field in cls.model_fields.items()}
        layers = [MINI_SGD, followed.recipe, followed.mini_recipe] if mini else [followed.recipe]
        for layer in (*layers, changes):
            values = _changed(values, layer)
        if len(frames := as_list(values["frames"])) == 1:
            values["frames"] = frames * 2
        try:
            values["model_args"] = to_jsonable_python(values["model_args"], fallback=_not_plain)
            recipe = cls.model_validate(values | {"model": name_of(network)})
        except ValidationError as error:
            raise UsageError(" ".join(map(_explain, error.errors()))) from None
        recipe._model_class = network
        return recipe

    def for_store(self, *, mini: bool) -> "Recipe":
        """The recipe to use on a store: `recipe.for_store(mini=ds.mini)`. `train` calls this."""
        return self._on_mini if mini and self._on_mini else self

    @property
    def modalities(self) -> list[str]:
        return self.modality.split(",")

    def network(self, given: Model | None = None) -> type[nn.Module]:
        """The model's class. A recipe read from a run knows it only if it is a baseline."""
        if found := model_class(given) if given else self._model_class or MODELS.get(self.model):
            return found
        name = self.model.split()[0]
        raise UsageError(
            f"This run trained a model of your own, {name}, and opening a run never imports code. "
            f"Pass the model again: --model FILE.py:{name}, or model={name} in Python."
        )

    def rate_at(self, step: int) -> float:
        """The learning rate after `step` steps."""
        if self.schedule == "drops":
            return self.rate * 0.1 ** sum(step >= drop for drop in self.drops)
        # Up from 1/25 for the first 30% of the run, then down to nothing, along half cosines.
        done = step / self.steps
        floor, distance = (1 / 25, 1 - done / 0.3) if done < 0.3 else (0, (done - 0.3) / 0.7)
        return self.rate * (floor + (1 - floor) * (1 + math.cos(math.pi * distance)) / 2)

    @model_validator(mode="after")
    def _frames_run_upwards(self) -> "Recipe":
        if self.frames[0] > self.frames[1]:
            raise ValueError(f"frames runs from fewest to most; got {self.frames}.")
        return self


def _changed(values: dict[str, Any], changes: Values) -> dict[str, Any]:
    """`values` with the changes, and with what follows from them."""
    following: dict[str, object] = {}
    if (optimizer := str(changes.get("optimizer", values["optimizer"]))) != values["optimizer"]:
        following |= _OPTIMIZERS.get(optimizer, {})
    if isinstance(steps := changes.get("steps"), int):
        drops = (drop * steps // values["steps"] for drop in values["drops"])
        following["drops"] = tuple(drop for drop in drops if drop > 0)
    if changes.get("ordered") is False:
        following["slack"] = 0
    if changes.get("schedule") == "one-cycle":
        following["drops"] = ()
    if "drops" in changes:
        following["schedule"] = "drops"
    return {**values, **following, **changes}


def _modality(network: type[nn.Module], given: object) -> str:
    """The modalities given, in their usual order, if the model takes them."""
    accepted = declaration_of(network).modalities
    named = modalities_named(map(str, as_list(given or ()))) or [*(accepted or MODALITIES)][:1]
    modality = ",".join(name for name in MODALITIES if name in named)
    if accepted and modality not in accepted:
        raise UsageError(f"{name_of(network)} takes {' or '.join(accepted)}; got {modality}.")
    return modality


def _not_plain(value: object) -> NoReturn:
    raise UsageError(
        f"model_args are saved, so they are numbers, text and lists; got {value!r:.80}."
    )


def _explain(fault: ErrorDetails) -> str:
    if not fault["loc"]:
        return str(fault["ctx"]["error"])
    return f"{fault['loc'][0]}: {fault['msg']}; got {fault['input']!r}."
