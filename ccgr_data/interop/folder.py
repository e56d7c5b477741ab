"""`SequenceFolder`: another dataset's `<subject>/<condition>/<view>/` folders, read in place."""

import copy
import hashlib
from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Dataset

from ccgr_data._runtime.cores import cores
from ccgr_data._runtime.files import AnyPath, user_path
from ccgr_data._runtime.progress import stderr
from ccgr_data._runtime.ranks import current_rank
from ccgr_data._runtime.threads import read_ahead
from ccgr_data.datasets import Partition, dataset_named, read_partition
from ccgr_data.datasets.partition import check_spelling
from ccgr_data.errors import DataError, UsageError
from ccgr_data.interop.walks import Size, as_tensor, make_reader
from ccgr_data.loading import Sample
from ccgr_data.loading.arguments import given_rank, thread_count
from ccgr_data.modalities.images import crop
from ccgr_data.sources.archives import Source
from ccgr_data.sources.faults import BadFileError, describe_faults, gap
from ccgr_data.sources.reader import Reader
from ccgr_data.sources.tree import list_tree
from ccgr_data.sources.walks import Walk
from ccgr_data.store.format.limits import check_limits
from ccgr_data.store.format.manifest import SkippedFile

_MOST_THREADS = 8


class _Listing(NamedTuple):
    keys: list[str]
    walks: list[Walk]
    ignored: int
    synthetic: bool


