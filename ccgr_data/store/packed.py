"""Moved."""

from ccgr_data.store.format.packed import Packed  # noqa: F401  MOVED
