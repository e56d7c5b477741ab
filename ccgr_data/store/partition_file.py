"""Partition files as OpenGait has them, for any dataset: JSON objects that hold lists of names."""

import json

from ccgr_data._runtime.files import AnyPath, user_path
from ccgr_data.errors import DataError, UsageError
from ccgr_data.store.format.limits import MAX_METADATA_BYTES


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
