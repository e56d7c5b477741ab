"""How a run uses the machine, and the functions that it calls on samples."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ccgr_data._runtime.extras import require
from ccgr_data.catalog.names import choose
from ccgr_data.errors import UsageError
from ccgr_data.loading import Sample

Transform = Callable[[Sample], Sample]

PRECISIONS = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}

# The arguments of `CCGR` that say how to reach a store, and change no sample.
_ACCESS = ("storage_options", "cache", "cache_size")
_DECIDED_ELSEWHERE = (
    "root",
    "modality",
    "frames",
    "rgb_size",
    "rgb_fit",
    "seed",
    "rank",
    "world_size",
)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A run records `loader`, `test_transform` and `validate_every`. The rest may change."""

    device: str | None = None  #: cpu, cuda or cuda:N; by default CUDA if there is a GPU
    precision: str | None = None  #: by default float16 on a GPU and float32 on the CPU
    compile: bool = False
    recompute: bool = False  #: recompute activations in the backward pass, to save memory
    threads: int | None = None  #: decoding threads on each rank
    log_every: int = 100
    save_every: int = 2000
    keep_every: int | None = None  #: steps between the checkpoints that are kept for good
    validate_every: int | None = None  #: by default a twentieth of the run, and at least 100
    tensorboard: bool = False
    score: bool = True  #: whether training ends by embedding and scoring the test set
    #: More arguments for the training data's `CCGR`. `storage_options`, `cache` and `cache_size`
    #: are never saved, and are the only ones that also apply to the validation and test sets.
    loader: Mapping[str, Any] = field(default_factory=dict, repr=False)
    #: Called on each validation and test sample, as the loader's `transform` is in training.
    test_transform: Transform | None = None

    def __post_init__(self) -> None:
        for name in ("log_every", "save_every", "keep_every", "validate_every"):
            if (steps := getattr(self, name)) is not None and steps < 1:
                raise UsageError(f"{name} is at least 1 step; got {steps}.")
        if self.precision:
            object.__setattr__(self, "precision", choose("precision", self.precision, PRECISIONS))
        if taken := [name for name in _DECIDED_ELSEWHERE if name in self.loader]:
            raise UsageError(f"The recipe and the job decide {taken[0]}. Leave it out of loader.")
        if self.tensorboard:
            require("tensorboard", "tensorboard")

    @property
    def access(self) -> dict[str, Any]:
        return {name: self.loader[name] for name in _ACCESS if name in self.loader}

    @property
    def sample_options(self) -> dict[str, Any]:
        """The arguments in `loader` that decide the samples, apart from `transform`."""
        passed_over = (*_ACCESS, "transform", "shuffle")
        return {name: value for name, value in self.loader.items() if name not in passed_over}
