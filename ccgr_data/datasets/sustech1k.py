"""SUSTech1K (Shen et al., CVPR 2023): its camera's data, and not its LiDAR's."""

from ccgr_data.datasets.info import DatasetInfo
from ccgr_data.datasets.protocol import Protocol
from ccgr_data.datasets.published import MODEL_ZOO, Published, rank1_of
from ccgr_data.datasets.recipes import deepgaitv2, sgd

_PROBES = {
    "Normal": "*01-nm*",
    "Bag": "*bg*",
    "Clothing": "*cl*",
    "Carrying": "*cr*",
    "Umbrella": "*ub*",
    "Uniform": "*uf*",
    "Occlusion": "*oc*",
    "Night": "*nt*",
    "Overall": "*0[1234]*",
}
_COLUMNS = (*rank1_of(_PROBES), ("rank5", "Overall"))
_GAITBASE = (81.5, 77.5, 49.6, 75.8, 75.5, 76.7, 81.4, 25.9, 76.1, 89.4)
_DEEPGAITV2 = (87.5, 84.1, 53.4, 81.3, 86.2, 84.8, 88.5, 28.8, 82.4, 92.6)

SUSTECH1K = DatasetInfo(
    name="sustech1k",
    title="SUSTech1K",
    partition_file="SUSTech1K.json",
    # Files 08 to 15 are the same walks at 10 Hz. The first published form has a folder for each.
    files={
        "silhouette": ("06-*-Camera-Sils_aligned.pkl", "Sils_aligned/*"),
        "pose": ("03-*-Camera-Pose.pkl",),
        "rgb": ("05-*-Camera-RGB_raw.pkl", "RGB_raw/*"),
        "ratios": ("04-*-Camera-Ratios-HW.pkl",),
    },
    stretched=("*-Camera-RGB_raw.pkl", "*-Camera-Sils_raw.pkl"),
    protocol=Protocol(
        name="sustech1k",
        gallery="*00-nm*",
        probes=_PROBES,
        subjects=800,
        views=12,
        unmatched="leave out",
    ),
    published=(
        Published("papers, at second hand", _COLUMNS, {("GaitBase", "silhouette"): _GAITBASE}),
        Published(
            MODEL_ZOO,
            _COLUMNS,
            {("DeepGaitV2", "silhouette"): _DEEPGAITV2},
            "The published DeepGaitV2 may have trained on clips of 30 frames, and not 10.",
        ),
    ),
    schedule=sgd((8, 8), (20_000, 30_000, 40_000), 50_000),
    recipes={"deepgaitv2": deepgaitv2((1, 1, 1, 1), frames=10)},
)
