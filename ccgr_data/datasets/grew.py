"""GREW (Zhu et al., ICCV 2021). Only its organisers' server knows who the probes are."""

from ccgr_data.datasets.info import DatasetInfo
from ccgr_data.datasets.partition import Partition, numbered
from ccgr_data.datasets.protocol import Protocol
from ccgr_data.datasets.published import MODEL_ZOO, Published, figures
from ccgr_data.datasets.recipes import WARPED, deepgaitv2, sgd

_TEST = numbered(range(1, 6_001), "{:05d}")
#: The official protocol: its gallery, its unlabelled probes, and how many matches each one names.
GALLERY_CONDITIONS, PROBE_CONDITION, SUBMITTED_RANKS = ("01", "02"), "03", 20
OFFICIAL_GALLERY = OFFICIAL_PROBES = 12_000

GREW = DatasetInfo(
    name="grew",
    title="GREW",
    partition=Partition(train=numbered(range(1, 20_001), "{:05d}train"), test=(*_TEST, "probe")),
    align=False,
    protocol=Protocol(
        name="grew",
        gallery="01",
        probes="02",
        ignore=PROBE_CONDITION,
        scoring="retrieval",
        subjects=_TEST,
        sequences=12_000,
        caveat="this is a local stand-in, and only the organisers' server gives GREW's scores",
    ),
    protocol_label="local stand-in",
    published=(
        Published(
            MODEL_ZOO,
            figures("rank1"),
            {("GaitBase", "silhouette"): (60.1,), ("DeepGaitV2 (full 3-D)", "silhouette"): (79.4,)},
        ),
    ),
    schedule=sgd((32, 4), (80_000, 120_000, 150_000), 180_000),
    recipes={
        "gaitbase": {**WARPED, "frames": (20, 40), "ordered": False},
        "deepgaitv2": deepgaitv2((1, 4, 4, 1)),
    },
)
