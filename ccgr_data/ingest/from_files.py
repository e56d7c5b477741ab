"""Folders and archives as a source: one job for each shard's files."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from zlib_ng.zlib_ng import crc32

from ccgr_data._runtime.ranks import Rank
from ccgr_data.catalog.keys import format_key
from ccgr_data.errors import DataError, UsageError
from ccgr_data.ingest.listing import Listing, ShardFiles, survey
from ccgr_data.ingest.write.shards import Offered, ShardJob, encode
from ccgr_data.modalities import MODALITIES, Modality
from ccgr_data.modalities.derived import Derived, Description, Undescribed, is_picture
from ccgr_data.sources.convert import Video, read_copies
from ccgr_data.sources.faults import LeftOut, gap
from ccgr_data.store import Store
from ccgr_data.store.format.codecs import Codec
from ccgr_data.store.format.manifest import Gap
from ccgr_data.store.format.shards import Encoded


class FileSource:
    """This rank's share of the files. Every rank must make one."""

    #: Files bring no gallery, subject table or gaps.
    manifest = None

    def __init__(self, listing: Listing, rank: Rank, *, list_ignored: bool) -> None:
        self._listing, self._rank = listing, rank
        self.survey = survey(listing, rank, list_ignored=list_ignored)
        self.size = listing.size

    def modalities(self, store: Store | None) -> dict[str, Modality]:
        """Every rank must call this."""
        return {
            name: MODALITIES.get(name) or self._derived(name, store)
            for name in sorted(self.survey.modalities)
        }

    def jobs(
        self, modalities: Mapping[str, Modality], codec: Codec, advance: Callable[[int], None]
    ) -> Iterator[ShardJob]:
        for shard in self._listing.shards():
            modality = modalities[shard.modality]
            read = partial(_read, shard, modality, codec, advance)
            yield ShardJob(modality, shard.subject, shard.stamp, shard.size, read)

    def without_copy(self, lost: Sequence[Gap]) -> list[Gap]:
        """This rank's lost sequences that the source does not have."""
        return self._listing.without_copy(lost)

    def _derived(self, name: str, store: Store | None) -> Modality:
        """A user's modality, as the store describes it or else as its first good file is."""
        if store and isinstance(stored := store.modalities.get(name), Derived):
            if function := stored.description.function:
                raise UsageError(
                    f"{name} in {store.location} was made by the function {function}, so files "
                    f"cannot be added to it. Choose another name, or run `ccgr derive {name} "
                    "--remove` first."
                )
            return stored
        firsts = [first for first in self._rank.gather(self._first_array(name)) if first]
        if not firsts:
            return Undescribed(name)  # every file will be named as a fault
        return Derived(name, min(firsts, key=lambda first: first[0])[1])

    def _first_array(self, name: str) -> tuple[int, Description] | None:
        for shard in self._listing.shards():
            for code, files in shard.files.items() if shard.modality == name else ():
                array = read_copies(Undescribed(name), format_key(code), files, LeftOut([], []))
                if array is not None and not isinstance(array, Video):
                    frame = array.shape[1:]
                    fields = {"dtype": array.dtype.name, "picture": is_picture(frame, array.dtype)}
                    return code, Description.model_validate({"frame_shape": frame, **fields})
        return None


def _read(
    shard: ShardFiles,
    modality: Modality,
    codec: Codec,
    advance: Callable[[int], None],
    left: LeftOut,
) -> Iterator[Offered]:
    for code, files in shard.files.items():
        found, name = read_copies(modality, format_key(code), files, left), files[0].entry.name
        advance(sum(file.entry.size for file in files))
        if isinstance(found, Video):
            data = found.data
            yield Offered(Encoded(code, found.frames, found.frame_shape, data, crc32(data)), name)
        elif found is not None:
            try:
                yield Offered(encode(code, found, codec), name)
            except DataError as error:
                left.faults.append(gap(name, str(error), modality.name, format_key(code)))
