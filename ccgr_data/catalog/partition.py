"""The lists of CCGR.json and CCGR-MINI.json, the authors' partition files."""

from collections.abc import Iterable

from ccgr_data.catalog.keys import format_key, parse_key
from ccgr_data.catalog.subjects import LAST_TRAIN_SUBJECT, split_of, subject_id
from ccgr_data.errors import DataError, UsageError


def subject_ids(names: Iterable[str]) -> list[int]:
    try:
        return sorted(set(map(subject_id, names)))
    except UsageError as error:
        raise DataError(f"This is not a partition file of CCGR: {error}") from None


def checked_partition(
    train: Iterable[str], test: Iterable[str], gallery: Iterable[str]
) -> list[str]:
    """Refuse another split than CCGR's. Returns the gallery's keys, in our spelling."""
    for split, names in (("train", train), ("test", test)):
        if wrong := [subject for subject in subject_ids(names) if split_of(subject) != split]:
            raise UsageError(
                f"The partition puts subject {wrong[0]} in {split}, but in CCGR subjects up to "
                f"{LAST_TRAIN_SUBJECT} train and the rest test. For a split of your own, "
                'load with split="all" and subjects=[...].'
            )
    try:
        return sorted({format_key(parse_key(key)) for key in gallery})
    except UsageError as error:
        raise DataError(f"This is not a partition file of CCGR: {error}") from None
