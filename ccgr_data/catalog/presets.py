"""The paper's subsets: A, B1, B2, B3 and C of Table 4, and covariates-N of Figure 9."""

import re

import numpy as np
from numpy.typing import NDArray

from ccgr_data._runtime.hashing import mix
from ccgr_data._runtime.names import choose
from ccgr_data.catalog.covariates import COVARIATES, WALKS
from ccgr_data.catalog.keys import CELLS, unpack
from ccgr_data.catalog.views import VIEWS
from ccgr_data.errors import UsageError
from ccgr_data.keys import Codes

PRESETS = ("A", "B1", "B2", "B3", "C", "covariates-N")
DRAWS = ("B1", "B2", "B3")
_DRAWN_PER_SUBJECT = 8
_NESTED = ("NM", *(covariate.name for covariate in COVARIATES if covariate.name != "NM"))


def preset_name(given: object) -> str:
    """The preset that `given` spells."""
    match = re.fullmatch(r"covariates-([0-9]{1,9}|n)", str(given).strip().lower())
    if match is None:
        return choose("preset", given, PRESETS)
    if match[1] == "n" or not 1 <= int(match[1]) <= len(COVARIATES):
        raise UsageError(f"In covariates-N, N runs from 1 to {len(COVARIATES)}; got {given!r}.")
    return f"covariates-{int(match[1])}"


def lowest_hashes(codes: Codes, salt: int, count: int) -> Codes:
    """Each subject's `count` codes with the lowest hash of (salt, code). `codes` is sorted."""
    subjects = np.split(codes, np.flatnonzero(np.diff(codes // CELLS)) + 1)
    return np.concatenate([np.sort(own[np.argsort(mix(salt, own))[:count]]) for own in subjects])


def preset_mask(name: str, codes: Codes, stored: Codes) -> NDArray[np.bool_]:
    """Which of `codes` the preset takes. A draw is made from `stored`: all that a store holds."""
    if name in DRAWS:
        drawn = lowest_hashes(stored, int(name[1]), _DRAWN_PER_SUBJECT)
        return np.isin(codes, drawn, kind="table")
    if name == "C":
        return np.ones(len(codes), np.bool_)
    covariates = ("NM", "BG", "CL") if name == "A" else _NESTED[: int(name.partition("-")[2])]
    walks = np.array([walk.covariate in covariates for walk in WALKS])
    views = np.array([name != "A" or view.layer == 1 for view in VIEWS])
    _, walk_numbers, view_numbers = unpack(codes)
    return walks[walk_numbers] & views[view_numbers]
