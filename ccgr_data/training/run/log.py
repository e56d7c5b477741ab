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
from ccgr_data._runtime.files import AnyPath, atomic_write, user_path
from ccgr_data._runtime.progress import stderr
from ccgr_data._runtime.ranks import gather
from ccgr_data.errors import UsageError
from ccgr_data.training.run.folder import LOG, saving
from ccgr_data.training.run.record import Run

T = TypeVar("T")
#: A reading of the CPU's clock, or of the GPU's.
Moment = float | torch.cuda.Event


class Meter:
    """Collects losses and timings between two readings, without waiting for the device.

    On a GPU the clock is the GPU's own. The CPU may wait for a batch while the GPU still works
    on the last one, and that costs nothing.
    """

    def __init__(self, device: torch.device, batch_size: int) -> None:
        self._on_gpu = device.type == "cuda"
        self._batch_size = batch_size
        self._waits: list[tuple[Moment, Moment]] = []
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
        seconds = _seconds(self._waits[0][0], end)
        waited = sum(_seconds(*wait) for wait in self._waits)
        names, steps = list(self._losses[0]), len(self._losses)
        own = [torch.stack([step[name] for step in self._losses]).mean().item() for name in names]
        ranks = torch.tensor(gather([*own, seconds, waited / seconds]), dtype=torch.float64)
        self._waits, self._losses = [], []

        means = ranks[:, :-2].mean(0).tolist()
        if not all(map(math.isfinite, means)):
            raise UsageError(
                "The loss is no longer finite, so training stopped and kept its last checkpoint. "
                "Resume with --precision bfloat16, or start a run with a lower --rate."
            )
        seconds, wait = ranks[:, -2:].amax(0).tolist()
        speed = {"sequences_per_second": steps * self._batch_size / seconds, "data_wait": wait}
        return {**dict(zip(names, means, strict=True)), **speed}

    def _now(self) -> Moment:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


def _seconds(start: Moment, end: Moment) -> float:
    if isinstance(start, float) or isinstance(end, float):
        return end - start  # type: ignore[operator]
    end.synchronize()
    return start.elapsed_time(end) / 1000


class Log:
    """Writes readings to a run's folder, after dropping any from beyond the step it resumes at."""

    def __init__(self, folder: Path, run: Run, step: int, *, tensorboard: bool) -> None:
        self._path, self._run = folder / LOG, run
        kept = [line for line in read_log(folder) if line["step"] <= step]
        with saving(self._path), atomic_write(self._path) as file:
            file.writelines(f"{json.dumps(line)}\n".encode() for line in kept)
        self._board = None
        if tensorboard:
            writer = require("torch.utils.tensorboard", "tensorboard").SummaryWriter
            self._board = writer(str(folder / "tensorboard"), purge_step=step + 1)

    def write(self, step: int, reading: dict[str, float]) -> None:
        values = {**reading, "rate": self._run.recipe.rate_at(step - 1)}
        synthetic = self._run.synthetic
        with saving(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **values, "synthetic": synthetic}) + "\n")
        if self._board:
            for name, value in values.items():
                self._board.add_scalar(f"synthetic/{name}" if synthetic else name, value, step)
        line = (
            "step {step:,}: loss {loss:.4f}, {sequences_per_second:,.0f} sequences/s, "
            "{data_wait:.1%} waiting for data"
        )
        if "validation_map" in values:
            line += "; validation rank-1 {validation_rank1:.2f}%, mAP {validation_map:.2f}%"
        stderr.print(line.format_map(values | {"step": step}))

    def close(self) -> None:
        if self._board:
            self._board.close()


def read_log(run: AnyPath) -> list[dict[str, Any]]:
    """The lines of the log in a run's folder, without a last one that a kill cut short."""
    path = user_path(run) / LOG
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]
