"""Does the trainer learn who is who? A narrow GaitBase, scored on subjects that it never saw.

    python -m benchmarks.learning ROOT

It is scored untrained, trained, and trained on labels that have nothing to do with the clips.
The target is 30 points of rank-1 easy from training, and under half of that gain from the
shuffled labels. Exits with 1 on a miss.
"""

import argparse
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import torch

from ccgr_data.evaluation import load_embeddings
from ccgr_data.training import Recipe, Settings, Trainer, train, training_data
from ccgr_data.training.devices import working_on
from ccgr_data.training.embedding import HeldOut
from ccgr_data.training.runs import Run

FILTERS = {"preset": "A"}
TARGET = 30


def with_shuffled_labels(
    recipe: Recipe, root: str, settings: Settings, steps: int, scratch: Path
) -> float:
    """Rank-1 easy after `steps` steps in which each batch's labels are made up."""
    ds = training_data(recipe, root, **FILTERS)
    subjects, sequences = recipe.batch
    torch.manual_seed(recipe.seed)
    with working_on(settings.device) as device:
        trainer = Trainer(recipe, len(ds.subjects), device, precision=settings.precision)
        batches = ds.identity_batches(subjects, sequences, device=device, dtype=torch.float32)
        for batch in islice(batches, steps):
            labels = torch.randperm(len(ds.subjects))[:subjects].repeat(sequences)
            trainer.step({**batch, "label": labels[torch.randperm(len(labels))]})
        held_out = HeldOut(Run.of(recipe, ds, FILTERS), root, {}, settings)
        held_out.embed(trainer.model, scratch / "control.npz", device)
    return load_embeddings(scratch / "control.npz").evaluate("easy", device=device).rank1_easy


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("root")
    parser.add_argument("--steps", type=int, default=900)
    parser.add_argument("--rate", type=float, default=0.03)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    recipe = Recipe.paper(
        "gaitbase",
        width=1 / 8,
        batch=(8, 4),
        frames=8,
        steps=given.steps,
        rate=given.rate,
        drops=[max(1, given.steps * 7 // 9)],
        seed=given.seed,
    )
    settings = Settings(device=given.device, precision="float32")

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        untrained = with_shuffled_labels(recipe, given.root, settings, 0, scratch)
        start = time.perf_counter()
        report = train(recipe, scratch / "run", given.root, filters=FILTERS, settings=settings)
        seconds = time.perf_counter() - start
        shuffled = with_shuffled_labels(recipe, given.root, settings, recipe.steps, scratch)

    gain = report.rank1_easy - untrained
    met = gain >= TARGET and shuffled - untrained < gain / 2
    kind = "synthetic sequences" if report.synthetic else "sequences"
    print(f"Rank-1 easy on {report.sequences:,} {kind} of {report.subjects} unseen subjects")
    print(f"untrained        {untrained:5.1f}")
    print(f"trained          {report.rank1_easy:5.1f}  ({seconds:.0f} s, with scoring)")
    print(f"shuffled labels  {shuffled:5.1f}")
    print(f"gain             {gain:5.1f}  (target {TARGET}: {'met' if met else 'MISSED'})")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
