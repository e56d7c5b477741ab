"""How a test set differs from those behind the published figures."""

import numpy as np

from ccgr_data.catalog import SUBJECTS, WALKS
from ccgr_data.catalog.keys import CELLS, PUBLISHED_SEQUENCES, Codes
from ccgr_data.catalog.subjects import split_of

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
