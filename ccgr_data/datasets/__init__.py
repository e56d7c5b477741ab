"""The known datasets, one to a file. Any other name is a user's own dataset."""

import re

from ccgr_data._runtime.files import AnyPath
from ccgr_data._runtime.names import choose
from ccgr_data.datasets.casia_b import CASIA_B, CASIA_B_STAR
from ccgr_data.datasets.ccgr import CCGR, CCGR_MINI
from ccgr_data.datasets.ccpg import CCPG
from ccgr_data.datasets.gait3d import GAIT3D
from ccgr_data.datasets.grew import GREW
from ccgr_data.datasets.info import DatasetInfo
from ccgr_data.datasets.ou_mvlp import OU_MVLP
from ccgr_data.datasets.partition import Partition, read_partition
from ccgr_data.datasets.protocol import CCGR_PROTOCOLS, Protocol, read_protocol
from ccgr_data.datasets.sustech1k import SUSTECH1K
from ccgr_data.errors import UsageError

__all__ = [
    "DATASETS",
    "PROTOCOLS",
    "DatasetInfo",
    "Partition",
    "Protocol",
    "dataset_named",
    "find_protocol",
    "read_partition",
]

_KNOWN = (CCGR, CCGR_MINI, CASIA_B, CASIA_B_STAR, CCPG, SUSTECH1K, GAIT3D, OU_MVLP, GREW)
DATASETS = {dataset.name: dataset for dataset in _KNOWN}
PROTOCOLS = {dataset.protocol.name: dataset.protocol for dataset in _KNOWN if dataset.protocol}


def dataset_named(given: str) -> DatasetInfo:
    """A known dataset, in any letter case and with or without its hyphen, or else a user's own."""
    name = str(given).strip()
    if not (0 < len(name) <= 64 and name.isprintable()) or re.search("[/:]", name):
        raise UsageError(f"A dataset's name has 1 to 64 characters, and no / or :; got {given!r}.")
    letters = re.sub("[-_ ]", "", name.lower())
    known = (dataset for dataset in _KNOWN if dataset.name.replace("-", "") == letters)
    return next(known, None) or DatasetInfo(name=name, title=name)


def find_protocol(given: str | Protocol | AnyPath) -> str | Protocol:
    """From a name or a JSON file to the name of one of CCGR's protocols, or another's data."""
    if isinstance(given, Protocol):
        return given
    if str(given).lower().endswith(".json"):
        return read_protocol(given)
    name = choose("protocol", given, [*CCGR_PROTOCOLS, *PROTOCOLS])
    return PROTOCOLS.get(name, name)
