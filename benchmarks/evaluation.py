"""The hard protocol beside plain float32 tiles and, if you name one, an earlier release.

    python -m benchmarks.evaluation [--device cuda] [--cells 1782] [--gpu-gb 12] [--release PATH]

The embeddings are synthetic: 399 subjects, 256 x 16 float32. We score every pair of cells from a
file, reading and checks included. The plain tiles start from embeddings already on the device.
They and the release score fewer cells, and each time is also scaled to the full grid.

    python -m benchmarks.evaluation --casia-b [--device cuda]

times the casia-b protocol instead, at that dataset's size, beside a loop over pairs of views.

    python -m benchmarks.evaluation --ou-mvlp [--device cuda]

scores a file of that dataset's 144,312 test sequences, and gives the peak memory beyond the file.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Iterator
from itertools import combinations, permutations, product
from pathlib import Path

import numpy as np
import torch

from benchmarks.harness import judge
from ccgr_data import catalog
from ccgr_data.datasets import DATASETS
from ccgr_data.evaluation import PROTOCOLS, evaluate, load_embeddings, save_embeddings
from ccgr_data.evaluation.cells import Cells
from ccgr_data.evaluation.report.scores import RANKS, Results
from ccgr_data.evaluation.scoring import tabulate
from ccgr_data.evaluation.test_set import TestSet

SUBJECTS = [subject.id for subject in catalog.SUBJECTS if subject.split == "test"]
SHAPE = (256, 16)
CELLS = len(catalog.WALKS) * len(catalog.VIEWS)
#: Directions of variation, and the noise that gives a rank-1 near the paper's 30 to 60%. Isotropic
#: noise has the most near ties short of collapse: all distances lie within a few percent.
DATA = {"low-rank": (128, 1.5), "isotropic": (4096, 4.5), "collapsed": (1, 0.0)}

RELEASE = """
import sys, time, torch
from ccgr_data.evaluation import load_embeddings
torch.zeros(1, device=sys.argv[2])
start = time.perf_counter()
report = load_embeddings(sys.argv[1]).evaluate("hard", device=sys.argv[2])
print(time.perf_counter() - start, report.rank1_hard)
"""

Cell = tuple[catalog.Walk, catalog.View]


def choose_cells(count: int) -> list[Cell]:
    """Whole walks, NM1 and NM2 first. Fewer cells than two walks have are shared between those."""
    walks = sorted(catalog.WALKS, key=lambda walk: walk.covariate != "NM")
    return list(product(walks, catalog.VIEWS[: count // 2]))[:count]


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


def keys_of(cells: list[Cell]) -> list[str]:
    return [f"{s:04d}/{walk.name}/{view.name}" for walk, view in cells for s in SUBJECTS]


def pairs_of(cells: list[Cell]) -> int:
    return sum(one[1] is not other[1] for one, other in combinations(cells, 2))


def show(name: str, seconds: float, pairs: int) -> float:
    each, full = seconds / pairs, pairs_of(choose_cells(CELLS))
    print(f"  {name:<20}{seconds:8.1f} s for {pairs:>9,} pairs; {each * full:9,.0f} s for the grid")
    return each


def plain_tiles(embeddings: np.ndarray, device: torch.device) -> float:
    """Seconds a pair of cells: one batched product a tile, and both directions counted from it."""
    count = len(SUBJECTS)
    cells = len(embeddings) // count
    side, tiles = min(6, cells // 2) if device.type == "cuda" else 1, min(300, cells**2)
    block = torch.tensor(embeddings[: 2 * side * count], device=device).permute(2, 0, 1)
    a, b = (half.contiguous() for half in block.chunk(2, 1))
    a_squares, b_squares = a.square().sum(2)[:, :, None], b.square().sum(2)[:, None]

    def tile() -> torch.Tensor:
        squares = torch.baddbmm(a_squares + b_squares, a, b.mT, alpha=-2)
        distances = squares.clamp_min_(0).sqrt_().sum(0).view(side, count, side, count)
        match = distances.diagonal(dim1=1, dim2=3)
        ranks = (distances <= match.mT[..., None]).sum(3), (distances <= match[:, None]).sum(1)
        return sum((rank <= k).sum() for rank in ranks for k in (1, 5))

    int(tile())
    start = time.perf_counter()
    int(sum(tile() for _ in range(tiles)))
    return show("plain float32 tiles", time.perf_counter() - start, tiles * side**2)


def release(checkout: Path, embeddings: np.ndarray, device: torch.device, folder: Path) -> float:
    """Seconds a pair of cells, on a file with nothing in it that an earlier release lacks."""
    cells = choose_cells(min(len(embeddings) // len(SUBJECTS), 66 if device.type == "cpu" else 132))
    path, keys = folder / "fewer.npz", keys_of(cells)
    np.savez(path, embeddings=embeddings[: len(keys)], keys=keys)
    command = [sys.executable, "-c", RELEASE, str(path), str(device)]
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
    seconds, theirs = map(
        float, subprocess.check_output(command, cwd=folder, env=environment).split()
    )
    each = show("the release", seconds, pairs_of(cells))
    ours = load_embeddings(path).evaluate("hard", device=device).rank1_hard
    print(f"  On those cells its rank-1 hard is {theirs:.5f}, and ours is {ours:.5f}.")
    return each


def run(
    cells: list[Cell],
    data: str,
    device: torch.device,
    checkout: Path | None,
    folder: Path,
    cap: float | None,
) -> None:
    path = folder / "embeddings.npz"
    save_embeddings(path, make_cells(len(cells), data, device), keys_of(cells), synthetic=True)
    if cap:
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, cap * 1e9 / total), device.index or 0)

    start = time.perf_counter()
    stored = load_embeddings(path)
    report = stored.evaluate("hard", device=device)
    seconds = time.perf_counter() - start
    print(
        f"{len(cells)} cells of {data} synthetic embeddings on {device}, "
        f"{torch.get_num_threads()} thread(s)"
    )
    print(f"  rank-1 hard {report.rank1_hard:.2f}%, in {report.precision}")
    if device.type == "cuda":
        print(f"  peak GPU memory {torch.cuda.max_memory_reserved(device) / 1e9:.1f} GB")
    ours = show("ccgr-data", seconds, pairs_of(cells))
    reporting = seconds_of_reporting(cells)
    judge(
        "plain float32 tiles / ccgr-data", plain_tiles(stored.embeddings, device) / ours, at_least=1
    )
    judge("each probe's results, % of the time", 100 * reporting / seconds, at_most=10)
    if len(cells) == CELLS and device.type == "cuda":
        judge("seconds for the full grid", seconds, at_most=60)
    if checkout:
        theirs = release(checkout, stored.embeddings, device, folder)
        print(f"  The release takes {theirs / ours:.1f} times as long.")


def seconds_of_reporting(cells: list[Cell]) -> float:
    """From hits to each probe's result, the figures and their intervals. Any hits take as long."""
    test_set = TestSet(keys_of(cells))
    grid = Cells(test_set, values=1)
    shape = len(cells), grid.columns.max() + 1, len(RANKS), grid.members.shape[1]
    hits = np.ones(shape, np.uint8)
    start = time.perf_counter()
    columns, breakdowns = grid.averages(hits)
    tabulate(test_set, Results("float32", [columns], breakdowns))
    return time.perf_counter() - start


