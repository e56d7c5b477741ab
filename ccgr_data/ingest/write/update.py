"""One change to a store, by any number of ranks: lock it, repair it, build shards, commit."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from ccgr_data._runtime.progress import stderr
from ccgr_data._runtime.ranks import Rank
from ccgr_data.catalog.keys import Codes, parse_key
from ccgr_data.errors import LostError
from ccgr_data.ingest.paths import packed_codes
from ccgr_data.ingest.write.commit import (
    commit,
    current_manifest,
    existing_store,
    remove_all,
    stored_shards,
    taken_over,
    write_index,
)
from ccgr_data.ingest.write.lock import locked
from ccgr_data.ingest.write.receipts import IndexedShard, read_receipts, receipt_path
from ccgr_data.ingest.write.repair import read_shard, repair
from ccgr_data.ingest.write.shards import Builder, Outcome, ShardJob
from ccgr_data.modalities import MODALITIES, Modality
from ccgr_data.modalities.derived import Derived
from ccgr_data.store import Location, Store
from ccgr_data.store.format.codecs import Codec
from ccgr_data.store.format.manifest import Contents, Gap, Manifest, Shard


@contextmanager
def updating(location: Location, rank: Rank) -> Iterator["Update"]:
    """Every rank must enter this. No rank leaves it before rank 0 has committed."""
    with ExitStack() as stack:
        lost = []
        if rank.rank == 0:
            location = stack.enter_context(locked(location))
            lost = repair(location)
        lost = rank.gather(lost)[0]  # and no rank writes before the root is locked
        update = Update(location, lost)
        try:
            yield update
        except LostError:  # a writer that took over deletes the files that it has replaced
            if current_manifest(location) != (update.store and update.store.manifest):
                raise taken_over(location) from None
            raise
        rank.gather(None)


class Update:
    """A locked root, and the store that it held when the change began."""

    def __init__(self, location: Location, lost: list[Gap]) -> None:
        self.location = location
        self.store = existing_store(location)
        #: Sequences that the repair found missing from their shards.
        self.lost = lost

    def commit(
        self,
        modalities: Mapping[str, Modality],
        codec: Codec,
        outcomes: Sequence[Outcome],
        *,
        dropped: Mapping[str, Set[int]] | None = None,
        gaps: Sequence[Gap] = (),
        **facts: Any,
    ) -> None:
        """Publish the new shards of `modalities`, without the shards of the `dropped` subjects.

        `facts` are fields of the manifest, such as `people`. Only rank 0 may call this.
        """
        store, dropped = self.store, dict(dropped or {})
        old = store.manifest if store else None
        if store:
            modalities = {**store.modalities, **modalities}
            outcomes = [*outcomes, *self._drop_outdated(store, codec, outcomes, dropped)]
        entries, old_gaps = {}, list(old.gaps if old else ())
        for name in [*MODALITIES, *sorted(modalities.keys() - MODALITIES.keys())]:
            if (modality := modalities.get(name)) is None:
                continue
            new = [o.shard for o in outcomes if o.shard and o.modality == name]
            added = self._indexed(modality, codec, new)
            if contents := self._contents(modality, codec, added, dropped.get(name, set())):
                entries[name] = contents
            elif name in dropped:
                old_gaps = [gap for gap in old_gaps if gap.modality != name]
            if added:
                codes = np.concatenate([added[subject].rows["code"] for subject in sorted(added)])
                old_gaps = [gap for gap in old_gaps if not is_filled(gap, name, codes)]
        distinct = {(gap.source, gap.modality): gap for gap in (*old_gaps, *gaps)}
        fields = {"modalities": entries, "gaps": sorted(distinct.values(), key=lambda g: g.source)}
        commit(self.location, old, Manifest.model_validate({**dict(old or {}), **facts, **fields}))

    def _contents(
        self, modality: Modality, codec: Codec, added: Mapping[int, IndexedShard], dropped: Set[int]
    ) -> Contents | None:
        """The modality's new entry in the manifest. None if it has no shards."""
        name, store = modality.name, self.store
        old = store.manifest.modalities.get(name) if store else None
        derived = modality.description if isinstance(modality, Derived) else None
        if not added and not dropped:
            return old and old.model_copy(update={"derived": derived})
        # Without its receipt, no run can resume from a dropped shard while that is being deleted.
        remove_all(self.location, (receipt_path(name, subject) for subject in dropped))
        stored = stored_shards(store, name) if store and old else {}
        shards = {s: indexed for s, indexed in stored.items() if s not in dropped} | dict(added)
        if not shards:
            return None
        index, listed = write_index(self.location, name, shards, old.index if old else None)
        return Contents(codec=codec.name, derived=derived, index=index, shards=listed)

    def _indexed(
        self, modality: Modality, codec: Codec, shards: Sequence[Shard]
    ) -> dict[int, IndexedShard]:
        """The index rows of new shards, by subject."""
        found = {}
        receipts = read_receipts(self.location, modality.name, [shard.subject for shard in shards])
        for shard, receipt in zip(shards, receipts, strict=True):
            # A suspended run's late write may have replaced the receipt.
            indexed = receipt and receipt.indexed(shard)
            indexed = indexed or read_shard(self.location, modality, codec, shard)
            if indexed is None:
                raise LostError(
                    f"The new shard {shard.path} is not in {self.location}. "
                    "Do all ranks see the same folder?"
                )
            found[shard.subject] = indexed
        return found

    def _drop_outdated(
        self, store: Store, codec: Codec, outcomes: Sequence[Outcome], dropped: dict[str, Set[int]]
    ) -> Iterator[Outcome]:
        """Rebuild derived shards without the sequences whose inputs were overwritten.

        Shards that are left empty are added to `dropped`.
        """
        outdated: dict[tuple[str, int], set[int]] = {}
        for outcome in outcomes:
            for name in derived_from(store, outcome.modality) if outcome.overwritten else ():
                if outcome.subject in store.shards[name]:
                    outdated.setdefault((name, outcome.subject), set()).update(outcome.overwritten)
        for outcome in outcomes:  # the source brought its own
            outdated.pop((outcome.modality, outcome.subject), None)
        builder, changed = Builder(self.location, store, codec), set()
        for (name, subject), codes in outdated.items():
            if codes.issuperset(builder.stored_rows(name, subject)["code"].tolist()):
                dropped[name] = {*dropped.get(name, ()), subject}
                changed.add(name)
                continue
            outcome = builder.build(
                ShardJob(store.modalities[name], subject, "", 0, _nothing, codes)
            )
            changed |= {name} if outcome.shard else set()
            yield outcome
        for name in sorted(changed):
            stderr.print(
                f"Removed the {name} of the sequences that were overwritten. "
                f"Run `ccgr derive {name}` again to make them from the new data."
            )


def derived_from(store: Store, modality: str) -> set[str]:
    """The modalities that were derived from this one, directly or through others."""
    inputs = {n: c.derived.inputs for n, c in store.manifest.modalities.items() if c.derived}
    found = {modality}
    while more := {n for n in inputs.keys() - found if found.intersection(inputs[n])}:
        found |= more
    return found - {modality}


def is_filled(gap: Gap, modality: str, codes: Codes) -> bool:
    """Whether these sorted codes of `modality` hold what the gap stood for."""
    if gap.key:
        missing = range(code := parse_key(gap.key), code + 1)
    else:
        missing = packed_codes(gap.source.split("/"))
    first, stop = codes.searchsorted(np.array([missing.start, missing.stop], codes.dtype))
    return gap.modality in (None, modality) and bool(first < stop)


def _nothing(left: object) -> Iterable[Any]:
    return ()
