"""CCPG (Li et al., CVPR 2023), in which people change their clothes."""

from ccgr_data.datasets.info import DatasetInfo
from ccgr_data.datasets.partition import Partition, numbered
from ccgr_data.datasets.protocol import Protocol
from ccgr_data.datasets.published import Published, rank1_of
from ccgr_data.datasets.recipes import UNORDERED_30, deepgaitv2, sgd

_TEST = numbered(range(100, 200), "{:03d}")

CCPG = DatasetInfo(
    name="ccpg",
    title="CCPG",
    partition=Partition(train=numbered(range(100), "{:03d}"), test=_TEST),
    files={
        "silhouette": ("*-aligned-sils.pkl",),
        "rgb": ("*-aligned-rgbs.pkl", "*-rgbs.pkl"),
        "ratios": ("*-ratios.pkl",),
    },
    stretched=("*[0-9]-rgbs.pkl", "*[0-9]-sils.pkl"),
    protocol=Protocol(
        name="ccpg",
        gallery={"CL": ("U1_D1", "U2_D2", "U3_D3"), "UP": "U0_D3", "DN": "U1_D1", "BG": "U0_D0"},
        probes={"CL": ("U0_D0", "U0_D0_BG"), "UP": "U3_D3", "DN": "U1_D0", "BG": "U0_D0_BG"},
        reid=True,
        view_separator="_",
        subjects=_TEST,
        views=10,
        sequences=8_000,  # its paper gives "over 16,000" for twice as many people
    ),
    published=(
        Published(
            "papers, at second hand",
            rank1_of(["CL", "UP", "DN", "BG"]),
            {
                ("GaitBase", "silhouette"): (71.6, 75.0, 76.8, 78.6),
                ("DeepGaitV2", "silhouette"): (78.6, 84.8, 80.7, 89.2),
            },
        ),
    ),
    schedule=sgd((8, 16), (20_000, 40_000, 50_000), 60_000),
    recipes={"gaitbase": UNORDERED_30, "deepgaitv2": deepgaitv2((1, 1, 1, 1))},
)
