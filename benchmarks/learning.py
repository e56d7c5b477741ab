"""Does the trainer learn who is who? Narrow models, scored on subjects that they never saw.

    python -m benchmarks.learning ROOT [MODEL...]

Each is scored untrained, trained, and trained on labels that have nothing to do with the clips.
Training should gain rank-1 easy, and shuffled labels under half as much. Exits with 1 on a miss.
"""

import argparse
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import torch

from ccgr_data import CCGR
from ccgr_data.evaluation import load_embeddings
from ccgr_data.training import Recipe, Settings, Trainer, embed_model, train, training_data

FILTERS = {"preset": "A"}
#: For each model, what makes a few minutes on a CPU enough, and the gain that it should reach.
SHORT_RUNS = {
    "gaitbase": ({"width": 1 / 8, "frames": 8, "rate": 0.03}, 30),
    "cstl": ({"width": 1 / 8, "frames": 8, "rate": 1e-3}, 15),
    "geinet": ({"width": 1 / 2, "frames": 30, "rate": 1e-3}, 15),
}


def with_shuffled_labels(recipe: Recipe, root: str, device: str, steps: int, out: Path) -> float:
    """Rank-1 easy after `steps` steps in which each batch's labels are made up."""
    ds = training_data(recipe, root, **FILTERS)
    subjects, sequences = recipe.batch
    torch.manual_seed(recipe.seed)
    trainer = Trainer(recipe, len(ds.subjects), device, precision="float32")
    for batch in islice(ds.identity_batches(subjects, sequences), steps):
        labels = torch.randperm(len(ds.subjects))[:subjects].repeat(sequences)
        trainer.step({**batch, "label": labels[torch.randperm(len(labels))]})
    test_set = CCGR(root, split="test", **FILTERS)
    embed_model(trainer.model, test_set, out, device=device, precision="float32")
    return load_embeddings(out).evaluate("easy", device=device).rank1_easy


def learns(model: str, root: str, steps: int, seed: int, device: str) -> bool:
    changes, target = SHORT_RUNS[model]
    drops = [max(1, steps * 7 // 9)]
    recipe = Recipe.paper(
        model, mini=False, batch=(8, 4), steps=steps, drops=drops, seed=seed, **changes
    )
    settings = Settings(device=device, precision="float32", log_every=steps)
    with tempfile.TemporaryDirectory() as name:
        control = Path(name) / "control.npz"
        untrained = with_shuffled_labels(recipe, root, device, 0, control)
        start = time.perf_counter()
        report = train(recipe, Path(name) / "run", root, filters=FILTERS, settings=settings)
        seconds = time.perf_counter() - start
        shuffled = with_shuffled_labels(recipe, root, device, steps, control)

    gain = report.rank1_easy - untrained
    met = gain >= target and shuffled - untrained < gain / 2
    kind = "synthetic sequences" if report.synthetic else "sequences"
    print(
        f"{model}: rank-1 easy on {report.sequences:,} {kind} of {report.subjects} unseen subjects"
    )
    print(f"  untrained        {untrained:5.1f}")
    print(f"  trained          {report.rank1_easy:5.1f}  ({seconds:.0f} s, with scoring)")
    print(f"  shuffled labels  {shuffled:5.1f}")
    print(
        f"  gain             {gain:5.1f}  (target {target}: {'met' if met else 'MISSED'})",
        flush=True,
    )
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("root")
    parser.add_argument("models", nargs="*", default=list(SHORT_RUNS), help=", ".join(SHORT_RUNS))
    parser.add_argument("--steps", type=int, default=900)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    met = [learns(m, given.root, given.steps, given.seed, given.device) for m in given.models]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
