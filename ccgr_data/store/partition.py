"""The dataset authors' partition files, CCGR.json and CCGR-MINI.json."""

import json
from typing import NamedTuple

from ccgr_data._runtime.files import AnyPath, user_path
from ccgr_data.catalog.keys import format_key, parse_key
from ccgr_data.catalog.subjects import subject_id
from ccgr_data.errors import DataError, UsageError


class Partition(NamedTuple):
    """Subject IDs and gallery keys, sorted. A list that the file lacks is empty."""

    train: list[int]
    test: list[int]
    gallery: list[str]


def read_partition(path: AnyPath) -> Partition:
    """Read `TRAIN_SET`, `TEST_SET` and `GALLERY_SET`."""
    try:
        data = user_path(path).read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read the partition file {path}: {error.strerror}.") from None
    names = ("TRAIN_SET", "TEST_SET", "GALLERY_SET")
    try:
        document = json.loads(data)
        lists = [document.get(name, []) for name in names] if isinstance(document, dict) else []
        if not any(lists) or not all(isinstance(entries, list) for entries in lists):
            raise ValueError(f"expected an object with lists named {', '.join(names)}.")
        train, test, gallery = lists
        return Partition(
            sorted(set(map(subject_id, train))),
            sorted(set(map(subject_id, test))),
            sorted({format_key(parse_key(str(key))) for key in gallery}),
        )
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not a partition file: {error}") from None
