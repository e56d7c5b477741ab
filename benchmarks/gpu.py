"""Full-size GaitBase on one GPU: `ccgr train` beside a plain eager float16 loop on pickles.

    python -m benchmarks.gpu TREE

TREE is a download's folder of subjects. Both sides train on batches of 8 x 16 sequences with 30
frames on average. The targets are twice the plain loop's steps a second, and under 2% of the time
waiting for data, from disk and from a warm cache. Exits with 1 on a miss.
"""

import argparse
import asyncio
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from aiohttp import web
from torch import Tensor
from torch.nn import functional

from benchmarks.baseline import pickle_loader
from ccgr_data import CCGR
from ccgr_data.ingest import ingest
from ccgr_data.store import Location
from ccgr_data.training import Recipe, Settings, read_log, train
from ccgr_data.training.losses import cross_entropy_loss
from ccgr_data.training.models import GaitBase
from ccgr_data.training.models.layers import strip_pool

WINDOW = 25  # steps in one reading; the first is warm-up


def plain_loop(batches: Iterable[tuple[Tensor, Tensor]], classes: int) -> Iterator[None]:
    """The same layers as people usually train them. Yields after each step."""
    model = GaitBase(classes).to("cuda", memory_format=torch.contiguous_format)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
    scaler = torch.GradScaler()
    for batch in batches:
        clips, labels = (tensor.cuda(non_blocking=True) for tensor in batch)
        with torch.autocast("cuda", torch.float16):
            maps = model.stem(clips.flatten(0, 1)[:, None]).relu_()
            for block in model.blocks:
                maps = block(maps, None)
            pooled = maps.unflatten(0, clips.shape[:2]).max(1).values
            embeddings = model.head(strip_pool(pooled, 16))
            logits = model.neck(embeddings)
        parts = embeddings.float().permute(2, 0, 1)
        distances, same = torch.cdist(parts, parts), labels[:, None] == labels
        near = distances[:, same].view(16, len(labels), -1, 1)
        far = distances[:, ~same].view(16, len(labels), 1, -1)
        terms = functional.relu(near - far + 0.2).flatten(1)
        triplet = (terms.sum(1) / terms.count_nonzero(1).clamp(min=1)).mean()
        optimizer.zero_grad()
        scaler.scale(triplet + cross_entropy_loss(logits.float(), labels, 16)).backward()
        scaler.step(optimizer)
        scaler.update()
        yield


def plain_speed(tree: Path, classes: int, workers: int, windows: int) -> float:
    """Steps a second, with pinned memory and cuDNN's search for the fastest kernels."""
    steps = plain_loop(pickle_loader(tree, workers=workers, pin_memory=True), classes)
    speeds = []
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        for _ in range(windows + 1):
            start = time.perf_counter()
            list(islice(steps, WINDOW))
            torch.cuda.synchronize()
            speeds.append(WINDOW / (time.perf_counter() - start))
    return statistics.median(speeds[1:])


def our_speed(root: Any, out: Path, windows: int, **options: Any) -> tuple[float, float]:
    """Steps a second and the mean share of time spent waiting, from the run's own log."""
    recipe = Recipe.paper("gaitbase", steps=WINDOW * (windows + 1))
    train(recipe, out, root, settings=Settings(log_every=WINDOW, score=False, **options))
    lines = read_log(out)[1:]
    speed = statistics.median(line["sequences_per_second"] for line in lines) / 128
    return speed, statistics.mean(line["data_wait"] for line in lines)


def serve(folder: Path) -> str:
    """Serve a store on loopback until the program ends, to stand for a remote root."""
    application = web.Application()
    application.router.add_static("/", folder)
    runner, loop = web.AppRunner(application), asyncio.new_event_loop()
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return f"http://127.0.0.1:{runner.addresses[0][1]}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tree", type=Path)
    parser.add_argument("--windows", type=int, default=4, help=f"readings of {WINDOW} steps")
    parser.add_argument(
        "--workers", type=int, nargs="+", default=[4, 8], help="the plain loop's; best counts"
    )
    given = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        store, cache = scratch / "store", {"cache": scratch / "cache"}
        ingest([given.tree], Location(store))
        classes = len(CCGR(store).subjects)
        plain = max(plain_speed(given.tree, classes, n, given.windows) for n in given.workers)
        url = serve(store)
        CCGR(url, **cache).download()
        cases = {
            "ccgr train, disk": (store, {}),
            "ccgr train, warm cache": (url, {"loader": cache}),
            "with --compile, disk": (store, {"compile": True}),
        }
        ours = {
            case: our_speed(root, scratch / case, given.windows, **options)
            for case, (root, options) in cases.items()
        }

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"{'':22}{'steps/s':>8}{'ratio':>7}{'data wait':>11}")
    print(f"{'plain loop':22}{plain:8.2f}")
    for case, (speed, wait) in ours.items():
        print(f"{case:22}{speed:8.2f}{speed / plain:7.2f}{wait:11.2%}")
    targets = {
        "twice the plain loop": ours["ccgr train, disk"][0] >= 2 * plain,
        "under 2% waiting": all(wait < 0.02 for _, wait in ours.values()),
    }
    for target, met in targets.items():
        print(f"{target}: {'met' if met else 'MISSED'}")
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
