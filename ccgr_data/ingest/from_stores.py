"""Other stores as a source: all of one, or the training subjects of several. They are only read."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from ccgr_data._runtime.files import AnyPath
from ccgr_data._runtime.progress import stderr
from ccgr_data.errors import DataError, LostError, UsageError
from ccgr_data.ingest.source import Survey, coded
from ccgr_data.ingest.write.builder import Offered, ShardJob, encode
from ccgr_data.ingest.write.stored import StoredSequence, StoredSequences
from ccgr_data.ingest.write.update import Update
from ccgr_data.keys import Codes
from ccgr_data.modalities import COMPANIONS, Modality
from ccgr_data.modalities.derived import Derived
from ccgr_data.sources.faults import LeftOut, gap
from ccgr_data.store import Location, Store
from ccgr_data.store.format.codecs import Codec, Member
from ccgr_data.store.format.limits import MAX_METADATA_BYTES
from ccgr_data.store.format.manifest import MANIFEST
from ccgr_data.store.format.members import decode_array, is_video
from ccgr_data.store.format.shards import Encoded

_BYTES_A_READ = 2**24


def as_store(source: AnyPath | Location, storage_options: Mapping[str, Any] | None) -> Store | None:
    """The source, if it is a store. A URL must be one."""
    location = source if isinstance(source, Location) else Location(source, storage_options)
    if location.folder and location is not source:
        try:  # a download may have a manifest.json of its own
            with (location.folder / MANIFEST).open("rb") as file:
                if b'"ccgr-data"' not in file.read(MAX_METADATA_BYTES):
                    return None
        except OSError:
            return None
    if not location.folder and location.read(MANIFEST) is None:
        raise UsageError(
            f"There is no store at {location}, and only a store can be a remote source. "
            "Download folders and archives first."
        )
    return Store(location)


class _Part(NamedTuple):
    """Some rows of a source's index, and their codes in the new store."""

    sequences: StoredSequences
    places: NDArray[np.intp]
    codes: Codes


