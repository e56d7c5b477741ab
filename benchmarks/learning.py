"""Does the trainer learn who is who? Narrow models, scored on subjects that they never saw.

    python -m benchmarks.learning ROOT [MODEL...]
    python -m benchmarks.learning walkers biggergait

Each is scored untrained, trained, and trained on labels that have nothing to do with the clips.
Training should gain rank-1, and shuffled labels under half as much. Exits with 1 on a miss. The
figure is rank-1 easy on CCGR, and on another dataset the mean over its protocol's probe sets.
The root `walkers` is a new store with the RGB of 24 + 16 synthetic walkers.
"""

import argparse
import re
import sys
import tempfile
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import nn

from ccgr_data import GaitDataset, synthetic
from ccgr_data.evaluation import load_embeddings
from ccgr_data.ingest import ingest
from ccgr_data.loading import open_dataset
from ccgr_data.roots import open_store
from ccgr_data.training import (
    Recipe,
    Settings,
    Trainer,
    embed_model,
    load_model,
    train,
    training_data,
)


class ShortRun(NamedTuple):
    changes: Mapping[str, Any]  #: of the recipe, so that a few minutes on a CPU are enough
    target: float  #: the gain that it should reach
    filters: Mapping[str, Any] = {"preset": "A"}  #: on CCGR
    test_options: Mapping[str, Any] = {}  #: more arguments for the test set


_RGB = {"rgb_size": (112, 56), "rgb_fit": "frame"}
SHORT_RUNS = {
    "gaitbase": ShortRun({"width": 1 / 8, "frames": 8, "rate": 0.03}, 30),
    "cstl": ShortRun({"width": 1 / 8, "frames": 8, "rate": 1e-3}, 15),
    "geinet": ShortRun({"width": 1 / 2, "frames": 30, "rate": 1e-3}, 15),
    "biggergait": ShortRun(
        {
            "width": 1 / 4,
            "batch": (8, 2),
            "frames": 2,
            "steps": 120,
            "model_args": {"patch_rows": 8, "mask_steps": 40},
            **_RGB,
        },
        15,
        filters={},
        test_options={"frames": 4, **_RGB},
    ),
}


def with_shuffled_labels(recipe: Recipe, ds: GaitDataset, device: str, steps: int) -> nn.Module:
    """The model after `steps` steps in which each batch's labels are made up."""
    subjects, sequences = recipe.batch
    torch.manual_seed(recipe.seed)
    trainer = Trainer(recipe, len(ds.subjects), device, precision="float32")
    for batch in islice(ds.identity_batches(subjects, sequences), steps):
        labels = torch.randperm(len(ds.subjects))[:subjects].repeat(sequences)
        trainer.step({**batch, "label": labels[torch.randperm(len(labels))]})
    return trainer.model


def learns(name: str, root: str, folder: Path, steps: int | None, seed: int, device: str) -> bool:
    run = SHORT_RUNS[name]
    changes = {"batch": (8, 4), "steps": 900, **run.changes} | ({"steps": steps} if steps else {})
    drops = [max(1, changes["steps"] * 7 // 9)]
    recipe = Recipe.paper(name, mini=False, drops=drops, seed=seed, **changes)
    is_ccgr = open_store(root).dataset.name == "ccgr"
    filters = run.filters if is_ccgr else {}
    ds = training_data(recipe, root, **filters)
    test_set = open_dataset(
        root, modality=recipe.modality, split="test", **filters, **run.test_options
    )

    def score(what: str, model: nn.Module) -> float:
        embed_model(model, test_set, folder / "test.npz", device=device, precision="float32")
        report = load_embeddings(folder / "test.npz").evaluate(
            "easy" if is_ccgr else None, device=device
        )
        rank1 = fmean(v for k, v in report.headline.items() if re.fullmatch(r"rank1([ _].*)?", k))
        print(f"  {what:<17}{rank1:5.1f}", flush=True)
        return rank1

    kind = "synthetic sequences" if test_set.synthetic else "sequences"
    people = len(test_set.subjects)
    print(f"{name}: rank-1 on {len(test_set):,} {kind} of {people} unseen subjects")
    untrained = score("untrained", with_shuffled_labels(recipe, ds, device, 0))
    settings = Settings(device=device, precision="float32", log_every=recipe.steps, score=False)
    train(recipe, folder / name, root, filters=filters, settings=settings)
    gain = score("trained", load_model(folder / name)) - untrained
    control = with_shuffled_labels(recipe, ds, device, recipe.steps)
    control_gain = score("shuffled labels", control) - untrained
    met = gain >= run.target and control_gain < gain / 2
    print(f"  {'gain':<17}{gain:5.1f}  (target {run.target}: {'met' if met else 'MISSED'})")
    return met


def walkers_store(folder: Path) -> str:
    synthetic.write_tree(folder / "tree", subjects=[*range(1, 25), *range(601, 617)])
    ingest([folder / "tree"], folder / "store", modality="rgb")
    return str(folder / "store")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("root", help="A store, or `walkers`.")
    parser.add_argument(
        "models", nargs="*", default=["gaitbase", "cstl", "geinet"], help=", ".join(SHORT_RUNS)
    )
    parser.add_argument("--steps", type=int, help="By default 900, or 120 for biggergait.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        root = walkers_store(Path(name)) if given.root == "walkers" else given.root
        met = [
            learns(model, root, Path(name), given.steps, given.seed, given.device)
            for model in given.models
        ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
