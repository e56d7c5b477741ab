"""Running a trained model over whole sequences, quickly and without any padding that it minds."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ccgr_data.errors import UsageError
from ccgr_data.loading import Sample
from ccgr_data.training.distributed import say
from ccgr_data.training.grouping import Sequences, groups_of, padded, windows
from ccgr_data.training.inputs import prepared, run_model
from ccgr_data.training.models.declaration import declaration_of, method_of
from ccgr_data.training.models.layers import folded

#: How far an embedding in half precision may be from its value in float32, for its length.
TOLERANCE = 2e-3

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def embed_samples(
    model: nn.Module,
    samples: Iterable[Sample],
    modalities: Sequence[str],
    device: torch.device,
    precision: str | None = None,
) -> Iterator[tuple[list[str], NDArray[np.float32]]]:
    """Keys and their embeddings, a block at a time, in the order of the samples.

    A GPU uses half precision unless the first sequences show that to be too coarse for the model.
    The model is left as it was found.
    """
    declared = declaration_of(model)
    fast = device.type == "cuda" and declared.half_precision
    half = precision == "float16" or (fast and precision != "float32")
    with _borrowed(model, device), ExitStack() as folding:
        embedder, pending = _Embedder(model, device), None
        for number, window in enumerate(windows(samples, modalities, declared.longest)):
            if half and number == 0:
                half = embedder.suits_half_precision(window, folding)
            started = embedder.start(window, half)  # the GPU works on this one meanwhile
            if pending:
                yield embedder.finish(pending)
            pending = started
        if pending:
            yield embedder.finish(pending)


class _Started(NamedTuple):
    window: Sequences
    order: list[int]  #: the place in the window of each row
    rows: Tensor  #: on their way to the CPU
    arrived: torch.cuda.Event | None


class _Embedder:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._device, self._declared = model, device, declaration_of(model)
        self._forward = method_of(model, "test_embeddings") or model

    def suits_half_precision(self, window: Sequences, folding: ExitStack) -> bool:
        """If so, BatchNorm stays folded in until `folding` is closed."""
        trial = window[:: max(1, len(window) // 8)]
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            exact = self.start(trial, half=False)
        folding.enter_context(norms_folded(self._model))
        exact_rows, rows = (self.finish(s)[1] for s in (exact, self.start(trial, half=True)))
        errors, lengths = (
            np.linalg.norm(x.reshape(len(x), -1), axis=1) for x in (rows - exact_rows, exact_rows)
        )
        if (errors <= TOLERANCE * lengths).all():
            return True
        folding.close()
        say("Embedding in float32, since half precision is too coarse for this model.")
        return False

    def start(self, window: Sequences, half: bool) -> _Started:
        groups = list(groups_of(window, self._device, self._declared.handles_padding))
        rows = torch.cat([self._embed([window[n] for n in group], half) for group in groups])
        rows = rows.to("cpu", non_blocking=True)
        arrived = (
            torch.cuda.current_stream(self._device).record_event() if rows.is_pinned() else None
        )
        return _Started(window, list(chain.from_iterable(groups)), rows, arrived)

    def finish(self, started: _Started) -> tuple[list[str], NDArray[np.float32]]:
        if started.arrived:
            started.arrived.synchronize()
        rows = started.rows.numpy()[np.argsort(started.order)]
        for number in np.flatnonzero(~np.isfinite(rows.reshape(len(rows), -1)).all(1)).tolist():
            rows[number] = self._embed([started.window[number]], half=False)[0].cpu().numpy()
            if not np.isfinite(rows[number]).all():
                raise UsageError(
                    f"The model gives NaN or infinity for {started.window[number].key}, even in "
                    "float32. Look for a diverged run, or for a NaN in the sequence."
                )
        return [sequence.key for sequence in started.window], rows

    @torch.no_grad()
    def _embed(self, group: Sequences, half: bool) -> Tensor:
        clips, lengths = padded(group, self._device, self._declared.handles_padding)
        clips = {name: prepared(name, own, self._declared) for name, own in clips.items()}
        with torch.autocast(self._device.type, torch.float16, enabled=half):
            return run_model(self._model, self._forward, clips, lengths).embeddings.float()


@contextmanager
def _borrowed(model: nn.Module, device: torch.device) -> Iterator[None]:
    """The model on the device and in evaluation mode, for the block."""
    modes = {layer: layer.training for layer in model.modules()}
    home = next(chain(model.parameters(), model.buffers()), torch.empty(0)).device
    try:
        model.to(device).eval()
        yield
    finally:
        model.to(home)
        for layer, training in modes.items():
            layer.training = training


@contextmanager
def norms_folded(model: nn.Module) -> Iterator[None]:
    """For the block, each BatchNorm that follows a convolution is part of that convolution."""
    layers = [(p, name, child) for p in model.modules() for name, child in p.named_children()]
    try:
        for parent in list(model.modules()):
            if fold_own := method_of(parent, "fold_norms"):
                fold_own()
            if type(parent) is nn.Sequential:
                _fold_neighbours(parent)
        yield
    finally:
        for parent, name, child in layers:
            setattr(parent, name, child)


def _fold_neighbours(layers: nn.Sequential) -> None:
    for number, (convolution, norm) in enumerate(list(pairwise(layers))):
        is_conv = isinstance(convolution, nn.Conv1d | nn.Conv2d | nn.Conv3d)
        if is_conv and getattr(norm, "running_var", None) is not None and type(norm) in _NORMS:
            layers[number], layers[number + 1] = folded(convolution, norm), nn.Identity()
