"""Losses and speed, as JSON lines and for TensorBoard."""

import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from ccgr_data._runtime.extras import require
from ccgr_data._runtime.files import atomic_write
from ccgr_data._runtime.progress import stderr
from ccgr_data._runtime.ranks import gather
from ccgr_data.errors import UsageError
from ccgr_data.training.runs import LOG, Run

T = TypeVar("T")


class Meter:
    """Collects losses and timings between two readings, without waiting for the device.

    On a GPU the clock is the GPU's own. The CPU may wait for a batch while the GPU still works
    on the last one, and that costs nothing.
    """

    def __init__(self, device: torch.device, batch_size: int) -> None:
        self._on_gpu = device.type == "cuda"
        self._batch_size = batch_size
        self._start = self._now()
        self._waits: list[tuple[Any, Any]] = []
        self._losses: list[dict[str, Tensor]] = []

    def next(self, batches: Iterator[T]) -> T:
        """The next batch. The time until it is ready on the device counts as waiting."""
        asked = self._now()
        batch = next(batches)
        self._waits.append((asked, self._now()))
        return batch

    def add(self, losses: dict[str, Tensor]) -> None:
        self._losses.append(losses)

    def read(self) -> dict[str, float]:
        """Mean losses over steps and ranks, and the speed and wait of the slowest rank."""
        end = self._now()
        seconds = self._seconds(self._start, end)
        waited = sum(self._seconds(*wait) for wait in self._waits)
        names, steps = list(self._losses[0]), len(self._losses)
        own = [torch.stack([step[name] for step in self._losses]).mean().item() for name in names]
        ranks = torch.tensor(gather([*own, seconds, waited / seconds]), dtype=torch.float64)
        self._start, self._waits, self._losses = end, [], []

        means = ranks[:, :-2].mean(0).tolist()
        if not all(map(math.isfinite, means)):
            raise UsageError(
                "The loss is no longer finite, so training stopped and kept its last checkpoint. "
                "Resume with --precision bfloat16, or start a run with a lower --rate."
            )
        seconds, wait = ranks[:, -2:].amax(0).tolist()
        speed = {"sequences_per_second": steps * self._batch_size / seconds, "data_wait": wait}
        return {**dict(zip(names, means, strict=True)), **speed}

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _seconds(self, start: Any, end: Any) -> float:
        if not self._on_gpu:
            return end - start
        end.synchronize()
        return start.elapsed_time(end) / 1000


class Log:
    """Writes readings to a run's folder, after dropping any from beyond the step it resumes at."""

    def __init__(self, folder: Path, run: Run, step: int, *, tensorboard: bool) -> None:
        self._path, self._run = folder / LOG, run
        kept = [line for line in read_log(folder) if line["step"] <= step]
        with atomic_write(self._path) as file:
            file.writelines(f"{json.dumps(line)}\n".encode() for line in kept)
        self._board = None
        if tensorboard:
            writer = require("torch.utils.tensorboard", "tensorboard").SummaryWriter
            self._board = writer(str(folder / "tensorboard"), purge_step=step + 1)

    def write(self, step: int, reading: dict[str, float]) -> None:
        values = {**reading, "rate": self._run.recipe.rate_at(step - 1)}
        synthetic = self._run.synthetic
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **values, "synthetic": synthetic}) + "\n")
        if self._board:
            for name, value in values.items():
                self._board.add_scalar(f"synthetic/{name}" if synthetic else name, value, step)
        stderr.print(
            f"step {step:,}: loss {values['loss']:.4f}, "
            f"{values['sequences_per_second']:,.0f} sequences/s, "
            f"{values['data_wait']:.1%} waiting for data"
        )

    def close(self) -> None:
        if self._board:
            self._board.close()


def read_log(folder: Path) -> list[dict[str, Any]]:
    """The lines of a run's log, without a last one that a kill cut short."""
    path = Path(folder) / LOG
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]
