"""Which subjects train and which test, and files that say so in OpenGait's form."""

import json
from collections.abc import Set
from unicodedata import normalize

from ccgr_data._runtime.files import AnyPath, user_path
from ccgr_data._runtime.names import Record
from ccgr_data.errors import DataError, UsageError

_MAX_BYTES = 2**26
_LISTS = {"train": "TRAIN_SET", "test": "TEST_SET", "gallery": "GALLERY_SET", "probes": "PROBE_SET"}


class Partition(Record):
    """Subjects' names, and sequences as the file spells them. A list that it lacks is empty."""

    train: tuple[str, ...] = ()
    test: tuple[str, ...] = ()
    gallery: tuple[str, ...] = ()
    probes: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return any(dict(self).values())


def read_partition(path: AnyPath) -> Partition:
    """Read `TRAIN_SET`, `TEST_SET`, `GALLERY_SET` and `PROBE_SET`."""
    try:
        with user_path(path).open("rb") as file:
            document = json.loads(file.read(_MAX_BYTES))
        lists = [document.get(n) or [] for n in _LISTS.values()] if type(document) is dict else []
        if not any(lists) or not all(isinstance(entries, list) for entries in lists):
            raise ValueError(f"expected an object with lists named {', '.join(_LISTS.values())}.")
    except OSError as error:
        raise UsageError(f"Cannot read the partition file {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not a partition file: {error}") from None
    names = (sorted({normalize("NFC", str(entry).strip()) for entry in one}) for one in lists)
    return Partition.model_validate(dict(zip(_LISTS, names, strict=True)))


def check_spelling(listed: Set[str], present: Set[str]) -> None:
    """A listed subject may be missing. One that is only spelled differently would be lost."""
    unlisted = {name.lstrip("0").lower(): name for name in present - listed}
    for name in sorted(listed - present):
        if folder := unlisted.get(name.lstrip("0").lower()):
            raise UsageError(
                f"The partition has the subject {name!r}, but the data has {folder!r}. Leading "
                "zeros and letter case must match. Rename the folders, or give --partition FILE."
            )


def numbered(numbers: range, form: str) -> tuple[str, ...]:
    """Subjects' names: `numbered(range(1, 3), "{:03d}")` is `("001", "002")`."""
    return tuple(map(form.format, numbers))
