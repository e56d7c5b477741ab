"""What a user's code computes, reduced to a few numbers that can be compared later.

It is computed on the CPU in float32, so that every machine draws the same random numbers and only
rounding differs. Code that needs a GPU runs there, and its results get names of their own.
"""

import math
import re
import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ccgr_data import GaitDataset, collate
from ccgr_data.evaluation.provenance import Fingerprint, Measurement, differences
from ccgr_data.evaluation.run.record import ArraySpec, Run, SampleSpec
from ccgr_data.loading import Sample, Sampler
from ccgr_data.modalities import MODALITIES
from ccgr_data.modalities.derived import Derived
from ccgr_data.training.inference import embed_samples
from ccgr_data.training.recipe import Recipe
from ccgr_data.training.seeding import seeded
from ccgr_data.training.settings import Transform
from ccgr_data.training.trainer import Trainer

#: Measures some code once.
Probe = Callable[[], Fingerprint]

_ROUNDING, _HALF_ROUNDING, _EXACT = 1e-3, 3e-2, 1e-6
_SKETCH_SIZE = 16
DRAWS = 16  # of code that may act only now and then
_TRIES = 8  # to be sure that a difference is not the code's own noise


def measure(probe: Probe, tries: int = 2) -> Fingerprint:
    """Code that does not repeat itself gets a tolerance well above its noise."""
    first, *others = (probe() for _ in range(tries))

    def widened(name: str, measured: Measurement) -> Measurement:
        noise = max((measured.distance(one[name]) for one in others if name in one), default=0.0)
        return Measurement(values=measured.values, tolerance=measured.tolerance + 10 * noise)

    return {name: widened(name, measured) for name, measured in first.items()}


def changed_results(recorded: Fingerprint, probe: Probe) -> list[str]:
    """The names of the results that are no longer the recorded ones."""
    if not (recorded and differences(recorded, probe())):
        return []
    return differences(recorded, measure(probe, _TRIES))


def of_training(recipe: Recipe, run: Run, ds: GaitDataset, samples: list[Sample]) -> Fingerprint:
    """A new model's embedding, its loss on these 2 x 2 samples, and its optimizer."""
    recipe = recipe.model_copy(update={"seed": 0, "batch": (2, 2)})

    def on(device: torch.device) -> Iterator[tuple[str, Measurement]]:
        with closing(Trainer(recipe, ds, device, precision="float32")) as trainer:
            yield "optimizer", _optimizer(trainer)
            with suppress(Exception):
                yield "embedding", _embedding(trainer.model, run, device)
            terms = trainer.local_losses(collate(samples))
            values = _finite(torch.stack([terms[name].cpu() for name in sorted(terms)]))
            yield "loss", Measurement.of(values, _rounding(trainer.model))

    return _on_cpu_or_gpu(on)


def of_weights(model: nn.Module, run: Run) -> Fingerprint:
    """A trained model's embedding of a made-up sample."""

    def on(device: torch.device) -> Iterator[tuple[str, Measurement]]:
        yield "embedding", _embedding(model, run, device)

    return _on_cpu_or_gpu(on)


def of_samples(role: str, samples: Iterable[Sample]) -> Fingerprint:
    """Each array of the samples, which are drawn here, under a fixed seed."""
    sketches = defaultdict(list)
    with seeded(0):
        for sample in samples:
            for name, value in sample.items():
                if (array := _as_tensor(value)) is not None:
                    sketches[f"{role} {name}"].append(_sketch(array))
    return {
        name: Measurement.of(_sketch(torch.cat(some)), _ROUNDING) for name, some in sketches.items()
    }


def of_test_transform(transform: Transform, run: Run) -> Fingerprint:
    with suppress(Exception):  # it may need real frames, or files beside the run's own store
        samples = (transform(made_up(run.samples["stored"])) for _ in range(DRAWS))
        return of_samples("test_transform", samples)
    return {}


def of_sampler(sampler: Sampler, ds: GaitDataset) -> Fingerprint:
    draws = (sampler(ds, step, np.random.default_rng(step)) for step in range(DRAWS))
    return of_samples("sampler", ({"rows": np.asarray(rows)} for rows in draws))


