"""Inputs in the shapes of CCGR and CCGR-Mini, made from a smaller tree."""

import hashlib
import itertools
import os
import pickle
import shutil
import zlib
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ccgr_data import CCGR, catalog
from ccgr_data.catalog.keys import CELLS, GRID, PUBLISHED_SEQUENCES, unpack
from ccgr_data.ingest import derive, ingest
from ccgr_data.store.format.index import empty_rows, encode_index, index_table
from ccgr_data.store.format.manifest import MANIFEST, Contents, Index, Manifest, Shard

FEATURES = (512, 384)


def _place(folder: Path, code: int) -> Path:
    """A new folder for a sequence, where the download has it."""
    subject, walk, view = unpack(int(code))
    place = folder / str(subject) / catalog.WALKS[walk].folder / catalog.VIEWS[view].folder
    place.mkdir(parents=True)
    return place


def link_tree(
    tree: Path, codes: Iterable[int], folder: Path, pattern: str = "*.pkl", *, copies: bool = False
) -> Path:
    """A download with these sequences, whose files are links to the tree's, taken in turn.

    With `copies` they are files of their own, which share nothing in the page cache.
    """
    originals = [sorted(view.glob(pattern)) for view in sorted(tree.resolve().glob("*/*/*"))]
    for code, files in zip(codes, itertools.cycle(filter(None, originals))):
        place = _place(folder, code)
        for file in files:
            # Ingest refuses a name that contradicts its folders, so only the tag is kept.
            tag = next((tag for tag in ("sil", "par", "pose") if tag in file.name), "rgb")
            (shutil.copyfile if copies else os.symlink)(file, place / f"{tag}{file.suffix}")
    return folder


def write_joined(tree: Path, codes: Iterable[int], folder: Path, frames: int = 110) -> None:
    """A download of silhouettes as long as CCGR's, each joined from the tree's next few."""
    paths = itertools.cycle(sorted(tree.glob("*/*/*/*sil*.pkl")))
    for code in codes:
        joined = pickle.loads(next(paths).read_bytes())
        while len(joined) < frames:
            joined = np.concatenate([joined, pickle.loads(next(paths).read_bytes())])
        (_place(folder, code) / "sil.pkl").write_bytes(pickle.dumps(joined[:frames], 4))


def write_rgb_arrays(videos: Path, codes: Iterable[int], folder: Path) -> None:
    """A download of RGB pickles: the videos, fitted to 256 x 128 and taken in turn."""
    with TemporaryDirectory() as scratch:
        paths = sorted(videos.resolve().rglob("*.avi"))[:33]
        for code, path in zip(dense_codes(1, [1]), paths, strict=False):
            (_place(Path(scratch, "tree"), code) / "rgb.avi").symlink_to(path)
        ingest(f"{scratch}/tree", f"{scratch}/store")
        ds = CCGR(f"{scratch}/store", modality="rgb", rgb_size=(256, 128), rgb_fit="frame")
        pickles = [pickle.dumps(sample["rgb"].numpy(), 4) for sample in ds]
    for code, data in zip(codes, itertools.cycle(pickles)):
        (_place(folder, code) / "rgb.pkl").write_bytes(data)


def add_features(tree: Path, root: Path) -> None:
    """A store of the tree's silhouettes, with synthetic features that do not compress."""
    random = np.random.default_rng(0)
    frames = random.standard_normal((16, *FEATURES), np.float32).astype(np.float16)

    def noise(sample: dict[str, object]) -> np.ndarray:
        return frames[random.integers(len(frames), size=len(sample["silhouette"]))]

    ingest(tree, root, codec="lz4")
    derive(root, "features", noise, inputs="silhouette")


def mini_codes(subjects: int) -> list[int]:
    """One random view of each of 49 walks, for subjects spread over both splits."""
    random = np.random.default_rng(0)
    chosen = catalog.SUBJECTS[:: len(catalog.SUBJECTS) // subjects][:subjects]
    return [
        subject.id * CELLS + walk * len(catalog.VIEWS) + int(random.integers(len(catalog.VIEWS)))
        for subject in chosen
        for walk in range(49)
    ]


def dense_codes(
    walks: int, subjects: Iterable[int] = (*range(1, 9), *range(601, 605))
) -> list[int]:
    """Every view of NM1, NM2 and other walks, by default for 8 train and 4 test subjects."""
    chosen = sorted(catalog.WALKS, key=lambda walk: walk.covariate != "NM")[:walks]
    return [
        subject * CELLS + walk.number * len(catalog.VIEWS) + view.number
        for subject in subjects
        for walk in chosen
        for view in catalog.VIEWS
    ]


def write_full_index(root: Path) -> None:
    """A synthetic manifest and index as large as CCGR's. With no shards, it can only be opened."""
    random = np.random.default_rng(0)
    grid = np.add.outer([s.id * CELLS for s in catalog.SUBJECTS], np.arange(CELLS)).ravel()
    rows = empty_rows(GRID, PUBLISHED_SEQUENCES["CCGR"])
    rows["code"] = np.sort(random.choice(grid, len(rows), replace=False))
    rows["frames"] = random.integers(40, 180, len(rows))
    rows["size"] = rows["frames"] * 260 + random.integers(0, 3000, len(rows))
    rows["checksum"] = random.integers(0, 2**32, len(rows))
    rows["content_checksum"] = rows["state_checksum"] = random.integers(1, 2**32, len(rows))
    shards = []
    for own in np.split(rows, np.flatnonzero(np.diff(rows["code"] // CELLS)) + 1):
        ends = np.cumsum(own["size"] + 1792, dtype=np.int64)
        own["offset"] = ends - own["size"]
        subject = int(own["code"][0]) // CELLS
        path = f"silhouette/{subject:04d}.tar"
        shards.append(
            Shard(
                path=path, size=int(ends[-1]), sha256="0" * 64, number=subject, sequences=len(own)
            )
        )
    values = [(*row[1:-1], None, "64x64", None) for row in rows.tolist()]
    data = encode_index(index_table(GRID, rows["code"], values))
    sha256, checksum = hashlib.sha256(data).hexdigest(), zlib.crc32(data)
    index = Index(path="silhouette/index.parquet", size=len(data), sha256=sha256, checksum=checksum)
    (root / "silhouette").mkdir(parents=True)
    (root / index.path).write_bytes(data)
    contents = Contents(codec="lz4", index=index, shards=tuple(shards))
    manifest = Manifest(origin="synthetic", modalities={"silhouette": contents})
    (root / MANIFEST).write_bytes(manifest.to_bytes())
