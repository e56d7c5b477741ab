"""How a run uses the machine, and the functions that it calls on samples."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ccgr_data._runtime.extras import require
from ccgr_data._runtime.names import choose
from ccgr_data.errors import UsageError
from ccgr_data.loading import Sample

Transform = Callable[[Sample], Sample]

PRECISIONS = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}

# The arguments of a dataset that say how to reach a store, and change no sample.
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


def _option(default: object, description: str) -> Any:
    """A field that is also an option of `ccgr train`."""
    return field(default=default, metadata={"description": description})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A run records `loader`, `test_transform` and `validate_every`. The rest may change."""

    device: str | None = None  #: cpu, cuda or cuda:N; by default CUDA if there is a GPU
    precision: str | None = None  #: by default float16 on a GPU and float32 on the CPU
    threads: int | None = None  #: decoding threads on each rank
    compile: bool = _option(False, "Compile the model with torch.compile.")
    recompute: bool = _option(False, "Save GPU memory by recomputing activations.")
    log_every: int = _option(100, "Steps between log lines.")
    save_every: int = _option(2000, "Steps between checkpoints.")
    keep_every: int | None = _option(None, "Steps between checkpoints that are kept for good.")
    validate_every: int | None = _option(
        None, "Steps between validations. Default: a twentieth of the run, and at least 100."
    )
    tensorboard: bool = _option(False, "Also write the log for TensorBoard.")
    score: bool = _option(True, "End by embedding and scoring the test set.")
    #: More arguments for the training dataset. `storage_options`, `cache` and `cache_size`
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
