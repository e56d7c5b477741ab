"""What `ingest` and `derive` did."""

from dataclasses import dataclass

from rich.filesize import decimal

from ccgr_data.catalog.edition import EDITIONS
from ccgr_data.datasets import dataset_named
from ccgr_data.errors import DataError
from ccgr_data.store.format.manifest import SkippedFile


@dataclass(frozen=True)
class IngestReport:
    root: str
    dataset: str
    mini: bool | None  #: what the manifest records, for CCGR
    files: int  #: data files in the sources, or shards of a source store
    size: int  #: their bytes
    changed: int  #: shards that are new or different
    unchanged: int
    faults: tuple[SkippedFile, ...]  #: what was left out
    ignored: int  #: files that are not data
    ignored_files: tuple[str, ...]  #: their paths, with `list_ignored`

    def __str__(self) -> str:
        title = dataset_named(self.dataset).title if self.mini is None else EDITIONS[self.mini]
        return (
            f"{self.root} ({title}): {self.changed:,} shards written and {self.unchanged:,} "
            f"unchanged, from {self.files:,} files ({decimal(self.size)}); "
            f"{self.ignored:,} other files ignored."
        )


@dataclass(frozen=True)
class DeriveReport:
    root: str
    modality: str
    form: str  #: the type and shape of a sequence, such as `float16 (T, 512, 384)`
    added: int  #: sequences that gained the modality
    skipped: int  #: selected sequences that already had it
    kept: int = 0  #: sequences outside the selection, which keep theirs

    def __str__(self) -> str:
        return (
            f"{self.root}: added {self.modality}, {self.form}, to {self.added:,} sequences; "
            f"{self.skipped:,} already had it."
            + f" {self.kept:,} others keep theirs."
            * bool(self.kept)
        )


class IncompleteIngestError(DataError):
    """Faulty files were left out. All else is stored, and `report.faults` names them."""

    def __init__(self, report: IngestReport) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return (
            f"Faulty files or folders left out: {len(self.report.faults):,}; --list-faults names "
            "all. Fix them and run the same command again, or accept the gaps with --skip-bad."
        )