class SequenceFolder(Dataset[Sample]):
    """Walks in `<subject>/<condition>/<view>/` folders, each a pickle, a video or a file a frame.

        folder = SequenceFolder("CASIA-B", partition="CASIA-B.json")
        folder[0]   # {"key": "075/bg-01/000", "subject": "075", ..., "silhouette": (T, 64, 64)}

    Raw masks are aligned to `frame_size`, and RGB is fitted to `rgb_size`. `embed_model` sets
    those, and `modality`, from the model. docs/folders.md describes each argument.
    """

    def __init__(
        self,
        path: AnyPath,
        *,
        dataset: str | None = None,
        partition: AnyPath | None = None,
        files: str | None = None,
        modality: str | None = None,
        frame_size: Size | None = None,
        rgb_size: Size | None = None,
        rgb_fit: str | None = None,
        align: bool | None = None,
        skip_bad: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self.path, self.skip_bad = user_path(path), skip_bad
        if not self.path.is_dir():
            raise UsageError(f"{self.path} is not a folder. Unpack it first, if it is an archive.")
        self._given: dict[str, Any] = {
            "modality": modality, "frame_size": frame_size, "rgb_size": rgb_size, "rgb_fit": rgb_fit
        }  # fmt: skip
        #: The `DatasetInfo`, if `dataset` was given.
        self.dataset = None if dataset is None else dataset_named(dataset)
        align = self.dataset.align if self.dataset and align is None else align
        self._reader = make_reader(**self._given, align=align)
        self._pattern, self._rank = files, given_rank(rank, world_size)
        #: What the partition file lists. Empty if none was given.
        self.partition = Partition() if partition is None else read_partition(partition)
        if partition is not None and not self.partition.test:
            raise DataError(
                f"{partition} needs a list named TEST_SET, of the test subjects' folders."
            )
        self._listed: _Listing | None = None
        if modality or not dataset:  # else a model may yet choose other files than silhouettes
            self._listing()

    @property
    def keys(self) -> list[str]:
        """Every walk's key, `subject/condition/view`, in the order of indexing."""
        return self._listing().keys

    @property
    def ignored(self) -> int:
        """How many files belong to no walk."""
        return self._listing().ignored

    @property
    def synthetic(self) -> bool:
        """Whether the folder has a file named `SYNTHETIC.txt`."""
        return self._listing().synthetic

    @property
    def modality(self) -> str:
        """The name under which a sample has its frames."""
        return self._reader.modality.name

    @property
    def probes(self) -> list[str] | None:
        """The keys that the partition's `PROBE_SET` names. None if there is no such list."""
        if not (probes := set(self.partition.probes)):
            return None
        return [key for key in self.keys if key.replace("/", "-") in probes]

    def prepared(
        self,
        *,
        modality: str | None = None,
        frame_size: Size | None = None,
        rgb_size: Size | None = None,
        rgb_fit: str | None = None,
    ) -> "SequenceFolder":
        """A copy that prepares frames as a model needs. What the user set must agree with that."""
        needed = {
            "modality": modality, "frame_size": frame_size, "rgb_size": rgb_size, "rgb_fit": rgb_fit
        }  # fmt: skip
        new = copy.copy(self)
        new._given = self._given | {name: value for name, value in needed.items() if value}
        new._reader = make_reader(**new._given, align=self._reader.align)
        for name, value in self._given.items():
            users = make_reader(**new._given | {name: value}) if value else new._reader
            if _seen_by_model(users) != _seen_by_model(new._reader):
                raise UsageError(
                    f"The folder has {name}={value!r}, but the model needs {needed[name]!r}. "
                    f"Leave {name} out, and the model's is used."
                )
        if new.modality != self.modality:
            new._listed = None  # other files count
        return new

    def __len__(self) -> int:
        """The number of walks, on all ranks together."""
        return len(self.keys)

    def __getitem__(self, index: int) -> Sample:
        key = self.keys[index]
        frames = as_tensor(self._reader, self._reader.read(self._listing().walks[index]))
        names = dict(zip(("subject", "condition", "view"), key.split("/"), strict=True))
        return {"key": key, **names, self.modality: frames}

    def __repr__(self) -> str:
        subjects = len({key.partition("/")[0] for key in self.keys})
        ignored = f"; {self.ignored:,} other files ignored" * bool(self.ignored)
        return (
            f"<SequenceFolder {self.path}: {len(self):,} walks of {subjects:,} subjects{ignored}>"
        )

    def samples(self, *, threads: int | None = None) -> Iterator[Sample]:
        """This rank's share of the samples, in order, read ahead on threads.

        After a bad file, the rest of the share is only checked, so that one error names them all.
        With `skip_bad`, their walks are left out and the names are printed.
        """
        rank, ranks = self._rank or current_rank()
        threads = thread_count(threads) or min(cores(), _MOST_THREADS)
        faults = []
        for result in read_ahead(self._try, range(rank, len(self), ranks), threads, 2 * threads):
            if isinstance(result, BadFileError):
                faults.append(gap(result.path, result.cause))
            elif self.skip_bad or not faults:
                yield result
        self._report(faults)

    def contents_digest(self) -> str:
        """A digest of the keys and of their files' bytes, wherever the folder is."""
        digest, threads = hashlib.sha256("\n".join(self.keys).encode()), min(cores(), _MOST_THREADS)
        for part in read_ahead(_digest_of, self._listing().walks, threads, 2 * threads):
            digest.update(part)
        return digest.hexdigest()[:16]

    def _try(self, index: int) -> Sample | BadFileError:
        try:
            return self[index]
        except BadFileError as error:
            return error

    def _report(self, faults: Sequence[SkippedFile]) -> None:
        lines = "".join(f"\n  {line}" for line in describe_faults(faults))
        if faults and not self.skip_bad:
            raise DataError(
                f"Bad files in {self.path}: {len(faults):,}.{lines}\n"
                "Mend them, or pass skip_bad=True (--skip-bad) to leave their walks out."
            )
        if faults:
            stderr.print(f"Bad files left out: {len(faults):,}.{lines}")

    def _listing(self) -> _Listing:
        if self._listed:
            return self._listed
        test = set(self.partition.test)
        tree = list_tree(
            [Source(self.path)],
            self.dataset,
            files={self.modality: self._pattern} if self._pattern else {},
            subjects=test or None,
            only=self.modality,
            skipped=set(self.partition.train) - test,
        )
        if test:
            self._check_subjects(test, tree.subjects)
        self._report(tree.faults)
        walks = tree.walks.get(self.modality, {})
        is_synthetic = any(tree.synthetic)
        self._listed = _Listing(list(walks), list(walks.values()), len(tree.ignored), is_synthetic)
        return self._listed

    def _check_subjects(self, test: Set[str], present: Set[str]) -> None:
        check_spelling(test, present)
        missing = sorted(test - present)
        if len(missing) == len(test):
            raise UsageError(
                f"{self.path} has none of the partition's test subjects, such as {missing[0]!r}. "
                f"Its first subject is {min(present)!r}."
            )
        if missing:
            stderr.print(
                f"{self.path} lacks {len(missing):,} of the partition's {len(test):,} test "
                f"subjects, such as {missing[0]!r}."
            )


def _seen_by_model(reader: Reader) -> tuple[object, ...]:
    """What decides the frames that a model sees, after its own cut."""
    return reader.modality.name, reader.fit, crop(np.empty(reader.frame_size, np.uint8)).shape


def _digest_of(walk: Walk) -> bytes:
    digest = hashlib.sha256()
    for entry in walk.entries + (walk.ratios.entries if walk.ratios else []):
        with suppress(OSError, DataError):  # reading its frames names the fault
            check_limits(size=entry.size)
            digest.update(walk.source.read(entry))
    return digest.digest()
