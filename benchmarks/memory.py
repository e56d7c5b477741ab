"""The bytes that a training step of each built-in model holds, at its papers' batches.

    python -m tests.cudasim -m benchmarks.memory [MODEL...]

The simulated GPU allocates every tensor and computes nothing, so this takes seconds. It counts live
tensors. A real card also holds CUDA's context, cuDNN's workspaces and the allocator's cache, which
is why the target for a card of 24 GB is 20 GiB.
"""

import gc
import math
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from benchmarks.harness import judge
from ccgr_data.datasets import DATASETS
from ccgr_data.training import Recipe, Trainer
from ccgr_data.training.models.registry import BUILT_IN
from ccgr_data.training.recompute import can_recompute
from tests import cudasim

CLASSES, TARGET_GIB = 571, 20


def write_backbone(folder: Path, size: int = 384) -> str:
    """A backbone of DINOv2-small's shape, with random weights."""
    from transformers import Dinov2Config, Dinov2Model

    config = Dinov2Config(hidden_size=size, num_attention_heads=6, image_size=518)
    Dinov2Model(config).save_pretrained(folder)
    return str(folder)


def typical_batch(recipe: Recipe, device: str) -> dict[str, torch.Tensor]:
    """Random clips, whose lengths are spread evenly over the recipe's range."""
    count, name = math.prod(recipe.batch), recipe.modality
    frame = {"pose": (17, 3), "rgb": (3, *recipe.rgb_size)}.get(name, (64, 64))
    return {
        name: torch.rand(count, recipe.frames[1], *frame, device=device),
        f"{name}_length": torch.linspace(*recipe.frames, count).round().long(),
        "label": torch.arange(count) // recipe.batch[1],
    }


def peak_bytes(recipe: Recipe, *, recompute: bool = False) -> int:
    """Over two steps, since the second also holds the optimizer's state."""
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    trainer = Trainer(recipe, CLASSES, "cuda", recompute=recompute)
    for _ in range(2):
        trainer.step(typical_batch(recipe, "cuda"))
    return torch.cuda.max_memory_allocated() - before


@contextmanager
def shapes_only() -> Iterator[None]:
    """For the block, the simulated GPU computes nothing, and never runs out of memory."""
    from tests.cudasim.state import settings

    settings.shapes_only, settings.memory_fraction = True, math.inf
    try:
        yield
    finally:
        settings.shapes_only, settings.memory_fraction = False, 1.0


def recipes_of(name: str, arguments: dict[str, object]) -> dict[str, Recipe]:
    """A model's recipes, by the first dataset on which each has its sizes."""
    by_size: dict[str, tuple[str, Recipe]] = {}
    for dataset in DATASETS:
        recipe = Recipe.paper(name, dataset=dataset, model_args=arguments)
        by_size.setdefault(f"{recipe.batch}{recipe.frames}{recipe.model_args}", (dataset, recipe))
    return dict(by_size.values())


def report(what: str, recipe: Recipe) -> None:
    with shapes_only():
        sizes = {"plain": peak_bytes(recipe) / 2**30}
        if can_recompute(recipe.network()):
            sizes["recomputed"] = peak_bytes(recipe, recompute=True) / 2**30
    figures = ", ".join(f"{size:.1f} GiB {how}" for how, size in sizes.items())
    print(f"    {what}, batch {recipe.batch}, frames {recipe.frames}: {figures}")
    judge(f"{what}, simulated GiB", min(sizes.values()), at_most=TARGET_GIB)


def main(names: list[str]) -> None:
    if not cudasim.is_active():
        sys.exit("This needs the simulator: python -m tests.cudasim -m benchmarks.memory")
    with tempfile.TemporaryDirectory() as scratch:
        for name in names or BUILT_IN:
            arguments = {"backbone": write_backbone(Path(scratch))} if name == "biggergait" else {}
            for dataset, recipe in recipes_of(name, arguments).items():
                report(f"{name} on {dataset}", recipe)
            if name == "biggergait":
                plain = Recipe.paper(name, dataset="ccgr", model_args=arguments | {"form": "plain"})
                report(f"{name} in its plain form", plain)


if __name__ == "__main__":
    main(sys.argv[1:])
