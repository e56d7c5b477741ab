"""GaitBase as people usually train it: an eager float16 loop on a loader of pickles."""

import statistics
import time
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.baseline import pickle_loader
from ccgr_data.training.losses import cross_entropy_loss
from ccgr_data.training.models import GaitBase
from ccgr_data.training.models.layers import strip_pool


def plain_loop(
    batches: Iterable[tuple[Tensor, Tensor]], classes: int, device: str, width: float
) -> Iterator[None]:
    """Yields after each step."""
    model = GaitBase(classes, width).to(device, memory_format=torch.contiguous_format)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
    scaler = torch.GradScaler(enabled=device == "cuda")
    for batch in batches:
        clips, labels = (tensor.to(device, non_blocking=True) for tensor in batch)
        with torch.autocast(device, torch.float16, enabled=device == "cuda"):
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


def seconds_a_step(tree: Path, classes: int, *, tiny: bool = False) -> float:
    """With 8 workers, pinned memory and cuDNN's search for the fastest kernels.

    `tiny` only checks, on the CPU, that the loop runs.
    """
    if tiny:
        batches = ((clips[::8, :2], labels[::8]) for clips, labels in pickle_loader(tree))
        loop, steps = plain_loop(batches, classes, "cpu", 1 / 16), 1
    else:
        batches = pickle_loader(tree, workers=8, pin_memory=True)
        loop, steps = plain_loop(batches, classes, "cuda", 1.0), 12
    times = []
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        for _ in range(3):
            start = time.perf_counter()
            list(islice(loop, steps))
            if not tiny:
                torch.cuda.synchronize()
            times.append((time.perf_counter() - start) / steps)
    return statistics.mean(times[1:])
