"""The hard protocol against scoring one pair of cells at a time, as the authors' script does.

    python -m benchmarks.evaluation [--device cuda] [--cells 1782] [--data isotropic]

The embeddings are synthetic: 399 subjects, 256 x 16 float32. We score every pair of cells from a
file, reading and checks included. The baseline's time is that of a sample of the pairs, scaled up.
It picks rows by comparing names over a full-size list, with each probe cell picked only once.
"""

import argparse
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path

import numpy as np
import torch

from ccgr_data import catalog
from ccgr_data.evaluation import load_embeddings, save_embeddings

SUBJECTS = [subject.id for subject in catalog.SUBJECTS if subject.split == "test"]
SHAPE = (256, 16)
NAMES = 650_000
CELLS = len(catalog.WALKS) * len(catalog.VIEWS)
#: Directions of variation, and the noise that gives a rank-1 near the paper's 30 to 60%. Isotropic
#: noise is the screen's worst case short of collapse: all distances lie within a few percent.
DATA = {"low-rank": (128, 1.5), "isotropic": (4096, 4.5), "collapsed": (1, 0.0)}

Cell = tuple[catalog.Walk, catalog.View]


def choose_cells(count: int) -> list[Cell]:
    """Whole walks, NM1 and NM2 first."""
    walks = sorted(catalog.WALKS, key=lambda walk: walk.covariate != "NM")
    return list(product(walks, catalog.VIEWS))[:count]


def make_cells(count: int, data: str, device: torch.device) -> Iterator[torch.Tensor]:
    torch.manual_seed(0)
    directions, noise = DATA[data]
    values = SHAPE[0] * SHAPE[1]
    people = torch.randn(len(SUBJECTS), directions, device=device) * (noise > 0)
    basis = torch.randn(directions, values, device=device)
    offset = torch.randn(values, device=device)
    for _ in range(count):
        walkers = people + noise * torch.randn_like(people)
        yield ((walkers if directions == values else walkers @ basis) + offset).view(-1, *SHAPE)


class Baseline:
    def __init__(self, embeddings: np.ndarray, cells: list[Cell], device: torch.device) -> None:
        self.embeddings, self.device = embeddings, device
        self.subjects = np.tile(np.array(SUBJECTS).astype(str), len(cells))
        padding = [""] * (NAMES - len(embeddings))
        self.walks = np.array([walk.folder for walk, _ in cells for _ in SUBJECTS] + padding, "U11")
        self.views = np.array([view.folder for _, view in cells for _ in SUBJECTS] + padding)

    def pick(self, cell: Cell) -> tuple[torch.Tensor, np.ndarray]:
        rows = np.flatnonzero((self.walks == cell[0].folder) & (self.views == cell[1].folder))
        block = torch.from_numpy(self.embeddings[rows]).to(self.device)
        return block.permute(2, 0, 1).contiguous(), self.subjects[rows]

    def rank1(self, probe: Cell, galleries: list[Cell]) -> list[float]:
        x, probe_subjects = self.pick(probe)
        scores = []
        for gallery in galleries:
            y, gallery_subjects = self.pick(gallery)
            distances = sum(torch.cdist(a, b) for a, b in zip(x, y, strict=True)) / len(x)
            nearest = distances.sort(1).indices[:, :5].cpu().numpy()
            found = np.cumsum(gallery_subjects[nearest] == probe_subjects[:, None], 1) > 0
            scores.append(100 * found[:, 0].mean())
        return scores


def run(cells: list[Cell], data: str, device: torch.device, clock: Callable[[], float]) -> None:
    keys = [f"{subject}/{walk.name}/{view.name}" for walk, view in cells for subject in SUBJECTS]
    pairs = sum(probe[1] is not gallery[1] for probe, gallery in product(cells, cells))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "embeddings.npz"
        save_embeddings(path, make_cells(len(cells), data, device), keys, synthetic=True)
        start = clock()
        stored = load_embeddings(path)
        report = stored.evaluate("hard", device=device)
        ours = clock() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        extra = peak * (1 if sys.platform == "darwin" else 1024) - stored.embeddings.nbytes
        on_gpu = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0

        baseline, views = Baseline(stored.embeddings, cells, device), len(catalog.VIEWS)
        baseline.rank1(cells[0], cells[1:3])  # warm up
        start, gaps = clock(), []
        for probe in cells[views : 2 * views : 4]:  # NM2 against NM1, which the report also has
            galleries = [cell for cell in cells[:views] if cell[1] is not probe[1]]
            expected = [report.view_pairs[probe[1].name][view.name] for _, view in galleries]
            gaps.extend(np.abs(np.subtract(baseline.rank1(probe, galleries), expected)))
        theirs = (clock() - start) / len(gaps) * pairs

    print(f"{data} synthetic embeddings, {len(cells)} cells, {pairs:,} pairs, on {device}", end="")
    print(f" with {torch.get_num_threads()} thread(s); rank-1 hard {report.rank1_hard:.2f}%")
    print(f"  baseline  {theirs / pairs * 1e3:8.3f} ms a pair (from {len(gaps)} pairs)")
    print(f"  ccgr-data {ours / pairs * 1e3:8.3f} ms a pair ({ours:.1f} s): {theirs / ours:.1f}x")
    print(f"  rank-1 differs from the baseline's by {np.mean(gaps):.4f} a pair on average")
    print(f"  peak memory beyond the embeddings, with Python and PyTorch: {extra / 1e9:.2f} GB")
    if on_gpu:
        print(f"  peak GPU memory: {on_gpu / 1e9:.2f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu", type=torch.device)
    parser.add_argument("--cells", default=165, type=int, help=f"from 66 to {CELLS}; 6.5 MB each")
    parser.add_argument("--data", default="low-rank", choices=DATA)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    arguments = parser.parse_args()
    if not 66 <= arguments.cells <= CELLS:
        parser.error(f"--cells runs from 66 to {CELLS}")
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    run(choose_cells(arguments.cells), arguments.data, arguments.device, clock)


if __name__ == "__main__":
    main()
