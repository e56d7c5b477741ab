"""Adding a modality to a store, from a user's function."""

from ccgr_data.derive.api import derive, remove_derived

__all__ = ["derive", "remove_derived"]
