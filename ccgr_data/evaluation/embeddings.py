"""Reading embeddings: our .npz, anyone's .npz, and the folder that the authors' code writes."""

import zipfile
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from ccgr_data._runtime.devices import Device
from ccgr_data._runtime.files import AnyPath, user_path
from ccgr_data.catalog import Person
from ccgr_data.errors import CCGRError, DataError, UsageError
from ccgr_data.evaluation.inputs import as_texts
from ccgr_data.evaluation.npz import map_member
from ccgr_data.evaluation.provenance import Provenance
from ccgr_data.evaluation.report.report import GridReport, RetrievalReport
from ccgr_data.evaluation.scoring import evaluate

FORMAT_VERSION = 2
#: The embeddings in a run's folder.
EMBEDDINGS = "embeddings.npz"
PEOPLE = TypeAdapter(dict[int, Person])
_LABELS = ("subject", "walk", "view")
# How each optional member of an .npz is read.
_OPTIONAL: dict[str, Callable[[NDArray[Any]], Any]] = {
    "gallery": as_texts,
    "flatten": bool,
    "one_probe": bool,
    "synthetic": bool,
    "metric": lambda text: as_texts(text)[0],
    "provenance": lambda text: Provenance.model_validate_json(text.item()),
    "people": lambda text: PEOPLE.validate_json(text.item()),
}


@dataclass(frozen=True, eq=False)
class Embeddings:
    """What an embeddings file holds: the rows, their keys, and how to score them."""

    embeddings: NDArray[Any] = field(repr=False)
    keys: list[str] = field(repr=False)
    gallery: list[str] | None = field(default=None, repr=False)
    flatten: bool = False
    one_probe: bool = False
    synthetic: bool = False
    metric: str = "euclidean"
    provenance: Provenance | None = field(default=None, repr=False)
    people: Mapping[int, Person] = field(default_factory=dict, repr=False)

    def evaluate(self, protocol: str | None = None, **options: Any) -> GridReport | RetrievalReport:
        """`evaluate` with the file's settings, unless `options` gives one that is not None."""
        given = {name: value for name, value in options.items() if value is not None}
        names = ("metric", "flatten", "synthetic", "provenance", "people")
        settings = {name: getattr(self, name) for name in names}
        if "gallery" not in given and not given.get("one_probe"):
            settings |= {"gallery": self.gallery, "one_probe": self.one_probe}
        return evaluate(self.embeddings, self.keys, protocol, **settings | given)


def load_embeddings(path: AnyPath) -> Embeddings:
    """Open an .npz, a run, or a folder of 1.npy to 4.npy. The embeddings are mapped, not held."""
    path = user_path(path)
    if (path / EMBEDDINGS).is_file():
        path = path / EMBEDDINGS
    if not path.exists():
        raise UsageError(f"There are no embeddings at {path}. Make them with: ccgr embed RUN")
    try:
        return _load_folder(path) if path.is_dir() else _load_npz(path)
    except CCGRError:
        raise
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "pickle" in str(error):
            raise DataError(
                f"{path} is damaged or holds pickled objects, which are never loaded ({error}). "
                "Save embeddings as numbers, and names as np.array(names, dtype=str)."
            ) from None
        raise DataError(
            f"{path} is not a whole .npz file or a folder of 1.npy to 4.npy: {error}."
        ) from None


def score_run(folder: AnyPath, device: Device = None) -> GridReport | RetrievalReport:
    """A run's own scores: the saved ones if they are current, or else new ones, which it saves."""
    report = load_embeddings(folder).evaluate(device=device)
    report.save(folder)
    return report


def _load_folder(folder: Path) -> Embeddings:
    paths = [folder / f"{number}.npy" for number in (1, 2, 3, 4)]
    if absent := [path.name for path in paths if not path.is_file()]:
        raise UsageError(
            f"A folder of embeddings holds {EMBEDDINGS}, or 1.npy to 4.npy (embeddings, subjects, "
            f"walks, views), but {folder} lacks {', '.join(absent)}. Name an .npz file, or embed "
            f"a run with: ccgr embed RUN --out RUN/{EMBEDDINGS}"
        )
    labels = {name: np.load(path) for name, path in zip(_LABELS, paths[1:], strict=True)}
    return Embeddings(np.load(paths[0], mmap_mode="r"), _join(labels))


def _load_npz(path: Path) -> Embeddings:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
        names = set(arrays.files)
        if (
            "format_version" in names
            and (version := int(arrays["format_version"])) > FORMAT_VERSION
        ):
            raise DataError(
                f"{path} has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade ccgr-data."
            )
        if "embeddings" not in names or not ("keys" in names or names >= set(_LABELS)):
            raise DataError(
                "An embeddings file holds `embeddings`, and either `keys` or `subject`, `walk` and "
                f"`view`; {path} holds {sorted(names)}."
            )
        keys = as_texts(arrays["keys"]) if "keys" in names else _join(arrays)
        optional = {name: read(arrays[name]) for name, read in _OPTIONAL.items() if name in names}
        return Embeddings(map_member(path, "embeddings"), keys, **optional)


def _join(labels: Mapping[str, NDArray[Any]]) -> list[str]:
    columns = [as_texts(labels[name].ravel()) for name in _LABELS]
    if len(set(lengths := [len(column) for column in columns])) > 1:
        raise DataError(
            f"Each row needs a subject, a walk and a view, but their lengths differ: {lengths}."
        )
    return ["/".join(names) for names in zip(*columns, strict=True)]
