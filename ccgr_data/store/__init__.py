"""The store: WebDataset shards, an index of byte ranges, and a manifest. No torch."""

from ccgr_data.store.io.cache import Cache
from ccgr_data.store.io.location import Location
from ccgr_data.store.store import NoStoreError, Store

__all__ = ["Cache", "Location", "NoStoreError", "Store"]
