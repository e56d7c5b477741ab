"""webdataset and LitData with a lean decoder, and the floors: a memory map, and bare zstd."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count, groupby
from pathlib import Path
from typing import Any

import lz4.frame
import numpy as np
import torch
import webdataset as wds
import zstandard

from benchmarks.inputs import Inputs
from ccgr_data._runtime.threads import read_ahead
from ccgr_data.catalog.keys import CELLS
from ccgr_data.store import Location, Store

#: How the peers decode each kind of member.
MEMBERS: dict[str, Callable[[bytes], bytes]] = {
    "zstd": zstandard.ZstdDecompressor().decompress,
    "lz4": lz4.frame.decompress,
    "npy": bytes,
}
_random = np.random.default_rng(0)


def _members(inputs: Inputs, shape: str, kind: str) -> Iterator[tuple[int, bytes]]:
    """Each sequence's subject and member. An LZ4 frame with no table is the quickest whole."""
    store = Store(Location(inputs.store(shape, {"zstd": "zstd"}.get(kind, "old-lz4"))))
    rows = store.rows("silhouette")
    for part in np.array_split(rows, len(rows) // 64):
        for code, member in zip(part["code"], store.read("silhouette", part), strict=True):
            yield code // CELLS, lz4.frame.decompress(member) if kind == "npy" else bytes(member)


def _frames(npy: bytes) -> np.ndarray:
    return np.frombuffer(npy, np.uint8, offset=128).reshape(-1, 64, 64)


def shards(inputs: Inputs, shape: str, kind: str) -> Path:
    def write(folder: Path) -> None:
        for subject, own in groupby(_members(inputs, shape, kind), lambda pair: pair[0]):
            with wds.TarWriter(f"{folder}/{subject}.tar", encoder=False) as tar:
                for number, (_, member) in enumerate(own):
                    tar.write({"__key__": f"{subject}-{number}", "member": member})

    return inputs.made(f"{shape}/webdataset-{kind}", write)


def chunks(inputs: Inputs, shape: str, kind: str) -> Path:
    def write(folder: Path) -> None:
        from litdata.streaming import Cache

        cache = Cache(str(folder), chunk_bytes="64MB")
        for number, (_, member) in enumerate(_members(inputs, shape, kind)):
            cache[number] = member
        cache.done()
        cache.merge()

    return inputs.made(f"{shape}/litdata-{kind}", write)


def _batch(kind: str, members: list[bytes]) -> torch.Tensor:
    batch = torch.empty(len(members), 30, 64, 44, dtype=torch.uint8)
    if torch.utils.data.get_worker_info():  # as torch's default_collate does, to save a copy
        batch = batch.new(batch._typed_storage()._new_shared(batch.numel())).view(batch.shape)
    for slot, member in zip(batch.numpy(), members, strict=True):
        length = len(frames := _frames(MEMBERS[kind](member)))
        picks = _random.permutation(length)[:30] if length >= 30 else _random.choice(length, 30)
        slot[:] = frames[picks, :, 10:-10]
    return batch


def _workers(number: int) -> dict[str, Any]:
    return {"num_workers": number, "persistent_workers": number > 0}


def webdataset_loader(folder: Path, kind: str, workers: int) -> Iterable[torch.Tensor]:
    paths = sorted(map(str, folder.glob("*.tar")))
    dataset = (
        wds.WebDataset(paths, shardshuffle=len(paths))
        .shuffle(1000)
        .batched(128, collation_fn=lambda samples: _batch(kind, [s["member"] for s in samples]))
    )
    return wds.WebLoader(dataset, batch_size=None, **_workers(workers))


def litdata_loader(folder: Path, kind: str, workers: int) -> Iterable[torch.Tensor]:
    import litdata

    dataset = litdata.StreamingDataset(str(folder), shuffle=True)
    return litdata.StreamingDataLoader(
        dataset, batch_size=128, collate_fn=partial(_batch, kind), **_workers(workers)
    )


def memory_map(inputs: Inputs, shape: str) -> Path:
    """A folder with one file of all the frames, uncompressed."""

    def write(folder: Path) -> None:
        with (folder / "frames").open("wb") as file:
            file.writelines(_frames(npy) for _, npy in _members(inputs, shape, "npy"))

    return inputs.made(f"{shape}/memory-map", write)


_maps: dict[Path, np.ndarray] = {}


def mapped(folder: Path, threads: int) -> Iterator[np.ndarray]:
    """The floor: copy 128 x 30 cropped frames from a memory map, and check nothing."""
    if folder not in _maps:
        _maps[folder] = np.asarray(np.memmap(folder / "frames", mode="r")).reshape(-1, 64, 64)
        _maps[folder][:, 0, 0].max()  # maps every page, which a long run would do only once
    rows = _maps[folder][:, :, 10:-10].view(np.dtype((np.void, 44)))

    def copy(step: int) -> np.ndarray:
        random = np.random.default_rng(step)
        starts = random.integers(len(rows) - 80, size=(128, 1))
        return rows[starts + random.integers(80, size=(128, 30))]

    return read_ahead(copy, count(), threads, threads)


def bare_zstd(batches: Iterable[list[Any]], threads: int) -> Iterator[None]:
    """Decompress members that are already in memory, and throw the result away."""

    def decompress(members: list[Any]) -> None:
        decompressor = zstandard.ZstdDecompressor()
        for member in members:
            decompressor.decompress(member)

    return read_ahead(decompress, batches, threads, threads + 1)