class StoreSource:
    """With `joint`, only training subjects are taken, and each name gains its dataset's."""

    def __init__(self, stores: Sequence[Store], *, joint: bool) -> None:
        for store in stores:
            if store.manifest.unknown:
                raise UsageError(
                    f"This release cannot read {min(store.manifest.unknown)} in {store.location}, "
                    "so a copy would lack it. Upgrade ccgr-data."
                )
        self.stores, self._joint = stores, joint
        self._sequences = [StoredSequences(store) for store in stores]
        self.manifest = None if joint else stores[0].manifest
        self._names = _shared_modalities(stores)
        keys, codes = stores[0].keys, stores[0].codes()
        if joint:
            named = [self._taken(store, store.codes())[1].to_pylist() for store in stores]
            keys, codes = coded(key for some in named for key in some)
        taken = [
            (n, store.contents(n)) for store in stores for n in self._names if n in store.shards
        ]
        self.survey = Survey(
            files=sum(len(contents.shards) for _, contents in taken),
            size=sum(shard.size for _, contents in taken for shard in contents.shards),
            keys=keys,
            codes=codes,
            modalities=set(self._names),
            synthetic={store.synthetic for store in stores},
            stretched={name for name, contents in taken if contents.stretched},
        )
        self._parts: dict[tuple[str, int], list[_Part]] = defaultdict(list)

    def modalities(self, store: Store | None) -> dict[str, Modality]:
        if store and self._joint:
            self._check_growth(store)
        found: dict[str, Modality] = {}
        for one in filter(None, [store, *self.stores]):
            for name in one.modalities.keys() & self._names:
                first, other = found.setdefault(name, one.modalities[name]), one.modalities[name]
                if isinstance(first, Derived) and isinstance(other, Derived):
                    if not first.description.same_function(other.description):
                        raise UsageError(
                            f"Two of these stores have a modality {name}, but it was made in "
                            f"different ways. Remove one with `ccgr derive {name} ROOT --remove`, "
                            "or name a new root."
                        )
                    found[name] = Derived(name, first.description.merged(other.description))
        return found

    def size(self, update: Update) -> int:
        return sum(len(part.codes) for parts in self._share(update).values() for part in parts)

    def jobs(
        self,
        update: Update,
        modalities: Mapping[str, Modality],
        codec: Codec,
        advance: Callable[[int], None],
    ) -> Iterator[ShardJob]:
        for (name, number), parts in self._share(update).items():
            stamp = sha256()
            for sequences, places, codes in parts:
                rows, inputs = sequences.index(name)
                checksums = rows["checksum"][places], rows["state_checksum"][places], inputs[places]
                stamp.update(b"".join(a.tobytes() for a in (update.keys.ids(codes), *checksums)))
            read = partial(_read, name, parts, update, codec, advance)
            size = sum(len(part.codes) for part in parts)
            yield ShardJob(modalities[name], number, stamp.hexdigest(), size, read)

    def has(self, modality: str, key: str) -> bool:
        return any(
            pc.any(pc.equal(self._taken(one.store, one.index(modality)[0]["code"])[1], key)).as_py()
            for one in self._sequences
            if modality in one.store.shards
        )

    def _check_growth(self, joint: Store) -> None:
        """A joint store has each modality of all its datasets, and none of their test subjects."""
        given = {name for one in self.stores for name in one.dataset.joins or [one.dataset.name]}
        uneven = joint.shards.keys() ^ set(self._names)
        if uneven and not given.issuperset(joint.dataset.joins):
            raise UsageError(
                f"Only some datasets of {joint.location} would have {', '.join(sorted(uneven))}. "
                "Join all the stores at once, into a new root."
            )
        for one in self.stores:
            tested = map(one.dataset.qualified, one.dataset.partition.test)
            if leaked := set(tested).intersection(joint.subjects()):
                raise UsageError(
                    f"{joint.location} trains on {min(leaked)}, a test subject of {one.location}. "
                    "Join the stores into a new root."
                )

    def _taken(self, store: Store, codes: Codes) -> tuple[NDArray[np.intp], pa.Array]:
        """The positions of the sequences that are copied, and their keys in the new store."""
        if not self._joint:
            return np.arange(len(codes)), store.keys.format_all(codes)
        is_trained = np.isin(store.keys.subjects, store.dataset.partition.train)
        places = np.flatnonzero(is_trained[codes // store.keys.cells])
        prefix = store.dataset.qualified("")
        return places, pc.binary_join_element_wise(prefix, store.keys.format_all(codes[places]), "")

    def _share(self, update: Update) -> dict[tuple[str, int], list[_Part]]:
        """The parts of each of this rank's shards, in code order."""
        if self._parts:
            return self._parts
        for sequences in self._sequences:
            for name in (name for name in self._names if name in sequences.store.shards):
                places, keys = self._taken(sequences.store, sequences.index(name)[0]["code"])
                codes = update.keys.parse_all(keys)
                places, codes = places[order := np.argsort(codes)], codes[order]
                for number, some in update.shares(codes).items():
                    self._parts[name, number].append(_Part(sequences, places[some], codes[some]))
        for parts in self._parts.values():
            parts.sort(key=lambda part: part.codes[0])
        return self._parts


def _shared_modalities(stores: Sequence[Store]) -> list[str]:
    """Those that every store has, since a model that trained on another would miss a dataset."""
    names = list(dict.fromkeys(name for store in stores for name in store.shards))
    shared = [name for name in names if all(name in store.shards for store in stores)]
    shared += [
        n for n, c in COMPANIONS.items() if c.describes in shared and n in {*names} - {*shared}
    ]
    if not shared:
        raise UsageError(f"The stores have no modality in common. They have: {', '.join(names)}.")
    if others := [name for name in names if name not in shared]:
        stderr.print(f"Leaving out {', '.join(others)}, which some of the stores lack.")
    return shared


def _read(
    name: str,
    parts: Sequence[_Part],
    update: Update,
    codec: Codec,
    advance: Callable[[int], None],
    left: LeftOut,
) -> Iterator[Offered]:
    for sequences, places, codes in parts:
        sizes = sequences.index(name)[0]["size"][places].cumsum()
        starts = np.flatnonzero(np.diff(sizes // _BYTES_A_READ)) + 1
        stored = (
            one for some in np.split(places, starts) for one in _members(sequences, name, some)
        )
        for code, (sequence, member) in zip(codes.tolist(), stored, strict=True):
            advance(1)
            key = update.keys.format(code)
            try:
                if member is None:
                    raise DataError("is missing or damaged in the source store")
                yield Offered(_recompressed(sequence, member, codec)._replace(code=code), key)
            except DataError as error:
                left.faults.append(gap(key, str(error), name, key))


def _members(
    sequences: StoredSequences, name: str, places: NDArray[np.intp]
) -> list[tuple[StoredSequence, Member | None]]:
    """None for a member that is lost. A network fault is raised."""
    members: Sequence[Member | None]
    try:
        members = list(sequences.store.read(name, sequences.index(name)[0][places], bridge=True))
    except LostError:
        if len(places) > 1:
            return [one for place in places[:, None] for one in _members(sequences, name, place)]
        members = [None]
    return list(zip(sequences.at(name, places), members, strict=True))


def _recompressed(sequence: StoredSequence, member: Member, codec: Codec) -> Encoded:
    store, name = sequence.store, sequence.modality
    if is_video(member):
        return sequence.with_member(member)._replace(content_checksum=crc32(member))
    array = decode_array(store.modalities[name], member, store.codec(name))
    state = int(sequence.row["state_checksum"][0])
    return encode(sequence.code, array, codec)._replace(
        state_checksum=state, inputs=sequence.inputs
    )