def spec_of(sample: Sample) -> SampleSpec:
    spec: SampleSpec = {}
    for name, value in sample.items():
        if isinstance(value, str | int | float):
            spec[name] = value
        elif (array := _as_tensor(value)) is not None and array.numel():
            low, high = (bound.item() for bound in _finite(array).aminmax())
            dtype = str(array.dtype).removeprefix("torch.")
            spec[name] = ArraySpec(shape=array.shape, dtype=dtype, low=low, high=high)
    return spec


def made_up(spec: SampleSpec) -> Sample:
    return {
        name: _pattern(one) if isinstance(one, ArraySpec) else one for name, one in spec.items()
    }


def _pattern(spec: ArraySpec) -> Tensor:
    """Noise with stripes along each axis, so that pooling over the others does not erase it."""
    random = np.random.RandomState(0)  # the one generator that NumPy never changes
    values = random.random_sample(spec.shape)
    for axis, size in enumerate(spec.shape):
        values += random.random_sample([size] + [1] * (len(spec.shape) - axis - 1))
    contrasted = np.clip(values - len(spec.shape) / 2, 0, 1)
    array = torch.as_tensor(spec.low + (spec.high - spec.low) * contrasted)
    dtype = getattr(torch, spec.dtype)
    return (array if dtype.is_floating_point else array.round()).to(dtype)


def _on_cpu_or_gpu(
    results_on: Callable[[torch.device], Iterator[tuple[str, Measurement]]],
) -> Fingerprint:
    """What the code cannot compute from so small an input is left out.

    A real fault in it shows, with its traceback, once it trains or embeds.
    """
    found: Fingerprint = {}
    try:
        found.update(results_on(torch.device("cpu")))
    except Exception as error:
        # Any other fault, such as an index out of range, would end the process on a GPU.
        if torch.cuda.is_available() and re.search("cpu|gpu|cuda", str(error), re.IGNORECASE):
            gpu = torch.device("cuda", torch.cuda.current_device())
            with suppress(Exception):
                found.update((f"{name} on a GPU", result) for name, result in results_on(gpu))
    return found


def _embedding(model: nn.Module, run: Run, device: torch.device) -> Measurement:
    derived = {name: Derived(name, description) for name, description in run.derived.items()}
    modalities = {name: derived.get(name) or MODALITIES[name] for name in run.frame_shapes}
    sample = made_up(run.samples["tested"])
    [(_, rows)] = embed_samples(model, [sample], modalities, device, "float32")
    return Measurement.of(_sketch(torch.from_numpy(rows)), _rounding(model))


def _optimizer(trainer: Trainer) -> Measurement:
    """Its class, each group's size and settings, and the rates that its scheduler will give."""
    optimizer, steps = trainer.optimizer, trainer.recipe.steps
    numbers: list[Any] = [1 + zlib.crc32(type(optimizer).__name__.encode()) % 1000]
    for group in optimizer.param_groups:
        numbers.append(len(group["params"]))
        for name in sorted(group.keys() - {"params", "fused", "foreach"}):
            numbers += group[name] if isinstance(group[name], tuple) else [group[name]]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        for step in range(1, steps) if (scheduler := trainer.scheduler) else ():
            scheduler.step()  # type: ignore[union-attr]
            if step % -(-steps // DRAWS) == 0:
                numbers += [float(group["lr"]) for group in optimizer.param_groups]
    # Logarithms give an eps as much weight as a rate. New versions of torch add unset options.
    logarithms = [math.log(abs(n)) for n in numbers if isinstance(n, Real) and n]
    return Measurement.of(np.array(logarithms), _EXACT)


def _rounding(model: nn.Module) -> float:
    is_half = any(weight.dtype in (torch.half, torch.bfloat16) for weight in model.parameters())
    return _HALF_ROUNDING if is_half else _ROUNDING


def _sketch(array: Tensor) -> Tensor:
    """Sums under fixed random signs, which keep distances roughly as they are."""
    values = _finite(array).flatten()
    signs = torch.from_numpy(np.random.RandomState(0).randint(2, size=len(values)) * 2 - 1)
    buckets = torch.from_numpy(np.random.RandomState(1).randint(_SKETCH_SIZE, size=len(values)))
    return torch.bincount(buckets, values * signs, _SKETCH_SIZE)


def _as_tensor(value: object) -> Tensor | None:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "buif":
        return torch.from_numpy(np.array(value))
    return value if isinstance(value, Tensor) and not value.is_complex() else None


def _finite(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().double().nan_to_num(0, 0, 0)
