"""Every interface that users call, on stores of two shapes, beside its floor."""

import json
import subprocess
import sys
from collections.abc import Callable, Iterable
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from benchmarks import stores
from benchmarks.contender import CLIPS
from benchmarks.harness import forever, judge, per_item, race, seconds, show
from benchmarks.inputs import Inputs
from benchmarks.peers import bare_zstd
from ccgr_data import CCGR, Frames, collate
from ccgr_data._runtime.cores import cores
from ccgr_data.ingest import ingest
from ccgr_data.interop.opengait import DataSet
from ccgr_data.store import Location, Store

ALL = ["silhouette", "parsing", "pose"]

#: How to make the stream, sequences in each item, and the modalities and threads of its floor.
Case = tuple[Callable[[], Iterable[Any]], int, list[str], int]


def cases(root: Path, url: str, scratch: Path) -> dict[str, Case]:
    ds = partial(CCGR, root, split="all", shuffle=True)
    whole, clips, sil, every = ds(), ds(**CLIPS), ["silhouette"], cores()
    indexed, zstd = clips.indexed(), CCGR(scratch / "store", split="all", shuffle=True, **CLIPS)
    subjects = {"TRAIN_SET": list(whole.subjects)}
    (scratch / "partition.json").write_text(json.dumps(subjects))
    config = {"dataset_root": root, "dataset_partition": scratch / "partition.json"}
    opengait = DataSet(config | {"data_in_use": "sil"}, True)
    rows = np.random.default_rng(0).permutation(len(whole)).tolist()
    remote = partial(CCGR, url, split="all", cache=False, **CLIPS)
    in_order, shuffled = remote(), remote(shuffle=True)
    found: dict[str, Case] = {
        "iteration, whole": (lambda: whole, 1, sil, every),
        "iteration, clips": (lambda: clips, 1, sil, every),
        "ds.webdataset(), clips": (clips.webdataset, 1, sil, every),
        "indexing, whole": (lambda: (whole[row] for row in cycle(rows)), 1, sil, 1),
        "indexing, clips": (lambda: (clips[row] for row in cycle(rows)), 1, sil, 1),
        "indexed(), clips": (lambda: (indexed[row] for row in cycle(rows)), 1, sil, 1),
        "zstd: indexing, clips": (lambda: (zstd[row] for row in cycle(rows)), 1, sil, 1),
        "zstd: batches, clips": (partial(zstd.batches, 128), 128, sil, every),
        "zstd: identity": (partial(zstd.identity_batches, 8, 16), 128, sil, every),
        "OpenGait adapter": (lambda: (opengait[row] for row in cycle(rows)), 1, sil, 1),
        "batches, whole": (partial(whole.batches, 128), 128, sil, every),
        "batches, clips": (partial(clips.batches, 128), 128, sil, every),
        "identity, float32": (
            partial(clips.identity_batches, 8, 16, dtype=torch.float32),
            128,
            sil,
            every,
        ),
        "S3: iteration in order": (lambda: in_order, 1, sil, every),
        "S3: batches in order": (partial(in_order.batches, 128), 128, sil, every),
        "S3: batches, shuffled": (partial(shuffled.batches, 128), 128, sil, every),
        "S3: identity": (partial(shuffled.identity_batches, 8, 16), 128, sil, every),
    }
    for name, frames in {"20-40": (20, 40), "ordered": Frames(30, ordered=True, slack=4)}.items():
        stream = partial(ds(frames=frames, crop=True).identity_batches, 8, 16)
        found[f"identity, {name}"] = (stream, 128, sil, every)
    for modalities in (sil, ["parsing"], ["pose"], ALL):
        stream = partial(ds(modality=modalities, **CLIPS).identity_batches, 8, 16)
        found[f"identity, {'+'.join(m[:4] for m in modalities)}"] = (stream, 128, modalities, every)
    for workers in (0, 2):
        loader = partial(DataLoader, num_workers=workers, persistent_workers=workers > 0)
        found[f"DataLoader({workers}), clips"] = (partial(loader, clips, 128), 128, sil, every)
        collated = partial(loader, clips, 128, collate_fn=collate)
        found[f"DataLoader({workers}), clips, our collate"] = (collated, 128, sil, every)
        sampled = partial(loader, indexed, 128, shuffle=True)
        found[f"DataLoader({workers}), indexed() clips"] = (sampled, 128, sil, every)
        padded = partial(loader, whole, 32, collate_fn=collate)
        found[f"DataLoader({workers}), whole"] = (padded, 32, sil, every)
    stream = partial(DataLoader, clips.identity_batches(8, 16), None, num_workers=2)
    found["DataLoader(2), identity"] = (stream, 128, sil, every)
    return dict(sorted(found.items()))


