"""Running a trained model over whole sequences, in groups of similar length."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ccgr_data import collate, transforms
from ccgr_data._runtime.names import choose
from ccgr_data._runtime.progress import stderr
from ccgr_data.errors import UsageError
from ccgr_data.evaluation.run.record import Run
from ccgr_data.loading import Sample
from ccgr_data.training.inputs import (
    ByModality,
    Forward,
    Modalities,
    check_accepted,
    other_tensors,
    preprocess,
)
from ccgr_data.training.models.declaration import declaration_of, method_of
from ccgr_data.training.seeding import seeded
from ccgr_data.training.settings import PRECISIONS

#: Keys, and their embeddings.
EmbeddedRows = tuple[list[str], NDArray[np.float32]]

# A window is sorted by length, so the larger it is, the less its groups are padded.
_WINDOW_BYTES, _WINDOW_SEQUENCES = 2**28, 2048
# A group has this many frames of 64 x 64. Of smaller frames it may have up to 8 times as many.
_FRAMES = {"cpu": 256, "cuda": 2048}
# cuDNN plans anew for each shape, so a GPU pads to multiples of this.
_LENGTH_ROUNDING = {"cpu": 1, "cuda": 8}
# A folded model is tried on this many sequences. Each may be off by this share of its length.
_TRIAL_SEQUENCES, _FLOAT16_TOLERANCE = 8, 2e-3


class NotFiniteError(UsageError):
    """The model gave NaN or infinity."""


class _Sequence(NamedTuple):
    length: int
    clips: ByModality
    fields: Sample  #: the rest of the sample


def embedding_precision(
    model: nn.Module, device: torch.device, asked: str | None, run: Run | None
) -> str:
    """The precision asked for, or else the one that the model trained in, or else float32.

    A model that declares `fold_norms` takes the device's usual precision, wherever it trained.
    """
    declared = declaration_of(model)
    if declared.fold_norms and not asked:
        return "float16" if device.type == "cuda" and declared.half_precision else "float32"
    return choose("precision", asked or (run and run.precision) or "float32", PRECISIONS)


def embed_samples(
    model: nn.Module,
    samples: Iterable[Sample],
    modalities: Modalities,
    device: torch.device,
    precision: str,
) -> Iterator[EmbeddedRows]:
    """Embeddings, a window at a time, in the order of the samples. The model is left as it was."""
    declared = declaration_of(model)
    check_accepted(model, modalities)
    with _evaluating(model, device):
        embedder, pending = _Embedder(model, modalities, device, PRECISIONS[precision]), None
        for window in _windows(samples, modalities, declared.longest):
            if pending is None and declared.fold_norms and precision != "float32":
                embedder = embedder.folded(window[:: -(-len(window) // _TRIAL_SEQUENCES)])
            started = embedder.start(window)  # the GPU works on this window meanwhile
            if pending:
                yield embedder.finish(pending)
            pending = started
        if pending:
            yield embedder.finish(pending)


@contextmanager
def _evaluating(model: nn.Module, device: torch.device) -> Iterator[None]:
    """The model on the device and in eval mode, for the block."""
    modes = {layer: layer.training for layer in model.modules()}
    home = next(chain(model.parameters(), model.buffers()), torch.empty(0)).device
    try:
        model.to(device)
        model.eval()
        yield
    finally:
        model.to(home)
        for layer, training in modes.items():  # parents come first, and set their children too
            if layer.training != training:
                layer.train(training)


def _windows(
    samples: Iterable[Sample], modalities: Modalities, longest: int | None
) -> Iterator[list[_Sequence]]:
    """Consecutive samples, cut at `longest`. A sample's modalities get one length, as in a clip."""
    window, size = [], 0
    for sample in samples:
        clips = {name: torch.as_tensor(sample[name]) for name in modalities}
        if not (shortest := min(map(len, clips.values()))):
            raise UsageError(f"{sample['key']} has no frames.")
        for name, clip in clips.items():
            if len(clip) > shortest:
                clip = clip[transforms.same_moments(np.arange(shortest), len(clip), shortest)]
            clips[name] = clip[:longest]
            size += clip.nbytes
        fields = {name: value for name, value in sample.items() if name not in clips}
        window.append(_Sequence(min(shortest, longest or shortest), clips, fields))
        if size >= _WINDOW_BYTES or len(window) == _WINDOW_SEQUENCES:
            yield window
            window, size = [], 0
    if window:
        yield window


class _Started(NamedTuple):
    window: Sequence[_Sequence]
    order: list[int]  #: each row's position in the window
    rows: Tensor  #: on their way to the CPU
    arrived: torch.cuda.Event | None


