"""How a run uses the machine. Unlike a recipe, these may change when it resumes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ccgr_data._runtime.extras import require
from ccgr_data.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Settings:
    device: str | None = None  #: cpu, cuda or cuda:N; by default CUDA if there is a GPU
    precision: str | None = None  #: by default float16 on a GPU and float32 on the CPU
    compile: bool = False
    threads: int | None = None  #: that decode, on each rank
    log_every: int = 100
    save_every: int = 2000
    tensorboard: bool = False
    score: bool = True  #: whether training ends by embedding and scoring the test set
    #: More arguments for `CCGR`, such as `storage_options` or `cache`. They are never saved.
    loader: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        for name in ("log_every", "save_every"):
            if getattr(self, name) < 1:
                raise UsageError(f"{name} is at least 1 step; got {getattr(self, name)}.")
        if self.tensorboard:
            require("tensorboard", "tensorboard")
