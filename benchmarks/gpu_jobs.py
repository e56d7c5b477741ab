"""What `benchmarks.gpu` times. It uses only the public interface, so any release can run it."""

import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from ccgr_data import CCGR
from ccgr_data.evaluation import load_embeddings
from ccgr_data.training import Recipe, Settings, embed, read_log, train

READING = 10  # steps


def steps(root: str, run: Path, model: str, readings: int, compiled: bool, **changes: Any) -> dict:
    """The median reading of the run's own log, which leaves out those that compile a new shape."""
    recipe = Recipe.paper(model, mini=False, steps=READING * readings, **changes)
    settings = Settings(log_every=READING, score=False, compile=compiled)
    train(recipe, run, root, settings=settings)
    lines = read_log(run)
    seconds = [recipe.batch[0] * recipe.batch[1] / line["sequences_per_second"] for line in lines]
    usual = statistics.median(seconds[1:])
    return {
        "seconds": usual,
        "wait": statistics.median(line["data_wait"] for line in lines[1:]),
        "start": READING * (sum(seconds) - readings * usual),
    }


def embedding(root: str, run: Path, subjects: str, check: bool) -> dict:
    """A whole call of `embed`, after a small one that starts CUDA."""
    few, out = {"subjects": "601-604"}, run / "timed.npz"
    embed(run, run / "few.npz", filters=few)
    start = time.perf_counter()
    embed(run, out, filters={"subjects": subjects})
    taken = time.perf_counter() - start
    frames = CCGR(root, split="test", subjects=subjects).table["silhouette_length"].to_numpy().sum()
    result = {"frames": int(frames), "speed": frames / taken}
    if check:
        import torch

        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            embed(run, run / "few.npz", filters=few, settings=Settings(precision="float32"))
        exact = load_embeddings(run / "few.npz").embeddings
        errors = load_embeddings(out).embeddings[: len(exact)] - exact
        result["error"] = float(np.sqrt((errors**2).sum((1, 2)) / (exact**2).sum((1, 2))).max())
    return result


if __name__ == "__main__":
    for name, root, run, options in json.loads(sys.argv[1]):
        job = {"steps": steps, "embedding": embedding}[name]
        print(json.dumps(job(root, Path(run), **options)), flush=True)