class _Embedder:
    def __init__(
        self, model: nn.Module, modalities: Modalities, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._model, self._modalities, self._device, self._dtype = model, modalities, device, dtype
        self._declared, self._shape = declaration_of(model), torch.Size()
        method = method_of(model, "test_embeddings")
        self._forward = Forward(model, method) if method else Forward(model, model.forward, model)

    def folded(self, trial: Sequence[_Sequence]) -> "_Embedder":
        """With a copy whose BatchNorm is folded in, or in float32 if float16 is too coarse."""
        copy = deepcopy(self._model)
        copy.fold_norms()  # type: ignore[operator]
        fast = _Embedder(copy, self._modalities, self._device, self._dtype)
        if self._dtype != torch.float16:  # bfloat16 is coarser still, and only ever asked for
            return fast
        exact = _Embedder(self._model, self._modalities, self._device, torch.float32)
        expected, found = (
            one.finish(one.start(trial))[1].reshape(len(trial), -1) for one in (exact, fast)
        )
        errors, lengths = np.linalg.norm([found - expected, expected], axis=2)
        if (errors <= _FLOAT16_TOLERANCE * lengths).all():
            return fast
        stderr.print(
            f"In float16 this model's embeddings are off by over {_FLOAT16_TOLERANCE} of their "
            "length, so it is embedded in float32."
        )
        return exact

    def start(self, window: Sequence[_Sequence]) -> _Started:
        groups = list(self._groups(window))
        with seeded(0, self._device):  # a model that samples frames at random repeats its score
            rows = torch.cat([self._embed([window[n] for n in g], self._dtype) for g in groups])
        rows = rows.to("cpu", non_blocking=True)
        on_gpu = self._device.type == "cuda"
        arrived = torch.cuda.current_stream(self._device).record_event() if on_gpu else None
        return _Started(window, list(chain.from_iterable(groups)), rows, arrived)

    def finish(self, started: _Started) -> EmbeddedRows:
        """Wait for the rows. A sequence that overflows half precision is redone in float32."""
        if started.arrived:
            started.arrived.synchronize()
        keys = [sequence.fields["key"] for sequence in started.window]
        rows = started.rows.numpy()[np.argsort(started.order)]
        for number in np.flatnonzero(~np.isfinite(rows.reshape(len(rows), -1)).all(1)).tolist():
            rows[number] = self._embed([started.window[number]], torch.float32)[0].cpu().numpy()
            if not np.isfinite(rows[number]).all():
                raise NotFiniteError(
                    f"The model gives NaN or infinity for {keys[number]}, even in float32. Look "
                    "for a diverged run, or for a NaN in the sequence."
                )
        return keys, rows

    @torch.no_grad()
    def _embed(self, group: Sequence[_Sequence], dtype: torch.dtype) -> Tensor:
        clips, lengths = self._padded(group)
        clips, batch = preprocess(clips, self._modalities, self._declared), {}
        if self._forward.takes_batch:
            batch = other_tensors(collate([one.fields for one in group]), {}, self._device)
        rows = self._forward(clips, lengths, batch, dtype).embeddings.float()
        if (shape := rows.shape[1:]) != (self._shape or shape):
            raise UsageError(
                f"Embeddings must have one shape, but the model gave {tuple(self._shape)} and then "
                f"{tuple(shape)} for {group[0].length} frames. Pool over time."
            )
        self._shape = shape
        return rows

    def _groups(self, window: Sequence[_Sequence]) -> Iterator[list[int]]:
        """The positions of each group's sequences. Without padding, a group has one length."""
        forms = [tuple(clip.shape[1:] for clip in one.clips.values()) for one in window]
        values = sum(shape.numel() for shape in forms[0])
        budget = _FRAMES[self._device.type] * min(8, 64 * 64 / values)
        group: list[int] = []
        for place in sorted(range(len(window)), key=lambda n: (forms[n], -window[n].length)):
            if group:
                longest = window[group[0]].length
                fits = (len(group) + 1) * self._padded_length(longest) <= budget
                may_join = self._declared.handles_padding or window[place].length == longest
                if not (fits and may_join and forms[place] == forms[group[0]]):
                    yield group
                    group = []
            group.append(place)
        yield group

    def _padded(self, group: Sequence[_Sequence]) -> tuple[ByModality, ByModality]:
        """A group's clips, on their way to the device, and their lengths."""
        lengths = torch.tensor([sequence.length for sequence in group])
        longest, clips = self._padded_length(int(lengths.max())), {}
        for name, first in group[0].clips.items():
            shape = (len(group), longest, *first.shape[1:])
            batch = torch.empty(shape, dtype=first.dtype, pin_memory=self._device.type == "cuda")
            for slot, sequence in zip(batch, group, strict=True):
                slot[: sequence.length], slot[sequence.length :] = sequence.clips[name], 0
            clips[name] = batch.to(self._device, non_blocking=True)
        return clips, dict.fromkeys(clips, lengths)

    def _padded_length(self, length: int) -> int:
        rounding = _LENGTH_ROUNDING[self._device.type] if self._declared.handles_padding else 1
        return length + -length % rounding