def loop_over_views(
    embeddings: np.ndarray, keys: list[str], device: torch.device
) -> dict[str, float]:
    """CASIA-B's rank-1 as it is usually computed: one distance matrix for each pair of views."""
    protocol = PROTOCOLS["casia-b"]
    subjects, conditions, views = np.array([key.split("/") for key in keys]).T
    in_gallery, scores = np.isin(conditions, protocol.gallery_of("NM")), {}
    for name, own in protocol.probes.items():
        is_probe, accuracies = np.isin(conditions, own), []
        for probe_view, gallery_view in permutations(np.unique(views), 2):
            sides = is_probe & (views == probe_view), in_gallery & (views == gallery_view)
            probes, gallery = (
                torch.from_numpy(embeddings[side]).to(device).permute(2, 0, 1) for side in sides
            )
            nearest = torch.cdist(probes, gallery).mean(0).argmin(1).cpu().numpy()
            accuracies.append(np.mean(subjects[sides[1]][nearest] == subjects[sides[0]]))
        scores[name] = 100 * float(np.mean(accuracies))
    return scores


def run_casia_b(subjects: int, device: torch.device) -> None:
    protocol, rng = PROTOCOLS["casia-b"], np.random.default_rng(0)
    cells = [f"{name}/{angle:03d}" for name in protocol.patterns() for angle in range(0, 181, 18)]
    keys = [f"{subject:03d}/{cell}" for subject in range(75, 75 + subjects) for cell in cells]
    directions, noise = DATA["low-rank"]
    people = rng.standard_normal((subjects, directions), np.float32).repeat(len(cells), 0)
    walks = people + noise * rng.standard_normal(people.shape, np.float32)
    basis = rng.standard_normal((directions, SHAPE[0] * SHAPE[1]), np.float32)
    embeddings = (walks @ basis).reshape(-1, *SHAPE)

    scorers = {
        "ccgr-data": lambda: evaluate(embeddings, keys, protocol, device=device).to_dict()["rank1"],
        "loop over views": lambda: loop_over_views(embeddings, keys, device),
    }
    print(f"casia-b on {len(keys):,} synthetic embeddings on {device}, the best of 3")
    seconds = {}
    for name, score in scorers.items():
        figures = {probes: round(value, 2) for probes, value in score().items()}
        seconds[name] = min(timeit.repeat(score, number=1, repeat=3))
        print(f"  {name:<20}{seconds[name]:8.2f} s, rank-1 {figures}")
    ratio = seconds["loop over views"] / seconds["ccgr-data"]
    judge("loop over views / ccgr-data", ratio, at_least=2)