def floors(root: Path) -> dict[tuple[str, int], float]:
    """Seconds a sequence for bare zstd, by modality and threads."""
    store, trials = Store(Location(root)), {}
    for modality in ALL:
        rows = np.random.default_rng(0).permutation(store.rows(modality))[:1280]
        rows = np.resize(rows, 1280)
        batches = [store.read(modality, part) for part in np.split(rows, 10)]
        for threads in (1, cores()):
            trials[modality, threads] = per_item(partial(bare_zstd, cycle(batches), threads), 40)
    return {key: taken / 128 for key, taken in race(trials, 3).items()}


def time_loaders(root: Path, url: str, scratch: Path, count: int) -> dict[str, str]:
    floor, cells = floors(scratch / "store"), {}
    for name, (make, size, modalities, threads) in cases(root, url, scratch).items():
        trial = per_item(
            lambda make=make: forever(make()), -(-count // size), warm=count // 3 // size
        )
        taken = race({name: trial}, 3)[name] / size
        cells[name] = (
            f"{taken * 1e6:.0f} us, {taken / sum(floor[m, threads] for m in modalities):.1f}x"
        )
    return {"bare zstd, 1 thread": f"{floor['silhouette', 1] * 1e6:.0f} us"} | cells


def command(*arguments: object) -> float:
    line = [sys.executable, "-m", "ccgr_data", *map(str, arguments)]
    return seconds(partial(subprocess.run, line, check=True, capture_output=True))


def time_commands(tree: Path, root: Path, scratch: Path, sparse: bool) -> dict[str, str]:
    run = scratch / "run"
    training = [
        "--width",
        1 / 32,
        "--steps",
        20,
        "--batch",
        "8x2",
        "--frames",
        4,
        "--device",
        "cpu",
        "--no-score",
    ]
    lines = {
        "ingest": ["ingest", tree, "--to", root],
        "ingest again": ["ingest", tree, "--to", root],
        "verify": ["verify", root],
        "verify --quick": ["verify", root, "--quick"],
        "info": ["info", root],
        "show": ["show", root, "--out", scratch / "sheet.png"],
        "train, 20 small steps": ["train", root, "--out", run, *training],
        "embed, two views": [
            "embed",
            run,
            "--views",
            "L1-000,L1-090",
            "--out",
            scratch / "embeddings.npz",
        ],
        "evaluate, two views": ["evaluate", scratch / "embeddings.npz", *["--one-probe"] * sparse],
    }
    return {f"ccgr {name}": f"{command(*line):.1f} s" for name, line in lines.items()}


def _shapes(inputs: Inputs) -> dict[str, list[int]]:
    if inputs.size == "small":
        return {"mini/50": stores.mini_codes(20), "dense/18": stores.dense_codes(3)}
    tenths = {"mini/10": stores.mini_codes(97), "dense/10": stores.dense_codes(5)}
    whole = {"mini": stores.mini_codes(970), "dense": stores.dense_codes(54)}
    return tenths | whole if inputs.size == "large" else tenths


def _table(inputs: Inputs, name: str, column: Callable[[Path, Path], dict[str, str]]) -> None:
    """Print a column for each shape, which `column` makes from a tree and a scratch folder."""
    columns = {}
    for shape, codes in _shapes(inputs).items():
        folder = inputs.scratch / f"{name}-{shape.replace('/', '-')}"
        linked = stores.link_tree(inputs.tree, codes, folder / "tree")
        columns[f"{shape} ({len(codes):,})"] = cells = column(linked, folder)
        print(f"    {shape}: {cells}", flush=True)
    print("| |", " | ".join(columns), "|\n" + "|---" * (len(columns) + 1) + "|")
    for row in cells:
        print(f"| {row} |", " | ".join(each[row] for each in columns.values()), "|")


def loaders(inputs: Inputs) -> None:
    def column(tree: Path, folder: Path) -> dict[str, str]:
        ingest([tree], Location(folder / "store"), codec="zstd")
        ingest([tree], Location(folder / "lz4"), codec="lz4")
        url = inputs.upload(folder / "store", folder.name)
        return time_loaders(folder / "lz4", url, folder, inputs.count(3200))

    _table(inputs, "loaders", column)


def commands(inputs: Inputs) -> None:
    def column(tree: Path, folder: Path) -> dict[str, str]:
        return time_commands(tree, folder / "store", folder, sparse="mini" in folder.name)

    start_up = race({name: partial(command, name) for name in ("--help", "catalog", "cache")})
    show({f"ccgr {name}": taken for name, taken in start_up.items()}, "s", 1)
    judge("ccgr --help, seconds", start_up["--help"], at_most=0.5)
    judge("ccgr demo, seconds", command("demo", "--out", inputs.scratch / "demo"), at_most=120)
    _table(inputs, "commands", column)
