"""The figures that the dataset's authors publish, and when a score may stand beside them.

From Zou et al., "Cross-Covariate Gait Recognition: A Benchmark" (AAAI 2024), with the authors'
later corrections and their results on Mini. All are in percent.
"""

import numpy as np

from ccgr_data.catalog import SUBJECTS, WALKS
from ccgr_data.catalog.keys import CELLS, PUBLISHED_SEQUENCES, Codes
from ccgr_data.catalog.subjects import split_of

#: Rank-1 hard, rank-1 easy, rank-5 hard and rank-5 easy on the full test set.
FULL = {
    "GaitSet, silhouette": (25.3, 35.3, 46.7, 58.9),
    "GaitPart, silhouette": (22.6, 32.7, 42.9, 55.5),
    "GaitGL, silhouette": (23.1, 35.2, 39.9, 54.1),
    "GaitBase, silhouette": (31.3, 43.8, 51.3, 64.4),
    "DeepGaitV2, silhouette": (42.5, 55.2, 63.2, 75.2),
    "GaitSet, parsing": (31.6, 42.8, 54.8, 67.0),
    "GaitPart, parsing": (29.0, 40.9, 51.5, 64.5),
    "GaitGL, parsing": (28.4, 42.1, 46.6, 61.4),
    "GaitBase, parsing": (48.1, 62.0, 67.7, 79.6),
    "DeepGaitV2, parsing": (58.8, 71.8, 77.0, 87.0),
    "GaitGraph, pose": (15.2, 25.2, 37.2, 51.6),
}

#: Rank-1 on Mini.
MINI = {
    "GaitSet, silhouette": 13.77,
    "GaitPart, silhouette": 8.02,
    "GaitGL, silhouette": 17.51,
    "GaitBase, silhouette": 26.99,
    "DeepGaitV2, silhouette": 39.37,
    "GaitSet, parsing": 18.09,
    "GaitPart, parsing": 10.6,
    "GaitGL, parsing": 22.53,
    "GaitBase, parsing": 38.96,
    "DeepGaitV2, parsing": 50.43,
}

#: Tables 5 and 6: each probe walk's rank-1 against NM1, for these models.
BY_PROBE_MODELS = ("GaitBase", "DeepGaitV2", "ParsingGait")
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

_TEST = {subject.id for subject in SUBJECTS if subject.split == "test"}
_MINI_GALLERY = 795
# The size of the test split is not published, so we ask for nearly its share of the whole.
_ENOUGH = 0.95 * len(_TEST) / len(SUBJECTS)


def grid_caveat(codes: Codes) -> str | None:
    """How these sequences differ from the full test set; None if they do not."""
    if caveat := _sequences_caveat(codes, "CCGR"):
        return caveat
    cells = len(np.unique(codes % CELLS))
    return f"a subset with {cells:,} of the {CELLS:,} cells" if cells < CELLS else None


def retrieval_caveat(codes: Codes, gallery: Codes | None) -> str | None:
    """How these sequences and their gallery differ from Mini's; None if they do not."""
    if gallery is None:
        return "one probe a subject is this library's own protocol"
    if absent := np.count_nonzero(~np.isin(gallery, codes)):
        return f"a subset that lacks {absent:,} of the {len(gallery):,} gallery sequences"
    if len(gallery) != _MINI_GALLERY:
        return f"the gallery has {len(gallery):,} sequences, and Mini's has {_MINI_GALLERY}"
    if len(codes) > len(_TEST) * len(WALKS):
        return f"{len(codes):,} sequences are more than Mini's test set can hold"
    return _sequences_caveat(codes, "CCGR-Mini")


def _sequences_caveat(codes: Codes, dataset: str) -> str | None:
    subjects = set(np.unique(codes // CELLS).tolist())
    if trained := sum(split_of(subject) == "train" for subject in subjects):
        return f"{trained} of the {len(subjects)} subjects belong to the training split"
    if not subjects >= _TEST:
        return f"a subset with {len(subjects & _TEST)} of the {len(_TEST)} test subjects"
    if len(codes) < PUBLISHED_SEQUENCES[dataset] * _ENOUGH:
        return f"a subset with only {len(codes):,} of the test sequences"
    return None
