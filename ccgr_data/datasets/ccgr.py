"""CCGR and CCGR-Mini (Zou et al., AAAI 2024). `catalog` has their walks, views and subjects."""

from dataclasses import replace

from ccgr_data.catalog.subjects import LAST_SUBJECT, LAST_TRAIN_SUBJECT
from ccgr_data.datasets.info import DatasetInfo
from ccgr_data.datasets.partition import Partition, numbered

CCGR = DatasetInfo(
    name="ccgr",
    title="CCGR",
    partition=Partition(
        train=numbered(range(1, LAST_TRAIN_SUBJECT + 1), "{:04d}"),
        test=numbered(range(LAST_TRAIN_SUBJECT + 1, LAST_SUBJECT + 1), "{:04d}"),
    ),
    stretched=("*rgb_f*.pkl",),  # what OpenGait's script makes from the videos
)

CCGR_MINI = replace(
    CCGR,
    name="ccgr-mini",
    title="CCGR-Mini",
    same_people_as="ccgr",
    partition_file="CCGR-MINI.json",
    schedule={"optimizer": "sgd", "steps": 80_000, "drops": (30_000, 55_000, 65_000)},
)
