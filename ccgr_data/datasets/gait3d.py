"""Gait3D (Zheng et al., CVPR 2022), filmed in a supermarket."""

from ccgr_data.datasets.info import DatasetInfo
from ccgr_data.datasets.protocol import Protocol
from ccgr_data.datasets.published import MODEL_ZOO, Published, figures
from ccgr_data.datasets.recipes import WARPED, deepgaitv2, sgd

GAIT3D = DatasetInfo(
    name="gait3d",
    title="Gait3D",
    partition_file="Gait3D.json",
    files={"parsing": ("*parsing*/*", "*[-_]pars*/*", "pars*/*", "pars-*")},
    protocol=Protocol(name="gait3d", scoring="retrieval", subjects=1000, sequences=6_369),
    published=(
        Published(
            MODEL_ZOO,
            figures("rank1"),
            {("GaitBase", "silhouette"): (64.6,), ("DeepGaitV2", "silhouette"): (74.4,)},
        ),
    ),
    schedule=sgd((32, 4), (20_000, 40_000, 50_000), 60_000),
    recipes={
        "gaitbase": {**WARPED, "frames": (10, 50), "ordered": False},
        "deepgaitv2": deepgaitv2((1, 4, 4, 1)),
    },
)
