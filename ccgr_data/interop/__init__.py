"""Other tools, and other datasets' folders."""

from typing import TYPE_CHECKING

from ccgr_data._runtime.lazy import lazy_names

if TYPE_CHECKING:
    from ccgr_data.interop.folder import SequenceFolder
    from ccgr_data.interop.walks import prepare_walk

__all__ = ["SequenceFolder", "prepare_walk"]

__getattr__ = lazy_names(__name__, {"SequenceFolder": ".folder", "prepare_walk": ".walks"})
