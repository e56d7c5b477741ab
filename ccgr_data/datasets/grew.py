"""GREW (Zhu et al., ICCV 2021). Only its organisers' server knows who the probes are."""

from ccgr_data.datasets.info import DatasetInfo
from ccgr_data.datasets.partition import Partition, numbered
from ccgr_data.datasets.protocol import Protocol
from ccgr_data.datasets.recipes import WARPED, deepgaitv2, sgd

_TEST = numbered(range(1, 6_001), "{:05d}")

GREW = DatasetInfo(
    name="grew",
    title="GREW",
    partition=Partition(train=numbered(range(1, 20_001), "{:05d}train"), test=(*_TEST, "probe")),
    align=False,
    protocol=Protocol(
        name="grew", gallery="01", probes={"NM": "02"}, scoring="retrieval", subjects=_TEST
    ),
    schedule=sgd((32, 4), (80_000, 120_000, 150_000), 180_000),
    recipes={
        "gaitbase": {**WARPED, "frames": (20, 40), "ordered": False},
        "deepgaitv2": deepgaitv2((1, 4, 4, 1)),
    },
)
