"""What `ingest` needs of a source, whether that is people's files or other stores."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple, Protocol

from ccgr_data.ingest.write.builder import ShardJob
from ccgr_data.ingest.write.update import Update
from ccgr_data.keys import Codes, KeySpace
from ccgr_data.modalities import Modality
from ccgr_data.store import Store
from ccgr_data.store.format.codecs import Codec
from ccgr_data.store.format.manifest import Manifest, SkippedFile


class Survey(NamedTuple):
    """What the sources hold, over all ranks."""

    files: int
    size: int
    keys: KeySpace
    codes: Codes  #: of every sequence, each once
    modalities: Set[str]
    synthetic: Set[bool]  #: for each source with data, whether it is marked synthetic
    stretched: Set[str] = frozenset()  #: the modalities whose square arrays are stretched crops
    faults: Sequence[SkippedFile] = ()
    ignored: int = 0
    ignored_files: Sequence[str] = ()

    def sequences_by_subject(self) -> Mapping[str, int]:
        return Counter(self.keys.subjects[n] for n in (self.codes // self.keys.cells).tolist())


def coded(keys: Iterable[str]) -> tuple[KeySpace, Codes]:
    """The `keys` and `codes` of a survey."""
    space = KeySpace.of(texts := list(set(keys)))
    return space, space.parse_all(texts)


class JobSource(Protocol):
    survey: Survey
    #: That of a store that is copied. Its partition, subject table and gaps are copied too.
    manifest: Manifest | None

    def modalities(self, store: Store | None) -> dict[str, Modality]:
        """Every rank must call this. It refuses those that cannot be added to `store`."""

    def size(self, update: Update) -> int:
        """The sum of the sizes of this rank's jobs."""

    def jobs(
        self,
        update: Update,
        modalities: Mapping[str, Modality],
        codec: Codec,
        advance: Callable[[int], None],
    ) -> Iterator[ShardJob]:
        """This rank's jobs."""

    def has(self, modality: str, key: str) -> bool:
        """Whether this rank has found a copy of a sequence."""
