"""Filling the cache with a selection ahead of time."""

from collections.abc import Iterator, Mapping
from contextlib import closing

from rich.filesize import decimal

from ccgr_data._runtime.progress import progress
from ccgr_data._runtime.threads import read_ahead
from ccgr_data.errors import UsageError
from ccgr_data.store.fetch import Fetcher
from ccgr_data.store.format.index import Rows
from ccgr_data.store.io.ranges import merge
from ccgr_data.store.store import Store

_AT_ONCE = 16


def download(store: Store, selected: Mapping[str, Rows]) -> None:
    """Read rows, given in code order, in the largest ranges, so that the cache has them."""
    if store.location.folder:
        return
    if (cache := store.reader.cache) is None:
        raise UsageError("download() fills the cache, but this dataset has cache=False.")
    size = sum(int(rows["size"].sum()) for rows in selected.values())
    if size > (cap := cache.cap(cache.used())):
        raise UsageError(
            f"The selection is {decimal(size)}, but the cache is capped at {decimal(cap)}. "
            "Raise cache_size, or give cache= a folder on a larger disk."
        )
    refusals = cache.refusals
    with progress("Downloading", size) as advance:
        for modality, rows in selected.items():
            read, parts = Fetcher(store, modality).members, _requests(store, modality, rows)
            with closing(read_ahead(read, parts, _AT_ONCE, _AT_ONCE)) as results:
                for members in results:
                    if cache.refusals > refusals:
                        raise UsageError(
                            f"The cache in {cache.folder} is full or read-only. Free it with "
                            "`ccgr cache --clear`, raise cache_size, or give cache= another folder."
                        )
                    advance(sum(map(len, members)))


def _requests(store: Store, modality: str, rows: Rows) -> Iterator[Rows]:
    """The rows, in parts that each take one request."""
    for shard_rows in store.by_shard(rows).values():
        for part in merge(store.spans(modality, shard_rows), range(len(shard_rows))):
            yield shard_rows[part.spans]
