"""`SequenceFolder`: another dataset's `<subject>/<condition>/<view>/` folders, read in place."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import Dataset

from ccgr_data._runtime.cores import cores
from ccgr_data._runtime.files import AnyPath, user_path
from ccgr_data._runtime.progress import stderr
from ccgr_data._runtime.ranks import current_rank
from ccgr_data._runtime.threads import read_ahead
from ccgr_data.errors import DataError, UsageError
from ccgr_data.interop.walks import Preparation, Size
from ccgr_data.loading import Sample
from ccgr_data.loading.arguments import given_rank, thread_count
from ccgr_data.sources.faults import describe_faults, gap, printable
from ccgr_data.sources.folder_listing import list_walks, read_folder_partition
from ccgr_data.sources.walk_files import BadFileError

_MOST_THREADS = 8


class SequenceFolder(Dataset[Sample]):
    """Walks in `<subject>/<condition>/<view>/` folders, each a pickle or a picture for each frame.

        folder = SequenceFolder("CASIA-B", partition="CASIA-B.json")
        folder[0]   # {"key": "075/bg-01/000", "subject": "075", ..., "silhouette": (T, 64, 64)}

    Raw masks are aligned to `frame_size`, and RGB is fitted to `rgb_size`. `embed_model` sets
    those, and `modality`, from the model. docs/folders.md describes each argument.
    """

    def __init__(
        self,
        path: AnyPath,
        *,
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
        self._preparation = Preparation.of(**self._given, align=align)
        self._pattern, self._rank = files, given_rank(rank, world_size)
        self._partition = None if partition is None else read_folder_partition(partition)
        self._list()

    @property
    def modality(self) -> str:
        """The name under which a sample has its frames."""
        return self._preparation.modality.name

    @property
    def probes(self) -> list[str] | None:
        """The keys that the partition's `PROBE_SET` names. None if there is no such list."""
        if not (self._partition and self._partition.probes):
            return None
        return [key for key in self.keys if key.replace("/", "-") in self._partition.probes]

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
        new._preparation = Preparation.of(**new._given, align=self._preparation.align)
        for name, value in self._given.items():
            users = Preparation.of(**new._given | {name: value}) if value else new._preparation
            if not users.agrees_with(new._preparation):
                raise UsageError(
                    f"The folder has {name}={value!r}, but the model needs {needed[name]!r}. "
                    f"Leave {name} out, and the model's is used."
                )
        old, now = self._preparation.modality, new._preparation.modality
        if (old.is_image, old.may_be_video) != (now.is_image, now.may_be_video):
            new._list()  # other kinds of file count
        return new

    def __len__(self) -> int:
        """The number of walks, on all ranks together."""
        return len(self.keys)

    def __getitem__(self, index: int) -> Sample:
        key = self.keys[index]
        frames = self._preparation.from_folder(self._folders[index], self._pattern)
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
                faults.append(result)
            elif self.skip_bad or not faults:
                yield result
        self._report(faults)

    def _try(self, index: int) -> Sample | BadFileError:
        try:
            return self[index]
        except BadFileError as error:
            return error

    def _report(self, faults: Sequence[BadFileError]) -> None:
        gaps = [gap(str(fault.path), fault.cause) for fault in faults]
        lines = "".join(f"\n  {line}" for line in describe_faults(gaps))
        if faults and not self.skip_bad:
            raise DataError(
                f"Bad files in {self.path}: {len(faults):,}.{lines}\n"
                "Mend them, or pass skip_bad=True (--skip-bad) to leave their walks out."
            )
        if faults:
            stderr.print(f"Bad files left out: {len(faults):,}.{lines}")

    def _list(self) -> None:
        listing = list_walks(self.path, self._partition, self._pattern, self._preparation.modality)
        self._report(listing.faults)
        self._folders = listing.folders
        #: Every walk's key, `subject/condition/view`, in the order of indexing.
        self.keys = [printable("/".join(folder.parts[-3:])) for folder in listing.folders]
        #: How many files belong to no walk.
        self.ignored = listing.ignored
