"""CCGR and CCGR-Mini (Zou et al., AAAI 2024). `catalog` has their walks, views and subjects."""

from dataclasses import replace
from typing import Literal

from ccgr_data.catalog.subjects import LAST_SUBJECT, LAST_TRAIN_SUBJECT
from ccgr_data.datasets.info import DatasetInfo
from ccgr_data.datasets.partition import Partition, numbered
from ccgr_data.datasets.protocol import Protocol
from ccgr_data.datasets.published import Published, figures


class CCGRProtocol(Protocol):
    """Its keys are the catalog's, in any spelling, and the catalog's filters choose its probes.

    "cells" compares every condition in every view with the gallery's conditions in the other views.
    """

    scoring: Literal["cells", "retrieval"]  # type: ignore[assignment]


#: The walk that easy enrols with, and its repetition, whose views are compared with it one by one.
REFERENCE_WALK, REPEATED_WALK = "NM1", "NM2"
EASY = CCGRProtocol(name="easy", scoring="cells", gallery=(REFERENCE_WALK,))
HARD = CCGRProtocol(name="hard", scoring="cells")
RETRIEVAL = CCGRProtocol(name="retrieval", scoring="retrieval")

_TABLES_2_AND_3 = Published(
    "CCGR's authors",
    figures("rank1_hard", "rank1_easy", "rank5_hard", "rank5_easy"),
    {
        ("GEINet", "silhouette"): (3.10, 4.62, 9.20, 12.7),
        ("GaitSet", "silhouette"): (25.3, 35.3, 46.7, 58.9),
        ("GaitPart", "silhouette"): (22.6, 32.7, 42.9, 55.5),
        ("GaitGL", "silhouette"): (23.1, 35.2, 39.9, 54.1),
        ("CSTL", "silhouette"): (7.25, 11.8, 13.79, 20.1),
        ("GaitBase", "silhouette"): (31.3, 43.8, 51.3, 64.4),
        ("DeepGaitV2", "silhouette"): (42.5, 55.2, 63.2, 75.2),
        ("GaitGraph", "pose"): (15.2, 25.2, 37.2, 51.6),
        ("GaitGraph2", "pose"): (0.26, 0.27, 1.4, 1.41),
        ("GaitSet", "parsing"): (31.6, 42.8, 54.8, 67.0),
        ("GaitPart", "parsing"): (29.0, 40.9, 51.5, 64.5),
        ("GaitGL", "parsing"): (28.4, 42.1, 46.6, 61.4),
        ("CSTL", "parsing"): (27.9, 40.7, 47.1, 61.5),
        ("GaitBase", "parsing"): (48.1, 62.0, 67.7, 79.6),
        ("DeepGaitV2", "parsing"): (58.8, 71.8, 77.0, 87.0),
    },
    "GaitBase and DeepGaitV2 on parsing are the authors' later corrections, from batches of "
    "8 x 16. The paper's Table 3, from 8 x 8, prints 43.2 / 56.9 / 63.7 / 76.0 and "
    "52.7 / 67.2 / 74.7 / 87.7. GaitGraph2's published figures are those of guessing.",
)

_ON_MINI = (
    Published(
        "CCGR's authors",
        figures("rank1", "map", "minp_authors"),
        {
            ("GaitSet", "silhouette"): (13.77, 15.39, 5.75),
            ("GaitPart", "silhouette"): (8.02, 10.12, 3.52),
            ("GaitGL", "silhouette"): (17.51, 18.12, 6.85),
            ("GaitBase", "silhouette"): (26.99, 24.89, 9.72),
            ("DeepGaitV2", "silhouette"): (39.37, 36.01, 16.77),
            ("GaitSet", "parsing"): (18.09, 19.18, 7.38),
            ("GaitPart", "parsing"): (10.6, 12.29, 4.25),
            ("GaitGL", "parsing"): (22.53, 22.58, 9.06),
            ("GaitBase", "parsing"): (38.96, 35.48, 16.08),
            ("DeepGaitV2", "parsing"): (50.43, 46.53, 24.43),
        },
        "The CCGR authors' mINP is by the formula in their own code (authors' mINP). "
        "OpenGait now computes the usual mINP, which is higher.",
    ),
    Published(
        "GaitMax's project page",
        figures("rank1", "map", "minp"),
        {("BigGait", "rgb"): (80.7, 65.8, 59.8), ("GaitMax", "rgb"): (83.6, 74.2, 62.2)},
        "We take the mINP on GaitMax's page to be the usual one.",
    ),
    Published(
        "BiggerGait's paper, Table 1",
        figures("rank1"),
        {
            ("BigGait", "rgb"): (88.0,),
            ("BiggerGait", "rgb"): (85.7,),
            ("BiggerGait (grouped)", "rgb"): (87.8,),
        },
        "The rows of BiggerGait's paper were read from a garbled copy: check them before quoting.",
    ),
)

CCGR = DatasetInfo(
    name="ccgr",
    title="CCGR",
    partition=Partition(
        train=numbered(range(1, LAST_TRAIN_SUBJECT + 1), "{:04d}"),
        test=numbered(range(LAST_TRAIN_SUBJECT + 1, LAST_SUBJECT + 1), "{:04d}"),
    ),
    stretched=("*rgb_f*.pkl",),  # what OpenGait's script makes from the videos
    published=(_TABLES_2_AND_3,),
)

CCGR_MINI = replace(
    CCGR,
    name="ccgr-mini",
    title="CCGR-Mini",
    same_people_as="ccgr",
    partition_file="CCGR-MINI.json",
    published=_ON_MINI,
    schedule={"optimizer": "sgd", "steps": 80_000, "drops": (30_000, 55_000, 65_000)},
)
