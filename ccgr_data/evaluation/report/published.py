"""Published results on CCGR.

Most are from Zou et al., "Cross-Covariate Gait Recognition: A Benchmark" (AAAI 2024), with the
authors' later corrections and their results on Mini. The RGB results are from later work. All are
in percent.
"""

from typing import NamedTuple


class Results(NamedTuple):
    """The published results on one test set."""

    figures: tuple[str, ...]
    #: By source, and then by model and modality. None marks a figure that the source lacks.
    by_source: dict[str, dict[tuple[str, str], tuple[float | None, ...]]]
    notes: tuple[str, ...]


AUTHORS = "CCGR's authors"

#: Tables 2 and 3.
FULL = Results(
    ("rank1_hard", "rank1_easy", "rank5_hard", "rank5_easy"),
    {
        AUTHORS: {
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
        }
    },
    (
        "GaitBase and DeepGaitV2 on parsing are the authors' later corrections, from batches of "
        "8 x 16. The paper's Table 3, from 8 x 8, prints 43.2 / 56.9 / 63.7 / 76.0 and "
        "52.7 / 67.2 / 74.7 / 87.7.",
        "GaitGraph2's published figures are those of guessing.",
    ),
)

MINI = Results(
    ("rank1", "map", "minp_authors", "minp"),
    {
        AUTHORS: {
            ("GaitSet", "silhouette"): (13.77, 15.39, 5.75, None),
            ("GaitPart", "silhouette"): (8.02, 10.12, 3.52, None),
            ("GaitGL", "silhouette"): (17.51, 18.12, 6.85, None),
            ("GaitBase", "silhouette"): (26.99, 24.89, 9.72, None),
            ("DeepGaitV2", "silhouette"): (39.37, 36.01, 16.77, None),
            ("GaitSet", "parsing"): (18.09, 19.18, 7.38, None),
            ("GaitPart", "parsing"): (10.6, 12.29, 4.25, None),
            ("GaitGL", "parsing"): (22.53, 22.58, 9.06, None),
            ("GaitBase", "parsing"): (38.96, 35.48, 16.08, None),
            ("DeepGaitV2", "parsing"): (50.43, 46.53, 24.43, None),
        },
        "GaitMax's project page": {
            ("BigGait", "rgb"): (80.7, 65.8, None, 59.8),
            ("GaitMax", "rgb"): (83.6, 74.2, None, 62.2),
        },
        "BiggerGait's paper, Table 1": {
            ("BigGait", "rgb"): (88.0, None, None, None),
            ("BiggerGait", "rgb"): (85.7, None, None, None),
            ("BiggerGait (grouped)", "rgb"): (87.8, None, None, None),
        },
    },
    (
        "The CCGR authors' mINP is by the formula in their own code (authors' mINP). "
        "OpenGait now computes the usual mINP, which is higher. "
        "We take the mINP on GaitMax's page to be the usual one.",
    ),
)

#: The models of Tables 5, 6 and 7.
MODELS = ("GaitBase", "DeepGaitV2", "ParsingGait")
PARSING_NOTE = (
    "ParsingGait's column seems to be from the paper's run (67.2 easy), "
    "not from the authors' later correction (71.8)."
)
MISPRINT_NOTE = "GaitBase's 34.1 on BG-TC-CL-CV-UB is as printed; its column's mean fits 24.1."