def run_ou_mvlp(subjects: int, device: torch.device, folder: Path) -> None:
    protocol, path = PROTOCOLS["ou-mvlp"], folder / "embeddings.npz"
    angles = [*range(0, 91, 15), *range(180, 271, 15)]
    cells = [f"{name}/{angle:03d}" for name in protocol.patterns() for angle in angles]
    names = DATASETS["ou-mvlp"].partition.test[:subjects]
    keys = [f"{name}/{cell}" for name in names for cell in cells]
    rng, (directions, noise) = np.random.default_rng(0), DATA["low-rank"]
    basis = rng.standard_normal((directions, SHAPE[0] * SHAPE[1]), np.float32)

    def walks() -> np.ndarray:
        person = rng.standard_normal(directions, np.float32)
        varied = person + noise * rng.standard_normal((len(cells), directions), np.float32)
        return (varied @ basis).reshape(-1, *SHAPE)

    save_embeddings(path, (walks() for _ in names), keys, dataset=DATASETS["ou-mvlp"])
    start = time.perf_counter()
    report = load_embeddings(path).evaluate(device=device, synthetic=True)
    print(f"{report}\nIn {report.precision} on {device}: {time.perf_counter() - start:,.0f} s.")
    # The file is memory-mapped, and all of it is read, so it counts as resident.
    unit = 1 if sys.platform == "darwin" else 1024
    peak, size = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit, path.stat().st_size
    judge(f"GB of peak memory beyond the file's {size / 1e9:.2f}", (peak - size) / 1e9, at_most=4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu", type=torch.device)
    parser.add_argument("--cells", default=132, type=int, help=f"from 4 to {CELLS}; 6.5 MB each")
    parser.add_argument("--data", default="low-rank", choices=DATA)
    parser.add_argument("--gpu-gb", type=float, help="use no more GPU memory than this, such as 12")
    parser.add_argument("--release", type=Path, help="a checkout of an earlier release")
    parser.add_argument(
        "--casia-b",
        nargs="?",
        const=50,
        type=int,
        choices=range(2, 51),
        metavar="SUBJECTS",
        help="time that protocol instead, by default with its 50 subjects",
    )
    parser.add_argument(
        "--ou-mvlp",
        nargs="?",
        const=5154,
        type=int,
        metavar="SUBJECTS",
        help="measure that protocol's memory instead, by default with its 5,154 subjects",
    )
    given = parser.parse_args()
    if given.ou_mvlp:
        with tempfile.TemporaryDirectory() as folder:
            run_ou_mvlp(given.ou_mvlp, given.device, Path(folder))
        return
    if given.casia_b:
        run_casia_b(given.casia_b, given.device)
        return
    if not 4 <= given.cells <= CELLS:
        parser.error(f"--cells runs from 4 to {CELLS}")
    if given.gpu_gb and given.device.type != "cuda":
        parser.error("--gpu-gb needs --device cuda")
    if given.release and not (given.release / "ccgr_data").is_dir():
        parser.error(f"{given.release} has no folder ccgr_data")
    with tempfile.TemporaryDirectory() as folder:
        run(
            choose_cells(given.cells),
            given.data,
            given.device,
            given.release,
            Path(folder),
            given.gpu_gb,
        )


if __name__ == "__main__":
    main()
