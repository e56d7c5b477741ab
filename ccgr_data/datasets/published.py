"""Published scores, which reports show beside a run's when the two can be compared."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

MODEL_ZOO = "OpenGait's model zoo"


class Published(NamedTuple):
    """One source's scores in percent, of models that trained on the dataset itself."""

    source: str
    #: The figure and the probe set of each column. A lone probe set has an empty name.
    columns: tuple[tuple[str, str], ...]
    #: By model and modality.
    rows: Mapping[tuple[str, str], tuple[float, ...]]
    note: str = ""


def figures(*names: str) -> tuple[tuple[str, str], ...]:
    """The columns of a protocol that has one probe set."""
    return tuple((name, "") for name in names)


def rank1_of(probe_sets: Iterable[str]) -> tuple[tuple[str, str], ...]:
    return tuple(("rank1", name) for name in probe_sets)
