"""Everything that decides what a run learns, with the paper's values as defaults."""

import math
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, PositiveInt, ValidationError, model_validator

from ccgr_data import CCGR
from ccgr_data.catalog.names import Record, choose
from ccgr_data.catalog.selection import as_list
from ccgr_data.errors import UsageError
from ccgr_data.modalities import modality_named

ModelName = Literal["gaitbase", "deepgaitv2", "gaitset", "gaitpart", "gaitgl", "gaitgraph"]

#: The paper tests on whole sequences, cut at this many frames.
LONGEST = 720

_Several = Annotated[int, Field(ge=2, le=1024)]
_Length = Annotated[int, Field(ge=1, le=LONGEST)]

_OPTIMIZERS: dict[str, dict[str, Any]] = {
    "sgd": {"optimizer": "sgd", "rate": 0.1, "decay": 5e-4},
    "adam": {"optimizer": "adam", "rate": 1e-4, "decay": 0.0},
}
_SGD = {**_OPTIMIZERS["sgd"], "steps": 240_000, "drops": (100_000, 140_000, 170_000)}
_ADAM = {**_OPTIMIZERS["adam"], "steps": 320_000, "drops": (200_000,)}
_MINI_SGD = {**_OPTIMIZERS["sgd"], "steps": 80_000, "drops": (30_000, 55_000, 65_000)}

_FULL: dict[str, dict[str, Any]] = {
    "gaitbase": {**_SGD, "frames": (20, 40)},
    "deepgaitv2": {**_SGD, "ordered": True, "slack": 4},
    "gaitset": _ADAM,
    "gaitpart": {**_ADAM, "ordered": True, "slack": 10},
    "gaitgl": {**_ADAM, "ordered": True, "logit_scale": 1.0},
    "gaitgraph": {
        "modality": "pose",
        "frames": 60,
        "ordered": True,
        "augment": True,
        "optimizer": "adam",
        "rate": 0.01,
        "decay": 1e-5,
        "schedule": "one-cycle",
        "steps": 80_000,  # ours: the CCGR authors published no configuration for GaitGraph
    },
}
_MINI_CHANGES: dict[str, dict[str, Any]] = {
    "gaitbase": {**_MINI_SGD, "augment": True},
    "deepgaitv2": {**_MINI_SGD, "augment": True},
    "gaitset": _MINI_SGD,
}


class Recipe(Record):
    """A model and how to train it. Start from the paper's, and change what you need.

    Recipe.paper("gaitbase", modality="parsing", width=0.25, steps=2000)
    """

    model: ModelName
    modality: Literal["silhouette", "parsing", "pose"] = "silhouette"
    width: float = Field(default=1.0, gt=0, le=8, description="Multiplies every channel count.")
    batch: tuple[_Several, _Several] = Field(
        default=(8, 16), description="Subjects, and sequences of each, over all ranks."
    )
    frames: tuple[_Length, _Length] = Field(default=(30, 30), description="Fewest and most.")
    ordered: bool = False
    slack: int = Field(default=0, ge=0)
    augment: bool = False
    margin: float = Field(default=0.2, ge=0, allow_inf_nan=False)
    logit_scale: float = Field(default=16.0, gt=0, allow_inf_nan=False)
    optimizer: Literal["sgd", "adam"]
    rate: float = Field(gt=0, allow_inf_nan=False)
    decay: float = Field(ge=0, allow_inf_nan=False)
    steps: PositiveInt
    schedule: Literal["drops", "one-cycle"] = "drops"
    drops: tuple[PositiveInt, ...] = Field(default=(), description="The rate falls tenfold here.")
    seed: int = Field(default=0, ge=0, lt=2**63)

    @classmethod
    def paper(cls, model: str = "gaitbase", *, mini: bool = False, **changes: Any) -> "Recipe":
        """The authors' recipe for the full set or for Mini. Changes that are None are ignored.

        Values that depend on a change follow it, unless they are given too: the drops keep their
        places in a run of another length, and another optimizer brings its own rate and decay.
        """
        model = choose("model", model, get_args(ModelName))
        changes = {name: value for name, value in changes.items() if value is not None}
        values = {"model": model, **_FULL[model], **(_MINI_CHANGES.get(model, {}) if mini else {})}
        if changes.get("optimizer", values["optimizer"]) != values["optimizer"]:
            values |= _OPTIMIZERS.get(changes["optimizer"], {})
        if isinstance(steps := changes.get("steps"), int):
            drops = (drop * steps // values["steps"] for drop in values.get("drops", ()))
            values["drops"] = tuple(drop for drop in drops if drop > 0)
        if changes.get("ordered") is False:
            values["slack"] = 0
        if "drops" in changes:
            values["schedule"] = "drops"
        if "modality" in changes:
            changes["modality"] = modality_named(changes["modality"])
        values |= changes
        if len(frames := as_list(values.get("frames", ()))) == 1:
            values["frames"] = frames * 2
        try:
            return cls(**values)
        except ValidationError as error:
            raise UsageError(" ".join(map(_explain, error.errors()))) from None

    def rate_at(self, step: int) -> float:
        """The learning rate after `step` steps."""
        if self.schedule == "drops":
            return self.rate * 0.1 ** sum(step >= drop for drop in self.drops)
        # Up from 1/25 for the first 30% of the run, then down to nothing, along half cosines.
        done = step / self.steps
        floor, distance = (1 / 25, 1 - done / 0.3) if done < 0.3 else (0, (done - 0.3) / 0.7)
        return self.rate * (floor + (1 - floor) * (1 + math.cos(math.pi * distance)) / 2)

    @model_validator(mode="after")
    def _agree(self) -> "Recipe":
        if (self.model == "gaitgraph") != (self.modality == "pose"):
            raise ValueError(
                "gaitgraph takes pose, and the other models take silhouette or parsing; "
                f"got {self.model} with {self.modality}."
            )
        if self.frames[0] > self.frames[1]:
            raise ValueError(f"frames runs from fewest to most; got {self.frames}.")
        return self


def is_mini(ds: CCGR) -> bool:
    """Whether the data is shaped as Mini is: about one view of a walk, and not always the same."""
    walks, views = (ds.table.group_by(by).aggregate([]) for by in (["subject", "walk"], ["view"]))
    return len(ds) < 1.5 * len(walks) and len(views) > 1


def _explain(fault: Any) -> str:
    if not fault["loc"]:
        return str(fault["ctx"]["error"])
    return f"{fault['loc'][0]}: {fault['msg']}; got {fault['input']!r}."
