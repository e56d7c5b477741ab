"""Tiny downloads with known contents: random arrays under the download's names."""

import pickle
import zlib
from itertools import product

import numpy as np
import pytest

from ccgr_data import catalog
from ccgr_data.ingest import IncompleteIngestError, ingest

TAGS = {
    "silhouette": "sil",
    "parsing": "par",
    "pose": "pose",
    "rgb": "rgb_f",
    "ratios": "ratios_HW",
}
NAMES = {
    "full": "{view}{tag}-{subject}-{walk}.pkl",
    "mini": "{subject}-{walk}-{view}.avi-{tag}.pkl",
    "organised": "002-{subject}-{walk}-{view}-{tag}.pkl",
    "organised-full": "002-{view}{tag}-{subject}-{walk}.pkl",
}
_WALKS = ("BG", "CL", "NM1", "NM2", "BG-TC")
_VIEWS = ("L1-000", "L1-090", "L2-022", "overhead")

# Deliberately uneven: subject 3 has two sequences, and 164 has holes.
KEYS = [
    f"{subject:04d}/{walk}/{view}"
    for subject, step in {1: 1, 2: 1, 3: 10, 134: 2, 164: 3, 601: 1, 602: 4}.items()
    for walk, view in [(walk, view) for walk in _WALKS for view in _VIEWS][::step]
]
TRAIN_KEYS = [key for key in KEYS if key < "0601"]
PEOPLE = {
    1: catalog.Person(age=12, gender="female"),
    2: catalog.Person(age=25, gender="male"),
    134: catalog.Person(age=64),
    601: catalog.Person(gender="male"),
}


def array_for(key, modality, frames=None):
    """The array that a tree holds for a key. Every frame is different."""
    frames = frames or 3 + zlib.crc32(key.encode()) % 9
    random = np.random.default_rng(zlib.crc32(f"{key} {modality}".encode()))
    if modality == "pose":
        return random.normal(size=(frames, 56))
    shape = (3, 12, 8) if modality == "rgb" else (6, 64)
    return random.integers(0, 256, (frames, *shape), np.uint8)


def expected(key, modality):
    """What the loader should give for a key."""
    array = array_for(key, modality)
    return array[:, 5:].reshape(-1, 17, 3).astype(np.float32) if modality == "pose" else array


def path_for(folder, key, modality, layout="full"):
    subject, walk, view = key.split("/")
    subject, walk, view = int(subject), catalog.walk(walk).folder, catalog.view(view).folder
    name = NAMES[layout].format(subject=subject, walk=walk, view=view[:-4], tag=TAGS[modality])
    return folder / str(subject) / walk / view / name


def put(folder, key, modality, content, layout="full"):
    """Write one file: bytes as they are, anything else pickled."""
    path = path_for(folder, key, modality, layout)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else pickle.dumps(content, 4))
    return path


def write_tree(folder, keys=KEYS, modalities=("silhouette", "parsing", "pose"), layout="full"):
    for key in keys:
        for modality in modalities:
            put(folder, key, modality, array_for(key, modality), layout)
    return folder


def silhouettes_for(key):
    """Aligned silhouettes for another dataset's key. Every frame is different."""
    random = np.random.default_rng(zlib.crc32(key.encode()))
    frames = np.zeros((3 + zlib.crc32(key.encode()) % 9, 64, 64), np.uint8)
    frames[:, :, 28:36] = 255
    frames[:, :, 20:28] = 255 * random.integers(0, 2, (len(frames), 64, 8))
    return frames


def write_named_tree(folder, subjects, conditions, views):
    """Another dataset's tree, with a pickle in each view's folder. Returns its keys, in order."""
    keys = ["/".join(names) for names in product(*map(sorted, (subjects, conditions, views)))]
    for key in keys:
        (folder / key).mkdir(parents=True)
        path = folder / key / f"{key.split('/')[2]}.pkl"
        path.write_bytes(pickle.dumps(silhouettes_for(key)))
    return keys


def store_files(folder):
    """The bytes of a store, without ingest's receipts."""
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and ".ingest" not in path.parts
    }


def faults_of(*arguments, **options):
    """Of an ingest that must store the rest, and then raise."""
    with pytest.raises(IncompleteIngestError) as raised:
        ingest(*arguments, **options)
    return raised.value.report.faults
