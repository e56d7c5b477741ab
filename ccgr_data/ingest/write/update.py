"""One change to a store, by any number of ranks: lock it, repair it, build shards, commit.

Files, other stores and users' functions each give jobs, and this is the one writer that runs them.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ccgr_data._runtime.ranks import Rank
from ccgr_data._runtime.threads import read_ahead
from ccgr_data.errors import LostError, UsageError
from ccgr_data.ingest.ccgr.paths import packed_codes
from ccgr_data.ingest.write.builder import Builder, Outcome, ShardJob
from ccgr_data.ingest.write.commit import (
    commit,
    current_manifest,
    existing_store,
    remove_all,
    taken_over,
    write_index,
)
from ccgr_data.ingest.write.lock import locked
from ccgr_data.ingest.write.receipts import read_receipts, receipt_path
from ccgr_data.ingest.write.repair import read_shard, repair, without_shards
from ccgr_data.keys import Codes, places_by_value
from ccgr_data.modalities import MODALITIES, Modality
from ccgr_data.modalities.derived import Derived
from ccgr_data.store import Location, Store
from ccgr_data.store.format.codecs import Codec
from ccgr_data.store.format.index import codes_of
from ccgr_data.store.format.manifest import Contents, Manifest, Names, Shard, SkippedFile
from ccgr_data.store.layout import keys_of, shard_numbers_of


@contextmanager
def updating(location: Location, rank: Rank) -> Iterator["Update"]:
    """Every rank must enter this. No rank leaves it before rank 0 has committed."""
    with ExitStack() as stack:
        lost = []
        if rank.rank == 0:
            location = stack.enter_context(locked(location))
            lost = repair(location)
        lost = rank.gather(lost)[0]  # and no rank writes before the root is locked
        update = Update(location, rank, lost)
        try:
            yield update
        except LostError:  # a writer that took over deletes the files that it has replaced
            if current_manifest(location) != update.old:
                raise taken_over(location) from None
            raise
        rank.gather(None)


class Update:
    """A locked root, and the store that it held when the change began."""

    def __init__(self, location: Location, rank: Rank, lost: list[SkippedFile]) -> None:
        self.location, self.rank = location, rank
        self.store = existing_store(location)
        self.old = self.store.manifest if self.store else None
        #: Sequences that the repair found missing from their shards.
        self.lost = lost
        self.use_names(self.old.names if self.old else None)

    def use_names(self, names: Names | None) -> None:
        """Give all codes, those of `store` too, by the names that the new manifest will have."""
        self.names, self.keys, self._shard_numbers = names, keys_of(names), shard_numbers_of(names)
        if self.old and names != self.old.names:
            self.store = Store(self.location, manifest=self.old.model_copy(update={"names": names}))

    def shares(self, codes: Codes) -> dict[int, NDArray[np.intp]]:
        """For each of this rank's shards, the positions of the `codes` that go in it."""
        places = places_by_value(self._shard_numbers[codes // self.keys.cells])
        rank, ranks = self.rank
        return {number: some for number, some in places.items() if number % ranks == rank}

    def builder(self, codec: Codec, *, replace: bool) -> Builder:
        return Builder(self.location, self.store, self.keys, codec, replace)

    def build(
        self,
        builder: Builder,
        jobs: Iterable[ShardJob],
        threads: int,
        advance: Callable[[int], None],
    ) -> list[Outcome]:
        """Run this rank's jobs, on this thread if `threads` is 0. Returns all ranks' outcomes."""

        def run(job: ShardJob) -> Outcome:
            if outcome := builder.finished(job):
                advance(job.size)
            return outcome or builder.build(job)

        built = list(read_ahead(run, jobs, threads, 4 * threads) if threads else map(run, jobs))
        return [outcome for share in self.rank.gather(built) for outcome in share]

    def commit(
        self,
        modalities: Mapping[str, Modality],
        codec: Codec,
        outcomes: Sequence[Outcome],
        *,
        gaps: Sequence[SkippedFile] = (),
        stretched: Set[str] = frozenset(),
        **facts: Any,
    ) -> None:
        """Publish the new shards of `modalities`. `facts` are fields of the manifest."""
        if self.rank.rank != 0:
            return
        modalities = {**(self.store.modalities if self.store else {}), **modalities}
        entries, old_gaps = {}, list(self.old.gaps if self.old else ())
        for name in (n for n in [*MODALITIES, *sorted(modalities)] if n in modalities):
            if name in entries:
                continue
            changes = [o for o in outcomes if o.modality == name and (o.shard or o.is_empty)]
            tables = self._tables(modalities[name], codec, [o.shard for o in changes if o.shard])
            if contents := self._contents(modalities[name], codec, changes, tables):
                flag = {"stretched": contents.stretched or name in stretched}
                entries[name] = contents.model_copy(update=flag)
            elif changes:
                old_gaps = [gap for gap in old_gaps if gap.modality != name]
            if tables and old_gaps:
                codes = np.sort(codes_of(pa.concat_tables(tables), self.keys))
                old_gaps = [gap for gap in old_gaps if not self.fills(gap, name, codes)]
        distinct = {(gap.source, gap.modality): gap for gap in (*old_gaps, *gaps)}
        facts |= {"modalities": entries, "names": self.names}
        facts["gaps"] = sorted(distinct.values(), key=lambda gap: gap.source)
        commit(self.location, self.old, Manifest.model_validate({**dict(self.old or {}), **facts}))

    def fills(self, gap: SkippedFile, modality: str, codes: Codes) -> bool:
        """Whether these sorted codes of `modality` hold what the gap stood for."""
        missing = range(0) if self.names or gap.key else packed_codes(gap.source.split("/"))
        with suppress(UsageError):  # the store may still lack its names
            missing = self.keys.under(gap.key) if gap.key else missing
        first, stop = codes.searchsorted(np.array([missing.start, missing.stop], codes.dtype))
        return gap.modality in (None, modality) and bool(first < stop)

    def _contents(
        self, modality: Modality, codec: Codec, changes: Sequence[Outcome], tables: list[pa.Table]
    ) -> Contents | None:
        """The modality's new entry in the manifest. None if it has no shards."""
        name, store = modality.name, self.store
        old = store.manifest.modalities.get(name) if store else None
        derived = modality.description if isinstance(modality, Derived) else None
        if not changes:
            return old and old.model_copy(update={"derived": derived})
        # Without its receipt, no run can resume from a dropped shard while that is being deleted.
        remove_all(self.location, (receipt_path(name, o.number) for o in changes if o.is_empty))
        by_number: dict[int, Shard | None] = {s.number: s for s in (old.shards if old else ())}
        by_number |= {outcome.number: outcome.shard for outcome in changes}
        if not (shards := tuple(filter(None, map(by_number.get, sorted(by_number))))):
            return None
        if store and old:
            tables = [without_shards(store, name, [o.number for o in changes]), *tables]
        index = write_index(self.location, self.keys, name, tables, old.index if old else None)
        stretched = bool(old and old.stretched)
        return Contents(
            codec=codec.name, derived=derived, stretched=stretched, index=index, shards=shards
        )

    def _tables(self, modality: Modality, codec: Codec, shards: Sequence[Shard]) -> list[pa.Table]:
        """New shards' parts of the index."""
        tables = []
        receipts = read_receipts(self.location, modality.name, [shard.number for shard in shards])
        for shard, receipt in zip(shards, receipts, strict=True):
            # A suspended run's late write may have replaced the receipt.
            indexed = receipt and receipt.indexed(shard)
            indexed = indexed or read_shard(self.location, self.keys, modality, codec, shard)
            if indexed is None:
                raise LostError(
                    f"The new shard {shard.path} is not in {self.location}. "
                    "Do all ranks see the same folder?"
                )
            tables.append(indexed.table)
        return tables
