"""Partition files in OpenGait's form, such as the authors' CCGR.json and CCGR-MINI.json."""

import json
from typing import NamedTuple

from ccgr_data._runtime.files import AnyPath, user_path
from ccgr_data.catalog.keys import format_key, parse_key
from ccgr_data.catalog.subjects import subject_id
from ccgr_data.errors import DataError, UsageError
from ccgr_data.store.format.limits import MAX_METADATA_BYTES


class Partition(NamedTuple):
    """Subject IDs and gallery keys, sorted. A list that the file lacks is empty."""

    train: list[int]
    test: list[int]
    gallery: list[str]


def read_partition(path: AnyPath) -> Partition:
    """Read CCGR's `TRAIN_SET`, `TEST_SET` and `GALLERY_SET`."""
    train, test, gallery = read_lists(path, "TRAIN_SET", "TEST_SET", "GALLERY_SET")
    try:
        return Partition(
            sorted(set(map(subject_id, train))),
            sorted(set(map(subject_id, test))),
            sorted({format_key(parse_key(key)) for key in gallery}),
        )
    except ValueError as error:
        raise DataError(f"{path} is not a partition file: {error}") from None


def read_lists(path: AnyPath, *names: str) -> list[list[str]]:
    """The lists with these names, as text. One that the file lacks is empty, but not all may be."""
    try:
        with user_path(path).open("rb") as file:
            document = json.loads(file.read(MAX_METADATA_BYTES))
        lists = [document.get(name) or [] for name in names] if isinstance(document, dict) else []
        if not any(lists) or not all(isinstance(entries, list) for entries in lists):
            raise ValueError(f"expected an object with lists named {', '.join(names)}.")
    except OSError as error:
        raise UsageError(f"Cannot read the partition file {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not a partition file: {error}") from None
    return [[str(entry).strip() for entry in entries] for entries in lists]
