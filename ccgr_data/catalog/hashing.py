"""Moved."""

from ccgr_data._runtime.hashing import Hashes, mix

__all__ = ["Hashes", "mix"]
