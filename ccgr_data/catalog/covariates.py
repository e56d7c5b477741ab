"""The 53 covariates and the 54 walks (normal is walked twice)."""

from typing import Literal

from pydantic import Field

from ccgr_data._runtime.names import Record, unknown

CovariateGroup = Literal["carrying", "clothing", "road", "speed", "style", "mixed"]

# The order of these two tables is part of the store format and of the presets.
_SINGLE: tuple[tuple[str, str, CovariateGroup, str], ...] = (
    ("BK", "BK1", "carrying", "book"),
    ("BG", "BG1", "carrying", "bag"),
    ("HVBG", "BGHV1", "carrying", "heavy bag"),
    ("BX", "BX1", "carrying", "box"),
    ("HVBX", "BXHV1", "carrying", "heavy box"),
    ("TC", "CR1", "carrying", "trolley case"),
    ("UB", "UB1", "carrying", "umbrella"),
    ("CL", "CL1", "clothing", "thick coat"),
    ("UTR", "AS1", "road", "up ramp"),
    ("DTR", "DN1", "road", "down ramp"),
    ("UTS", "AT1", "road", "up stair"),
    ("DTS", "DT1", "road", "down stair"),
    ("BM", "BM1", "road", "bumpy road"),
    ("CV", "CV1", "road", "curved road"),
    ("SF", "SF1", "road", "soft road"),
    ("FA", "SD1", "speed", "fast"),
    ("ST", "SU1", "speed", "stationary"),
    ("NM1", "NM1", "style", "normal"),
    ("NM2", "NM2", "style", "normal"),
    ("CF", "PK1", "style", "confident (hands in pockets)"),
    ("FD", "FD1", "style", "freedom"),
    ("MP", "CD1", "style", "multi-person"),
)
_MIXED = {
    "CL-UB": "CLUB1",
    "HVBX-BG": "BXHVBG1",
    "BG-TC": "BGCR1",
    "SF-CL": "SFCL1",
    "UTR-BX": "ASBX1",
    "DTR-BK": "DNBK1",
    "DTS-HVBX": "DTBXHV1",
    "UTS-BG": "ATBG1",
    "BM-CL": "BMCL1",
    "CV-HVBX": "CVBXHV1",
    "CL-CF": "CLPK1",
    "CL-UB-BG": "CLUBBG1",
    "BX-BG-CL": "BXBGCL1",
    "BG-TC-CL": "BGCRCL1",
    "SF-UB-BG": "SFUBBG1",
    "UTR-HVBX-CL": "ASBXHVCL1",
    "DTR-BK-BG": "DNBKBG1",
    "DTS-HVBX-CL": "DTBXHVCL1",
    "UTS-BG-CL": "ATBGCL1",
    "BM-CL-BG": "BMCLBG1",
    "CV-BX-BG": "CVBXBG1",
    "UB-BG-FA": "UBBGSD1",
    "CL-UB-BG-FA": "CLUBBGSD1",
    "BM-CL-BG-BX": "BMCLBGBX1",
    "BG-TC-CL-CV": "BGCRCLCV1",
    "DTR-BK-BG-CL": "DNBKBGCL1",
    "DTS-BX-CL-BG": "DTBXCLBG1",
    "SF-UB-BG-CL": "SFUBBGCL1",
    "BG-TC-CL-ST": "BGCRCLSU1",
    "UTS-UB-BG-CL": "ATUBBGCLBG1",
    "BG-TC-CL-CV-UB": "BGCRCLCVUB1",
    "UTR-BG-CL-BX-CV": "ASBGCLBXCV1",
}


class Covariate(Record):
    """A walking condition: one factor, or a mix whose name lists its factors."""

    name: str
    factors: tuple[str, ...]
    group: CovariateGroup
    meaning: str
    walks: tuple[str, ...]


class Walk(Record):
    """One recording of a covariate."""

    name: str
    covariate: str
    folder: str = Field(description="The walk's folder in the download.")
    number: int = Field(description="Position in catalog order, from 0.")


_FOLDERS = {name: folder for name, folder, _, _ in _SINGLE} | _MIXED
WALKS = tuple(
    Walk(name=name, covariate=name.rstrip("12"), folder=folder, number=number)
    for number, (name, folder) in enumerate(_FOLDERS.items())
)

_FACTORS = {name.rstrip("12"): (group, meaning) for name, _, group, meaning in _SINGLE}
FACTORS = tuple(_FACTORS)
COVARIATES = tuple(
    Covariate(
        name=name,
        factors=tuple(name.split("-")),
        group="mixed" if name in _MIXED else _FACTORS[name][0],
        meaning=" + ".join(_FACTORS[factor][1] for factor in name.split("-")),
        walks=tuple(walk.name for walk in WALKS if walk.covariate == name),
    )
    for name in (*FACTORS, *_MIXED)
)


def _spelling(name: object) -> tuple[str, ...]:
    return tuple(sorted(str(name).strip().upper().split("-")))


_WALKS = {_spelling(name): walk for walk in WALKS for name in (walk.name, walk.folder)}


def walk(name: object) -> Walk:
    """The walk with this name or download folder, in any letter case and factor order."""
    if (found := _WALKS.get(_spelling(name))) is None:
        raise unknown("walk", name, [*_FOLDERS, *_FOLDERS.values()])
    return found


def walks_of(covariate: object) -> tuple[Walk, ...]:
    """The walks that a covariate's name stands for: `"NM"` is NM1 and NM2, `"NM1"` only NM1."""
    spelling = _spelling(covariate)
    if spelling in _WALKS:
        return (_WALKS[spelling],)
    if walks := tuple(walk for walk in WALKS if (walk.covariate,) == spelling):
        return walks
    raise unknown("covariate", covariate, [*FACTORS, *_MIXED, *_FOLDERS.values()])
