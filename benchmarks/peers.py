"""webdataset and LitData on our own zstd members, with as lean a decoder as ours."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import webdataset as wds
import zstandard

from ccgr_data._runtime.private import shared_storage
from ccgr_data._runtime.threads import read_ahead

_decompressor = zstandard.ZstdDecompressor()
_random = np.random.default_rng(0)


def bare_zstd(batches: Iterable[list[Any]], threads: int) -> Iterator[None]:
    """The floor: decompress members that are already in memory, and throw the result away."""

    def decompress(members: list[Any]) -> None:
        decompressor = zstandard.ZstdDecompressor()
        for member in members:
            decompressor.decompress(member)

    return read_ahead(decompress, batches, threads, threads + 1)


def clip(member: bytes) -> np.ndarray:
    frames = np.frombuffer(_decompressor.decompress(member), np.uint8, offset=128).reshape(
        -1, 64, 64
    )
    count = len(frames)
    picks = _random.permutation(count)[:30] if count >= 30 else _random.integers(count, size=30)
    return frames[picks, :, 10:-10]


def batch_of(members: list[bytes]) -> torch.Tensor:
    batch = torch.empty(len(members), 30, 64, 44, dtype=torch.uint8)
    if torch.utils.data.get_worker_info():
        batch = batch.new().set_(shared_storage(batch.numel())).view(batch.shape)
    for slot, member in zip(batch.numpy(), members, strict=True):
        slot[:] = clip(member)
    return batch


def _workers(count: int) -> dict[str, Any]:
    return {"num_workers": count, "persistent_workers": count > 0}


def webdataset_loader(store: Path, workers: int) -> Iterable[torch.Tensor]:
    shards = sorted(map(str, (store / "silhouette").glob("*.tar")))
    dataset = (
        wds.WebDataset(shards, shardshuffle=len(shards))
        .shuffle(1000)
        .batched(
            128, collation_fn=lambda samples: batch_of([s["silhouette.npy.zst"] for s in samples])
        )
    )
    return wds.WebLoader(dataset, batch_size=None, **_workers(workers))


def write_litdata(members: list[bytes], folder: Path) -> None:
    from litdata.streaming import Cache

    cache = Cache(str(folder), chunk_bytes="64MB")
    for number, member in enumerate(members):
        cache[number] = member
    cache.done()
    cache.merge()


def litdata_loader(folder: Path, workers: int) -> Iterable[torch.Tensor]:
    import litdata

    dataset = litdata.StreamingDataset(str(folder), shuffle=True)
    return litdata.StreamingDataLoader(
        dataset, batch_size=128, collate_fn=batch_of, **_workers(workers)
    )
