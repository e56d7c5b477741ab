"""The 970 subjects, their split, and the age groups."""

import re
from typing import Literal

from pydantic import Field

from ccgr_data._runtime.names import Record
from ccgr_data.errors import UsageError

Split = Literal["train", "test"]
Gender = Literal["male", "female"]

LAST_SUBJECT = 1000
LAST_TRAIN_SUBJECT = 600
OLDEST = 120

# The paper says "134 to 164 are missing", but the authors' partition has both ends.
_ABSENT = {*range(135, 164), 803}


class Subject(Record):
    """One person. Ages and genders are not published; a store may hold them as `Person`s."""

    id: int = Field(ge=1, le=LAST_SUBJECT)
    split: Split
    folder: str = Field(description="The subject's folder in the download.")


class Person(Record):
    """One row of a user's subject table. None means unknown."""

    age: int | None = Field(default=None, ge=1, le=OLDEST)
    gender: Gender | None = None


class AgeGroup(Record):
    """One of the paper's five age groups. Both bounds are inclusive."""

    name: str
    youngest: int
    oldest: int


def split_of(subject: int) -> Split:
    return "train" if subject <= LAST_TRAIN_SUBJECT else "test"


def subject_id(given: object) -> int:
    """The ID that `7`, `"0007"` or `7.0` spells. IDs that the catalog lacks, like 803, pass."""
    match = re.fullmatch(r"0*([0-9]{1,4})(\.0*)?", str(given).strip())
    if match is None or not 1 <= int(match[1]) <= LAST_SUBJECT:
        raise UsageError(f"A subject is a whole number from 1 to {LAST_SUBJECT}; got {given!r}.")
    return int(match[1])


SUBJECTS = tuple(
    Subject(id=number, split=split_of(number), folder=str(number))
    for number in range(1, LAST_SUBJECT + 1)
    if number not in _ABSENT
)

AGE_GROUPS = (
    AgeGroup(name="<19", youngest=1, oldest=18),
    AgeGroup(name="19-30", youngest=19, oldest=30),
    AgeGroup(name="31-45", youngest=31, oldest=45),
    AgeGroup(name="46-60", youngest=46, oldest=60),
    AgeGroup(name=">60", youngest=61, oldest=OLDEST),
)
