"""Embedding a folder of another dataset, beside embedding the same sequences from a store.

    python -m benchmarks.folder FOLDER STORE

FOLDER has `<subject>/<condition>/<view>/` with aligned pickles, and STORE the same silhouettes.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from torch import nn
from torch.utils.data import Dataset

from benchmarks.harness import judge, race, show
from ccgr_data import CCGR
from ccgr_data.interop import SequenceFolder
from ccgr_data.training import embed_model
from ccgr_data.training.models import GaitBase, GEINet


def timed(model: nn.Module, dataset: Callable[[], Dataset], out: Path) -> Callable[[], float]:
    """Seconds a sequence, from opening the dataset to the finished file."""

    def run() -> float:
        start = time.perf_counter()
        count = embed_model(model, dataset(), out, device="cpu")
        return (time.perf_counter() - start) / count

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("store", type=Path)
    given = parser.parse_args()
    datasets = {
        "folder": lambda: SequenceFolder(given.folder),
        "store": lambda: CCGR(given.store, split="all"),
    }
    # The cheaper the network, the more reading shows.
    models = {"GaitBase, 1/16 width": GaitBase(2, width=1 / 16), "GEINet": GEINet(2)}
    with tempfile.TemporaryDirectory() as scratch:
        for name, model in models.items():
            out = Path(scratch, "embeddings.npz")
            times = race({kind: timed(model, make, out) for kind, make in datasets.items()}, 3)
            print(f"  {name}")
            show(times, "ms a sequence")
            judge("folder / store", times["folder"] / times["store"], at_most=1.3)


if __name__ == "__main__":
    main()
