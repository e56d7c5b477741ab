"""Folders and archives as a source: one job for each shard's files."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from hashlib import sha256
from typing import NamedTuple, Protocol

from zlib_ng.zlib_ng import crc32

from ccgr_data._runtime.ranks import Rank
from ccgr_data.errors import DataError, UsageError
from ccgr_data.ingest.source import Survey
from ccgr_data.ingest.write.builder import Offered, ShardJob, encode
from ccgr_data.ingest.write.update import Update
from ccgr_data.modalities import MODALITIES, Modality
from ccgr_data.modalities.base import Array
from ccgr_data.modalities.derived import Derived, Undescribed, describe_frames
from ccgr_data.sources.convert import Video
from ccgr_data.sources.faults import LeftOut, gap
from ccgr_data.store import Store
from ccgr_data.store.format.codecs import Codec
from ccgr_data.store.format.manifest import Manifest
from ccgr_data.store.format.shards import Encoded


class SequenceFiles(NamedTuple):
    """The files of one sequence in one modality."""

    key: str
    name: str  #: in messages
    size: int
    stamp: object  #: changes when any of the files does
    #: Gives the sequence, or None once it has noted why there is none.
    read: Callable[[Modality, LeftOut], Array | Video | None]


class Listing(Protocol):
    """CCGR's download, or another dataset's tree."""

    survey: Survey

    def size(self, update: Update) -> int:
        """The bytes of this rank's files."""

    def shards(self, update: Update) -> Iterator[tuple[str, int, dict[int, SequenceFiles]]]:
        """For each of this rank's shards: its modality, its number, and its files by their code."""

    def sequences(self, modality: str) -> Iterable[SequenceFiles]:
        """Those that this rank has listed, in the order of a store."""

    def has(self, modality: str, key: str) -> bool: ...


class FileSource:
    """`picture` is what the user said of the modalities that are the user's own."""

    manifest: Manifest | None = None

    def __init__(self, listing: Listing, rank: Rank, picture: bool | None) -> None:
        self._listing, self._rank, self._picture = listing, rank, picture
        self.survey = listing.survey

    def modalities(self, store: Store | None) -> dict[str, Modality]:
        return {
            name: MODALITIES.get(name) or self._derived(name, store)
            for name in sorted(self.survey.modalities)
        }

    def size(self, update: Update) -> int:
        return self._listing.size(update)

    def jobs(
        self,
        update: Update,
        modalities: Mapping[str, Modality],
        codec: Codec,
        advance: Callable[[int], None],
    ) -> Iterator[ShardJob]:
        for name, number, sequences in self._listing.shards(update):
            stamp = sha256(repr([(one.key, one.stamp) for one in sequences.values()]).encode())
            size = sum(one.size for one in sequences.values())
            read = partial(_read, sequences, modalities[name], codec, advance)
            yield ShardJob(modalities[name], number, stamp.hexdigest(), size, read)

    def has(self, modality: str, key: str) -> bool:
        return self._listing.has(modality, key)

    def _derived(self, name: str, store: Store | None) -> Modality:
        """A user's modality, as the store describes it or else as its first good file is."""
        if store and isinstance(stored := store.modalities.get(name), Derived):
            if function := stored.description.function:
                raise UsageError(
                    f"{name} in {store.location} was made by the function {function}, so files "
                    f"cannot be added to it. Choose another name, or run `ccgr derive {name} "
                    "--remove` first."
                )
            return Derived(name, stored.description.declared(self._picture))
        firsts = [first for first in self._rank.gather(self._first_frame(name)) if first]
        if not firsts:
            return Undescribed(name)  # every file will be named as a fault
        _, frames = min(firsts, key=lambda first: first[0])
        return Derived(name, describe_frames(name, frames, self._picture))

    def _first_frame(self, name: str) -> tuple[int, Array] | None:
        for files in self._listing.sequences(name):
            array = files.read(Undescribed(name), LeftOut([], []))
            if array is not None and not isinstance(array, Video):
                return self.survey.keys.parse(files.key), array[:1]
        return None


def _read(
    sequences: Mapping[int, SequenceFiles],
    modality: Modality,
    codec: Codec,
    advance: Callable[[int], None],
    left: LeftOut,
) -> Iterator[Offered]:
    for code, files in sequences.items():
        found = files.read(modality, left)
        advance(files.size)
        if isinstance(found, Video):
            sequence = Encoded(code, found.frames, found.frame_shape, found.data, crc32(found.data))
            yield Offered(sequence, files.name)
        elif found is not None:
            try:
                yield Offered(encode(code, found, codec), files.name)
            except DataError as error:
                left.faults.append(gap(files.name, str(error), modality.name, files.key))
