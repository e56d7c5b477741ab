"""A run's log: losses and speed, as JSON lines, for TensorBoard and for callbacks."""

import json
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ccgr_data._runtime.extras import require
from ccgr_data._runtime.files import AnyPath, user_path
from ccgr_data._runtime.progress import stderr
from ccgr_data._runtime.ranks import gather
from ccgr_data.errors import UsageError
from ccgr_data.evaluation.report.files import LOG
from ccgr_data.evaluation.run.record import Run
from ccgr_data.loading import Batch
from ccgr_data.training.run.folder import saving, write_file

#: `callback(step, values, model)`. It may return a dict of more numbers to log.
Callback = Callable[[int, dict[str, float], nn.Module], object]
#: A reading of the CPU's clock, or of the GPU's.
Moment = float | torch.cuda.Event

# The log's own fields. A user's value with one of these names is logged as `user_<name>`.
_RESERVED = (
    "step", "rate", "sequences_per_second", "data_wait", "peak_memory", "synthetic", "digest",
    "validation_rank1", "validation_map", "validation_seconds",
)  # fmt: skip


class Meter:
    """Collects losses and timings between two readings, without waiting for the device.

    On a GPU the clock is the GPU's own. The CPU may wait for a batch while the GPU still works
    on the previous one, and that costs nothing.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._on_gpu, self._sequences = device, device.type == "cuda", 0
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats(device)
        self._waits: list[tuple[Moment, Moment]] = []
        self._losses: dict[str, list[Tensor]] = defaultdict(list)

    def next(self, batches: Iterator[Batch]) -> Batch:
        """The next batch. The time until it is ready on the device counts as waiting."""
        asked = self._now()
        batch = next(batches)
        self._waits.append((asked, self._now()))
        self._sequences += len(batch["label"])
        return batch

    def add(self, losses: Mapping[str, Tensor]) -> None:
        for name, value in losses.items():
            self._losses[_unreserved(name)].append(value.float())

    def read(self) -> dict[str, float]:
        """Each term's mean over the batches and ranks that had it, and the slowest rank's speed."""
        seconds = _seconds(self._waits[0][0], self._now())
        waited = sum(_seconds(*wait) for wait in self._waits)
        means = {name: torch.stack(values).mean().item() for name, values in self._losses.items()}
        peak = torch.cuda.max_memory_allocated(self._device) / 2**30 if self._on_gpu else 0.0
        by_rank = gather((means, self._sequences, seconds, waited / seconds, peak))
        losses, sequences, times, waits, peaks = zip(*by_rank, strict=True)
        self._waits, self._losses, self._sequences = [], defaultdict(list), 0

        by_name = {
            name: [rank[name] for rank in losses if name in rank] for one in losses for name in one
        }
        reading = {name: sum(values) / len(values) for name, values in by_name.items()}
        reading |= {"sequences_per_second": sum(sequences) / max(times), "data_wait": max(waits)}
        return reading | ({"peak_memory": max(peaks)} if self._on_gpu else {})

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


def _unreserved(name: object) -> str:
    return f"user_{name}" if name in _RESERVED else str(name)


class Log:
    """Writes readings to a run's folder, after dropping any from beyond the step it resumes at."""

    def __init__(
        self, folder: Path, run: Run, step: int, callbacks: Sequence[Callback], *, tensorboard: bool
    ) -> None:
        self._path, self._callbacks = folder / LOG, callbacks
        self._about = {"synthetic": run.synthetic, "digest": run.digest}
        kept = [line for line in read_log(folder) if line["step"] <= step]
        write_file(self._path, "".join(f"{json.dumps(line)}\n" for line in kept).encode())
        self._board = None
        if tensorboard:
            writer = require("torch.utils.tensorboard", "tensorboard").SummaryWriter
            self._board = writer(str(folder / "tensorboard"), purge_step=step + 1)

    def write(self, step: int, reading: Mapping[str, float], model: nn.Module) -> None:
        values = dict(reading)
        for callback in self._callbacks:
            if isinstance(more := callback(step, dict(values), model), Mapping):
                values = {_unreserved(name): _number(name, more[name]) for name in more} | values
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        with saving(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **finite, **self._about}) + "\n")
        if self._board:
            prefix = "synthetic/" if self._about["synthetic"] else ""
            for name, value in values.items():
                self._board.add_scalar(prefix + name, value, step)
        line = (
            "step {step:,}: loss {loss:.4f}, {sequences_per_second:,.0f} sequences/s, "
            "{data_wait:.1%} waiting for data"
        )
        if "peak_memory" in values:
            line += ", {peak_memory:.1f} GiB"
        if "validation_map" in values:
            line += "; validation rank-1 {validation_rank1:.2f}%, mAP {validation_map:.2f}%"
        stderr.print(line.format_map(values | {"step": step}))

    def close(self) -> None:
        if self._board:
            self._board.close()


def _number(name: object, value: Any) -> float:
    try:
        return float(value.detach() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"A callback may log numbers; got {value!r:.80} for {name!r}.") from None


def read_log(run: AnyPath) -> list[dict[str, Any]]:
    """The lines of the log in a run's folder, without a last one that a kill cut short."""
    path = user_path(run) / LOG
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]
