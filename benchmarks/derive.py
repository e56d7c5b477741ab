"""What `derive` itself costs, beside the loading and compressing that any such job must do.

    python -m benchmarks.derive STORE [--rounds 3]

STORE is a folder with silhouettes and poses. It is copied, and never changed.
"""

import argparse
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import drain, judge, race, seconds, show
from ccgr_data import CCGR
from ccgr_data._runtime.cores import cores
from ccgr_data._runtime.threads import read_ahead
from ccgr_data.ingest import derive, ingest, remove_derived
from ccgr_data.store import Location, Store
from ccgr_data.store.format.members import encode_array


def unchanged(modality: str, sample: dict[str, Any]) -> Any:
    return sample[modality]


def deriving(root: Path, modality: str) -> float:
    taken = seconds(lambda: derive(root, "again", partial(unchanged, modality), inputs=modality))
    remove_derived(root, "again")
    return taken


def load_and_compress(root: Path, modality: str) -> int:
    """The same arrays on as many threads, with nothing checked or written."""
    compress = partial(encode_array, codec=Store(Location(root)).codec(modality))
    arrays = (sample[modality].numpy() for sample in CCGR(root, modality=modality, split="all"))
    return drain(read_ahead(compress, arrays, cores(), cores()))


def copying(source: Path, to: Path) -> float:
    shutil.rmtree(to, ignore_errors=True)
    return seconds(lambda: ingest(source, to))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "store")
        show({"ccgr ingest STORE --to NEW": copying(given.store, root)}, "s", 1)
        for modality in ("pose", "silhouette"):
            count = len(CCGR(root, modality=modality, split="all"))
            print(f"\n{count:,} sequences of {modality}, through a function that returns its input")
            trials: dict[str, Callable[[], float]] = {
                "derive": partial(deriving, root, modality),
                "load and compress": partial(seconds, partial(load_and_compress, root, modality)),
            }
            times = {name: taken / count for name, taken in race(trials, given.rounds).items()}
            show(times, "ms a sequence")
            own = times["derive"] - times["load and compress"]
            judge("derive's own ms a sequence", own * 1e3, at_most=1)


if __name__ == "__main__":
    main()
