"""Moved."""

from ccgr_data._runtime.names import Record, choose, unknown

__all__ = ["Record", "choose", "unknown"]
