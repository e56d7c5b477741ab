"""An open store: its manifest, its rows and its members."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cached_property, partial
from itertools import chain
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ccgr_data._runtime.cores import cores
from ccgr_data._runtime.progress import progress
from ccgr_data._runtime.threads import read_ahead
from ccgr_data.catalog.keys import CELLS, Codes, format_key
from ccgr_data.errors import DataError, UsageError
from ccgr_data.modalities import COMPANIONS, MODALITIES, Modality
from ccgr_data.modalities.base import Array, Fit, Shape
from ccgr_data.modalities.derived import Derived
from ccgr_data.store.edition import looks_like_mini
from ccgr_data.store.format.codecs import CODECS, Codec
from ccgr_data.store.format.frame_shapes import FrameShapes, frame_shape_of
from ccgr_data.store.format.index import Rows, decode_frame_shapes, decode_index
from ccgr_data.store.format.limits import MAX_METADATA_BYTES
from ccgr_data.store.format.manifest import MANIFEST, Contents, Manifest, parse_manifest
from ccgr_data.store.format.members import Member, Picks, content_checksum, decode_clip, is_video
from ccgr_data.store.format.packed import Packed
from ccgr_data.store.format.video import decode_video
from ccgr_data.store.io.cache import Cache
from ccgr_data.store.io.location import Location
from ccgr_data.store.io.ranges import Span
from ccgr_data.store.io.reader import Reader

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

    def __init__(self, location: Location, cache: Cache | None = None) -> None:
        self.location = location
        self.reader = Reader(location, cache)
        data = self.reader.read_small(MANIFEST, MAX_METADATA_BYTES + 1)
        if data is None:
            raise NoStoreError(
                f"There is no store at {location}. Make one from your copy of CCGR:\n"
                f"    ccgr ingest DOWNLOAD --to {location}\n"
                "or name another root, or set $CCGR_ROOT. demo:// has synthetic walkers to try."
            )
        self.manifest: Manifest = parse_manifest(data, f"{location}/{MANIFEST}")
        #: The stored modalities, built-in and derived.
        self.modalities: dict[str, Modality] = {
            name: Derived(name, contents.derived) if contents.derived else MODALITIES[name]
            for name, contents in self.manifest.modalities.items()
        }
        self.shards = {
            modality: {shard.subject: shard for shard in contents.shards}
            for modality, contents in self.manifest.modalities.items()
        }

    @property
    def synthetic(self) -> bool:
        return self.manifest.origin == "synthetic"

    @cached_property
    def mini(self) -> bool:
        """Whether this is CCGR-Mini, by the manifest or, if that does not say, by the keys."""
        recorded = self.manifest.mini
        return looks_like_mini(self.codes()) if recorded is None else recorded

    def contents(self, modality: str) -> Contents:
        if modality in self.manifest.unknown:
            raise UsageError(
                f"This release cannot read {modality} as {self.location} has it. Upgrade ccgr-data."
            )
        if modality not in self.manifest.modalities:
            present = ", ".join(self.manifest.modalities)
            raise UsageError(f"{self.location} has no {modality}. It has: {present}.")
        return self.manifest.modalities[modality]

    def codec(self, modality: str) -> Codec:
        return CODECS[self.contents(modality).codec]

    def rows(self, modality: str) -> Rows:
        """Read a modality's index."""
        data, where = self._index(modality)
        return decode_index(data, self.contents(modality), where)

    def recorded_frame_shapes(self, modality: str) -> FrameShapes | None:
        """Those of all of a modality's rows. None if its index was begun in format 1."""
        data, where = self._index(modality)
        return decode_frame_shapes(data, self.contents(modality).sequences, where)

    def frame_shapes(self, modality: str, rows: Rows) -> dict[Shape, Codes]:
        """The codes among `rows` that have each shape of stored frame, the commonest first.

        Format 1 does not record the shapes, so there every one of the members is read.
        """
        if recorded := self.recorded_frame_shapes(modality):
            shapes = recorded.take(np.searchsorted(self.rows(modality)["code"], rows["code"]))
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
        present = np.zeros(CELLS * (max(map(max, self.shards.values())) + 1), np.bool_)
        for modality in self.shards.keys() - COMPANIONS.keys() or self.shards:
            present[self.rows(modality)["code"]] = True
        return np.flatnonzero(present).astype(np.int32)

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

        `out` and `ratios` are used only for a video, as `decode_video` describes.
        """
        declared = self.modalities[modality]
        with self.naming(modality, code):
            if declared.may_be_video and is_video(member):
                numbers = range(frames) if picks is None else picks.tolist()
                return decode_video(member, numbers, fit, frames=frames, out=out, ratios=ratios)
            clip = decode_clip(declared, member, self.codec(modality), frames, picks)
        return declared.resize(clip, fit) if fit else clip

    def spans(self, modality: str, rows: Rows) -> list[Span]:
        """Where the rows' members are."""
        shards = self.shards[modality]
        columns = (rows[name].tolist() for name in ("offset", "size", "checksum", "code"))
        files = map(shards.__getitem__, (rows["code"] // CELLS).tolist())
        return list(map(Span._make, zip(files, *columns, strict=True)))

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
            shard = self.shards[modality][code // CELLS].path
            raise DataError(f"{format_key(code)} in {self.location}/{shard} {error}.") from None
