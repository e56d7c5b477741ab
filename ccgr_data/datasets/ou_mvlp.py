"""OU-MVLP (Takemura et al., 2018): 10,307 people from 14 views."""

from ccgr_data.datasets.info import DatasetInfo
from ccgr_data.datasets.partition import Partition, numbered
from ccgr_data.datasets.protocol import Protocol
from ccgr_data.datasets.published import MODEL_ZOO, Published, rank1_of
from ccgr_data.datasets.recipes import UNORDERED_30, deepgaitv2, sgd

_TEST = (*numbered(range(2, 10_307, 2), "{:05d}"), "10307")

OU_MVLP = DatasetInfo(
    name="ou-mvlp",
    title="OU-MVLP",
    partition=Partition(train=numbered(range(1, 10_306, 2), "{:05d}"), test=_TEST),
    protocol=Protocol(name="ou-mvlp", gallery="01", probes={"NM": "00"}, subjects=_TEST, views=14),
    published=(
        Published(
            MODEL_ZOO,
            rank1_of(["NM"]),
            {("GaitBase", "silhouette"): (90.8,), ("DeepGaitV2 (full 3-D)", "silhouette"): (92.0,)},
            "A probe whose subject is absent from a gallery view is a miss. Some papers leave "
            "those probes out, and report higher figures.",
        ),
    ),
    schedule=sgd((32, 8), (60_000, 80_000, 100_000), 120_000),
    recipes={"gaitbase": UNORDERED_30, "deepgaitv2": deepgaitv2((1, 1, 1, 1))},
)
