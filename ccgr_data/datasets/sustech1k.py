"""SUSTech1K (Shen et al., CVPR 2023): its camera's data, and not its LiDAR's."""

from ccgr_data.datasets.info import DatasetInfo
from ccgr_data.datasets.protocol import Protocol
from ccgr_data.datasets.recipes import deepgaitv2, sgd

SUSTECH1K = DatasetInfo(
    name="sustech1k",
    title="SUSTech1K",
    partition_file="SUSTech1K.json",
    # Files 08 to 15 are the same walks at 10 Hz. The first published form has a folder for each.
    files={
        "silhouette": ("06-*-Camera-Sils_aligned.pkl", "Sils_aligned/*"),
        "pose": ("03-*-Camera-Pose.pkl",),
        "rgb": ("05-*-Camera-RGB_raw.pkl",),
        "ratios": ("04-*-Camera-Ratios-HW.pkl",),
    },
    stretched=("*-Camera-RGB_raw.pkl", "*-Camera-Sils_raw.pkl"),
    protocol=Protocol(
        name="sustech1k",
        gallery="*00-nm*",
        probes={
            "Normal": "*01-nm*",
            "Bag": "*bg*",
            "Clothing": "*cl*",
            "Carrying": "*cr*",
            "Umbrella": "*ub*",
            "Uniform": "*uf*",
            "Occlusion": "*oc*",
            "Night": "*nt*",
            "Overall": "*0[1234]*",
        },
        subjects=800,
        views=12,
    ),
    schedule=sgd((8, 8), (20_000, 30_000, 40_000), 50_000),
    recipes={"deepgaitv2": deepgaitv2((1, 1, 1, 1), frames=10)},
)