#: Tables 5 and 6: each probe walk's rank-1 against NM1.
BY_PROBE = {
    "BK": (65.7, 75.3, 85.5),
    "BG": (64.9, 75.4, 86.1),
    "HVBG": (60.0, 72.3, 84.2),
    "BX": (61.5, 71.6, 83.0),
    "HVBX": (58.7, 69.7, 81.9),
    "TC": (64.1, 73.0, 83.4),
    "UB": (47.2, 60.5, 71.3),
    "CL": (40.4, 53.5, 66.8),
    "UTR": (60.3, 69.5, 80.9),
    "DTR": (60.5, 70.1, 80.2),
    "UTS": (54.9, 66.7, 78.0),
    "DTS": (54.0, 65.4, 76.7),
    "BM": (63.3, 71.4, 82.0),
    "CV": (70.0, 77.3, 86.1),
    "SF": (66.0, 73.2, 83.7),
    "FA": (47.2, 60.7, 74.1),
    "ST": (32.0, 45.0, 60.9),
    "NM1": (76.6, 83.5, 91.3),
    "NM2": (75.3, 82.3, 90.7),
    "CF": (64.9, 74.8, 83.9),
    "FD": (57.1, 68.1, 79.2),
    "MP": (24.0, 32.6, 39.4),
    "CL-UB": (25.2, 37.8, 46.9),
    "HVBX-BG": (52.1, 64.7, 78.3),
    "BG-TC": (58.1, 69.3, 81.3),
    "SF-CL": (36.1, 48.0, 62.8),
    "UTR-BX": (51.0, 62.0, 75.4),
    "DTR-BK": (55.1, 66.0, 77.4),
    "DTS-HVBX": (42.6, 56.1, 69.8),
    "UTS-BG": (46.8, 60.9, 74.5),
    "BM-CL": (35.2, 46.3, 61.8),
    "CV-HVBX": (61.0, 70.8, 82.0),
    "CL-CF": (39.2, 52.7, 65.6),
    "CL-UB-BG": (23.4, 36.1, 44.9),
    "BX-BG-CL": (35.1, 48.8, 60.7),
    "BG-TC-CL": (34.3, 48.5, 63.0),
    "SF-UB-BG": (36.4, 49.4, 62.5),
    "UTR-HVBX-CL": (31.8, 43.1, 55.3),
    "DTR-BK-BG": (49.2, 61.7, 74.9),
    "DTS-HVBX-CL": (26.4, 38.0, 49.1),
    "UTS-BG-CL": (25.1, 37.7, 52.5),
    "BM-CL-BG": (33.0, 44.8, 59.6),
    "CV-BX-BG": (58.8, 69.6, 80.8),
    "UB-BG-FA": (28.0, 41.0, 52.8),
    "CL-UB-BG-FA": (16.2, 27.6, 35.7),
    "BM-CL-BG-BX": (32.2, 43.5, 56.1),
    "BG-TC-CL-CV": (38.0, 51.2, 66.9),
    "DTR-BK-BG-CL": (32.2, 44.9, 56.9),
    "DTS-BX-CL-BG": (25.6, 37.3, 48.9),
    "SF-UB-BG-CL": (20.6, 31.8, 41.9),
    "BG-TC-CL-ST": (11.7, 18.4, 29.4),
    "UTS-UB-BG-CL": (15.8, 26.1, 36.4),
    "BG-TC-CL-CV-UB": (34.1, 35.9, 47.4),
    "UTR-BG-CL-BX-CV": (31.3, 45.2, 58.3),
}

#: Table 7: rank-1 of NM2 at each view against NM1.
BY_VIEW = {
    "L1-000": (80.1, 85.7, 90.6),
    "L1-022": (84.7, 89.5, 93.1),
    "L1-045": (83.7, 89.1, 93.9),
    "L1-067": (79.3, 85.7, 93.6),
    "L1-090": (75.7, 83.7, 93.2),
    "L1-112": (76.9, 84.6, 93.2),
    "L1-135": (81.6, 87.1, 93.7),
    "L1-157": (83.8, 88.6, 92.7),
    "L1-180": (77.4, 83.3, 89.9),
    "L2-000": (79.6, 85.2, 92.0),
    "L2-022": (85.0, 89.8, 93.6),
    "L2-045": (86.0, 90.9, 94.9),
    "L2-067": (82.7, 88.8, 95.0),
    "L2-090": (78.9, 86.4, 94.6),
    "L2-112": (79.1, 86.3, 94.5),
    "L2-135": (82.8, 88.5, 94.5),
    "L2-157": (84.1, 89.9, 93.7),
    "L2-180": (79.5, 85.3, 91.8),
    "L3-000": (74.8, 81.8, 90.6),
    "L3-022": (81.5, 86.7, 93.3),
    "L3-045": (83.9, 88.9, 95.0),
    "L3-067": (82.2, 88.4, 95.1),
    "L3-090": (63.6, 76.3, 92.0),
    "L3-112": (77.3, 84.5, 93.6),
    "L3-135": (81.2, 87.4, 93.9),
    "L3-157": (80.8, 86.3, 93.2),
    "L3-180": (75.9, 83.2, 91.3),
    "L4-000": (64.4, 74.8, 86.0),
    "L4-045": (78.7, 85.2, 92.7),
    "L4-090": (40.8, 60.9, 87.5),
    "L4-135": (73.2, 80.5, 90.6),
    "L4-180": (62.5, 74.0, 86.2),
    "overhead": (2.0, 8.4, 32.0),
}
