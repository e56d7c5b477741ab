"""Finding the walks under another dataset's folder, and narrowing them by its partition file."""

from collections import Counter, defaultdict
from collections.abc import Set
from pathlib import Path
from typing import NamedTuple

from ccgr_data._runtime.files import AnyPath
from ccgr_data._runtime.progress import progress, stderr
from ccgr_data.errors import DataError, UsageError
from ccgr_data.modalities import Modality
from ccgr_data.sources.archives import Source
from ccgr_data.sources.walk_files import (
    BadFileError,
    Candidates,
    candidates,
    describe_candidates,
    is_picture_file,
)
from ccgr_data.store.partition import read_lists

#: The most files under one folder: 180,000 walks with a picture for each of 110 frames.
MAX_FILES = 20_000_000

#: A folder's path below the one that the user named.
Parts = tuple[str, ...]


class FolderPartition(NamedTuple):
    """Subjects by their folders' names, and probes as `subject-condition-view`."""

    train: Set[str]
    test: Set[str]
    probes: Set[str]


class FolderListing(NamedTuple):
    folders: list[Path]  #: one for each walk
    ignored: int
    faults: list[BadFileError]


def read_folder_partition(path: AnyPath) -> FolderPartition:
    """Read `TRAIN_SET`, `TEST_SET` and `PROBE_SET`."""
    partition = FolderPartition(*map(set, read_lists(path, "TRAIN_SET", "TEST_SET", "PROBE_SET")))
    if not partition.test:
        raise DataError(f"{path} needs a list named TEST_SET, of the test subjects' folders.")
    return partition


def list_walks(
    path: Path, partition: FolderPartition | None, pattern: str | None, modality: Modality
) -> FolderListing:
    names, faults = _names_by_folder(path, partition.train - partition.test if partition else set())
    walks = {p: found for p, own in names.items() if (found := candidates(own, pattern, modality))}
    if not pattern:
        walks = _without_lone_pictures(walks)
    # The subjects' folders are where most walks have them, which may be below `path`.
    tops = Counter(parts[:-3] for parts in walks if len(parts) >= 3)
    if not tops:
        example = next((f"{Path(*parts, own[0])}" for parts, own in names.items()), "nothing")
        raise UsageError(
            f"{path} has no {pattern or 'pickles or pictures'} in <subject>/<condition>/<view>/ "
            f"folders{' of the TEST_SET' * bool(partition)}. It has {example}."
        )
    top = max(tops, key=lambda top: (tops[top], len(top)))
    chosen, used = [], 0
    for parts, found in sorted(walks.items()):
        if len(parts) >= 3 and parts[:-3] == top:
            chosen.append(parts)
            used += len(found[0])
        elif not _is_one_picture(found) and parts != top[: len(parts)]:
            cause = f"is not a <subject>/<condition>/<view>/ folder of {path.joinpath(*top)}"
            faults.append(BadFileError(path.joinpath(*parts), cause))
    if partition:
        _check_test_set(partition.test, {parts[-3] for parts in chosen}, path)
        chosen = [parts for parts in chosen if parts[-3] in partition.test]
    for parts in chosen:
        if len(walks[parts]) > 1:
            raise UsageError(describe_candidates(path.joinpath(*parts), walks[parts]))
    ignored = sum(map(len, names.values())) - used
    return FolderListing([path.joinpath(*parts) for parts in chosen], ignored, faults)


def _names_by_folder(
    path: Path, skipped: Set[str]
) -> tuple[dict[Parts, list[str]], list[BadFileError]]:
    names, faults = defaultdict(list), []
    with progress("Listing", None) as advance:
        for count, entry in enumerate(Source(path).entries(lambda name: name not in skipped), 1):
            advance(1)
            if count > MAX_FILES:
                raise UsageError(f"{path} has over {MAX_FILES:,} files, which is the limit.")
            *parts, name = entry.name.split("/")
            if entry.problem:
                faults.append(BadFileError(path / entry.name, entry.problem))
            else:
                names[tuple(parts)].append(name)
    return names, faults


def _without_lone_pictures(walks: dict[Parts, Candidates]) -> dict[Parts, Candidates]:
    """A single picture is a walk only if it is numbered, and most walks are pictures too."""
    numbered = sum(map(_has_frame_numbers, walks.values()))
    are_pictures = numbered > sum(not is_picture_file(found[0][0]) for found in walks.values())
    return {
        parts: found
        for parts, found in walks.items()
        if not _is_one_picture(found) or (are_pictures and _has_frame_numbers(found))
    }


def _is_one_picture(found: Candidates) -> bool:
    return len(found[0]) == 1 and is_picture_file(found[0][0])


def _has_frame_numbers(found: Candidates) -> bool:
    return is_picture_file(found[0][0]) and any(map(str.isdigit, found[0][0]))


def _check_test_set(test: Set[str], present: Set[str], path: Path) -> None:
    """A test subject may be missing. One that is only spelled differently would be lost."""
    missing = sorted(test - present)
    respelled = {name.lstrip("0").lower(): name for name in present - test}
    for name in missing:
        if folder := respelled.get(name.lstrip("0").lower()):
            raise UsageError(
                f"The partition has the subject {name!r}, but {path} has {folder!r}. "
                "Leading zeros and letter case must match."
            )
    if len(missing) == len(test):
        raise UsageError(
            f"{path} has none of the partition's test subjects, such as {missing[0]!r}. "
            f"Its first subject is {min(present)!r}."
        )
    if missing:
        stderr.print(
            f"{path} lacks {len(missing):,} of the partition's {len(test):,} test subjects, "
            f"such as {missing[0]!r}."
        )
