"""An open store: its manifest, its rows and its members."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property, partial
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ccgr_data._runtime.cores import cores
from ccgr_data._runtime.progress import progress
from ccgr_data._runtime.threads import read_ahead
from ccgr_data.datasets import DatasetInfo
from ccgr_data.errors import DataError, UsageError
from ccgr_data.keys import Codes, distinct, places_by_value
from ccgr_data.modalities import COMPANIONS, MODALITIES, Modality
from ccgr_data.modalities.base import Array, Fit, Shape
from ccgr_data.modalities.derived import Derived
from ccgr_data.selection import Selection
from ccgr_data.store.format.codecs import CODECS, Codec
from ccgr_data.store.format.frame_shapes import FrameShapes, frame_shape_of
from ccgr_data.store.format.index import (
    Rows,
    decode_frame_shapes,
    decode_inputs,
    decode_rows,
    read_table,
)
from ccgr_data.store.format.limits import MAX_METADATA_BYTES
from ccgr_data.store.format.manifest import MANIFEST, Contents, Manifest, parse_manifest
from ccgr_data.store.format.members import Member, Picks, content_checksum, decode_clip, is_video
from ccgr_data.store.format.packed import Packed
from ccgr_data.store.format.video import decode_video
from ccgr_data.store.io.cache import Cache
from ccgr_data.store.io.location import Location
from ccgr_data.store.io.ranges import Span
from ccgr_data.store.io.reader import Reader
from ccgr_data.store.layout import dataset_of, keys_of, selection_of, shard_numbers_of

T = TypeVar("T")

_AT_ONCE = 16


class NoStoreError(DataError):
    """There is no manifest at the root."""


class Store:
    """A store as it was when it was opened.

    store = Store(Location("s3://lab/ccgr"))
    rows = store.rows("parsing")
    members = store.read("parsing", rows[:8])
    """

    def __init__(
        self, location: Location, cache: Cache | None = None, manifest: Manifest | None = None
    ) -> None:
        """A writer gives its own `manifest`, which has the names that it is about to add."""
        self.location = location
        self.reader = Reader(location, cache)
        self.manifest = manifest or self._read_manifest()
        self.keys = keys_of(self.manifest.names)
        self.reader.key_of = self.keys.format
        #: The stored modalities, built-in and derived.
        self.modalities: dict[str, Modality] = {
            name: Derived(name, contents.derived) if contents.derived else MODALITIES[name]
            for name, contents in self.manifest.modalities.items()
        }
        #: Each modality's shards by their numbers, and the number of each subject's shard.
        self.shards = {
            modality: {shard.number: shard for shard in contents.shards}
            for modality, contents in self.manifest.modalities.items()
        }
        self.shard_numbers = shard_numbers_of(self.manifest.names)

    @property
    def synthetic(self) -> bool:
        return self.manifest.origin == "synthetic"

    @cached_property
    def dataset(self) -> DatasetInfo:
        """The dataset, with the partition and the protocol that the store records."""
        return dataset_of(self.manifest, self.codes)

    def selection(self, **filters: Any) -> Selection:
        return selection_of(self.manifest, self.keys, filters)

    def contents(self, modality: str) -> Contents:
        if modality in self.manifest.unknown:
            raise UsageError(
                f"This release cannot read {modality} as {self.location} has it. Upgrade ccgr-data."
            )
        if modality not in self.manifest.modalities:
            present = ", ".join(self.manifest.modalities)
            raise UsageError(f"{self.location} has no {modality}. It has: {present}.")
        return self.manifest.modalities[modality]

    def is_stretched(self, modality: str) -> bool:
        """Whether its square arrays are crops that were stretched, as any beside ratios are."""
        return self.contents(modality).stretched or "ratios" in self.shards

    def codec(self, modality: str) -> Codec:
        return CODECS[self.contents(modality).codec]

    def rows(self, modality: str) -> Rows:
        """Read a modality's index. A derived result is absent if its inputs have been replaced."""
        return self.rows_with_inputs(modality)[0]

    def rows_with_inputs(self, modality: str) -> tuple[Rows, NDArray[np.uint32]]:
        """`rows`, and the checksums of the inputs that each was made from."""
        rows = self.indexed_rows(modality)
        if not (derived := self.contents(modality).derived) or not derived.inputs:
            return rows, np.zeros((len(rows), 0), np.uint32)
        recorded, now = self.inputs(modality)
        recorded = np.where(recorded, recorded, now)
        is_current = ((recorded == now) | (now == 0)).all(axis=1)
        return rows[is_current], recorded[is_current]

    def indexed_rows(self, modality: str) -> Rows:
        """All that the shards hold, outdated results too."""
        data, where = self._index(modality)
        return decode_rows(data, self.contents(modality), self.keys, self.shard_numbers, where)

    def table(self, modality: str) -> pa.Table:
        """The whole index, in the order of `indexed_rows`."""
        return read_table(*self._index(modality))

    def inputs(self, modality: str) -> tuple[NDArray[np.uint32], NDArray[np.uint32]]:
        """For each of `indexed_rows`, its inputs' checksums as recorded (or 0), and as they are."""
        derived, codes = self.contents(modality).derived, self.indexed_rows(modality)["code"]
        now = self.input_checksums(derived.inputs if derived else (), codes)
        return decode_inputs(*self._index(modality), now.shape), now

    def input_checksums(self, inputs: Sequence[str], codes: Codes) -> NDArray[np.uint32]:
        """The checksums of these sequences' inputs now: (codes, inputs).

        If a whole modality has been removed it is 0, which outdates nothing. An input that is
        outdated or absent is 1.
        """
        checksums = np.zeros((len(codes), len(inputs)), np.uint32)
        for column, name in zip(checksums.T, map(self.source_of, inputs), strict=True):
            if name in self.shards:
                rows, column[:] = self.rows(name), 1
                found = np.isin(codes, rows["code"])
                column[found] = rows["state_checksum"][np.searchsorted(rows["code"], codes[found])]
        return checksums

    def upstream(self, modalities: Sequence[str]) -> set[str]:
        """These modalities, and all that they were derived from."""
        entries = (self.manifest.modalities.get(name) for name in modalities)
        inputs = [name for one in entries if one and one.derived for name in one.derived.inputs]
        return {*modalities, *(self.upstream(inputs) if inputs else ())}

    def source_of(self, modality: str) -> str:
        """The stored modality that gives this one: a companion may be measured from a video."""
        companion = None if modality in self.shards else COMPANIONS.get(modality)
        return companion.describes if companion and companion.describes in self.shards else modality

    def by_shard(self, rows: Rows) -> dict[int, Rows]:
        """Rows by the number of their shard."""
        return {
            n: rows[places] for n, places in places_by_value(self.shard_of(rows["code"])).items()
        }

    def shard_of(self, codes: Codes) -> NDArray[np.integer[Any]]:
        return self.shard_numbers[codes // self.keys.cells]

    def recorded_frame_shapes(self, modality: str) -> FrameShapes | None:
        """Those of `indexed_rows`. None if the index was begun in format 1."""
        data, where = self._index(modality)
        return decode_frame_shapes(data, self.contents(modality).sequences, where)

    def frame_shapes(self, modality: str, rows: Rows) -> dict[Shape, Codes]:
        """The codes among `rows` that have each shape of stored frame, the commonest first.

        Format 1 does not record the shapes, so there every one of the members is read.
        """
        if recorded := self.recorded_frame_shapes(modality):
            indexed = self.indexed_rows(modality)["code"]
            shapes = recorded.take(np.searchsorted(indexed, rows["code"]))
        else:
            measure = partial(frame_shape_of, self.modalities[modality], codec=self.codec(modality))
            shapes = FrameShapes.of(self._scan(modality, rows, measure, "Reading frame sizes"))
        return shapes.group(rows["code"])

    def content_checksums(self, modality: str, rows: Rows) -> NDArray[np.uint32]:
        """The rows' content checksums. Members that were written in format 1 or 2 are decoded."""
        checksums = rows["content_checksum"].copy()
        if (unknown := checksums == 0).any():
            measure = partial(content_checksum, codec=self.codec(modality))
            checksums[unknown] = self._scan(modality, rows[unknown], measure, "Reading contents")
        return checksums

    def codes(self) -> Codes:
        """Every sequence that the store holds. A companion of other data adds none."""
        codes = np.zeros(0, self.keys.dtype)
        for modality in self.shards.keys() - COMPANIONS.keys() or self.shards:
            more = self.indexed_rows(modality)["code"]
            codes = np.concatenate([codes, more[~np.isin(more, codes)]])
        return np.sort(codes)

    def subjects(self) -> list[str]:
        """Those that have a sequence."""
        return [self.keys.subjects[n] for n in distinct(self.codes() // self.keys.cells).tolist()]

    def read(self, modality: str, rows: Rows, *, bridge: bool = False) -> Packed:
        """The checked members of these rows, which may be in any order.

        With `bridge`, a request may take in other sequences of a shard, to save more requests.
        """
        return self.reader.read(self.spans(modality, rows), bridge=bridge)

    def decode(
        self,
        modality: str,
        code: int,
        frames: int,
        member: Member,
        picks: Picks | None = None,
        *,
        fit: Fit | None = None,
        out: Array | None = None,
        ratios: Array | None = None,
    ) -> Array:
        """The picked frames of one member, or all of them. The result may be read-only.

        `fit`, `out` and `ratios` are used only for a video, as `decode_video` describes.
        """
        declared = self.modalities[modality]
        with self.naming(modality, code):
            if declared.may_be_video and is_video(member):
                numbers = range(frames) if picks is None else picks.tolist()
                return decode_video(member, numbers, fit, frames=frames, out=out, ratios=ratios)
            return decode_clip(declared, member, self.codec(modality), frames, picks)

    def spans(self, modality: str, rows: Rows) -> list[Span]:
        """Where the rows' members are."""
        shards = self.shards[modality]
        columns = (rows[name].tolist() for name in ("offset", "size", "checksum", "code"))
        files = map(shards.__getitem__, self.shard_of(rows["code"]).tolist())
        return list(map(Span._make, zip(files, *columns, strict=True)))

    def _read_manifest(self) -> Manifest:
        location = self.location
        if (data := self.reader.read_small(MANIFEST, MAX_METADATA_BYTES + 1)) is None:
            raise NoStoreError(f"There is no store at {location}. {_advice(location)}")
        return parse_manifest(data, f"{location}/{MANIFEST}")

    def _index(self, modality: str) -> tuple[Member, str]:
        """An index's bytes, and its name for messages."""
        index = self.contents(modality).index
        [data] = self.reader.read([Span(index, 0, index.size, index.checksum)])
        return data, f"{self.location}/{index.path}"

    def _scan(
        self, modality: str, rows: Rows, measure: Callable[[Member], T], title: str
    ) -> list[T]:
        """`measure` every member, for a fact that an old format's index lacks."""

        def read(part: Rows) -> list[T]:
            results = []
            for code, member in zip(part["code"].tolist(), self.read(modality, part), strict=True):
                with self.naming(modality, code):
                    results.append(measure(member))
            advance(len(part))
            return results

        parts = (rows[start : start + _AT_ONCE] for start in range(0, len(rows), _AT_ONCE))
        threads = cores() if self.location.folder else _AT_ONCE
        with (
            progress(title, len(rows)) as advance,
            closing(read_ahead(read, parts, threads, 2 * threads)) as results,
        ):
            return list(chain.from_iterable(results))

    @contextmanager
    def naming(self, modality: str, code: int) -> Iterator[None]:
        """Say which member a DataError is about."""
        try:
            yield
        except DataError as error:
            shard = self.shards[modality][self.shard_numbers[code // self.keys.cells]].path
            key = self.keys.format(code)
            raise DataError(f"{key} in {self.location}/{shard} {error}.") from None


def _advice(location: Location) -> str:
    """What to do about a root that has no manifest."""
    if location.folder and (location.folder / "run.json").is_file():
        return f"It holds a run, which `ccgr compare {location}` describes."
    is_taken = location.folder and location.sizes("").keys() - {".ingest", *MODALITIES}
    source, root = (location, "ROOT") if is_taken else ("DOWNLOAD", location)
    whose = "If it holds a dataset, make a store from it" if is_taken else "Make one"
    return (
        f"{whose}, with --dataset NAME for a dataset other than CCGR:\n"
        f"    ccgr ingest {source} --to {root}\n"
        "or name another root, or set $CCGR_ROOT. demo:// has synthetic walkers to try."
    )
