"""CASIA-B (Yu, Tan and Tan, 2006), and CASIA-B*, which is its videos segmented anew."""

from dataclasses import replace

from ccgr_data.datasets.info import DatasetInfo
from ccgr_data.datasets.partition import Partition, numbered
from ccgr_data.datasets.protocol import Protocol
from ccgr_data.datasets.published import MODEL_ZOO, Published, rank1_of
from ccgr_data.datasets.recipes import ERASED, UNORDERED_30, deepgaitv2, sgd

_TEST = numbered(range(75, 125), "{:03d}")
_SETS = rank1_of(["NM", "BG", "CL"])

CASIA_B = DatasetInfo(
    name="casia-b",
    title="CASIA-B",
    partition=Partition(train=numbered(range(1, 75), "{:03d}"), test=_TEST),
    files={
        "silhouette": ("*-aligned-sils.pkl",),
        "rgb": ("*-aligned-rgbs.pkl", "*-rgbs.pkl"),
        "ratios": ("*-ratios.pkl",),
    },
    stretched=("[0-9][0-9][0-9]-rgbs.pkl", "[0-9][0-9][0-9]-sils.pkl"),
    protocol=Protocol(
        name="casia-b",
        gallery=("nm-01", "nm-02", "nm-03", "nm-04"),
        probes={"NM": ("nm-05", "nm-06"), "BG": ("bg-01", "bg-02"), "CL": ("cl-01", "cl-02")},
        subjects=_TEST,
        views=11,
        sequences=5_485,
    ),
    published=(Published(MODEL_ZOO, _SETS, {("GaitBase", "silhouette"): (97.6, 94.0, 77.4)}),),
    schedule=sgd((8, 16), (20_000, 40_000, 50_000), 60_000),
    recipes={"gaitbase": {**UNORDERED_30, **ERASED}, "deepgaitv2": deepgaitv2((1, 1, 1, 1))},
)

CASIA_B_STAR = replace(
    CASIA_B,
    name="casia-b*",
    title="CASIA-B*",
    same_people_as="casia-b",
    published=(Published(MODEL_ZOO, _SETS, {("GaitBase", "silhouette"): (96.5, 91.5, 78.0)}),),
)
