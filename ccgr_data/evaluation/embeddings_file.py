"""Embeddings files: our .npz, anyone's .npz, and the folder that the authors' code writes."""

import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike, NDArray
from pydantic import TypeAdapter

from ccgr_data._runtime.devices import Device
from ccgr_data._runtime.files import AnyPath, atomic_write, user_path
from ccgr_data._runtime.names import Record, choose
from ccgr_data.catalog import Person
from ccgr_data.datasets import DatasetInfo, Partition, Protocol, dataset_named
from ccgr_data.errors import CCGRError, DataError, UsageError
from ccgr_data.evaluation import npz
from ccgr_data.evaluation.distances import METRICS
from ccgr_data.evaluation.keys import as_texts, number_keys
from ccgr_data.evaluation.protocols import AnyProtocol, is_ccgr
from ccgr_data.evaluation.provenance import CCGR, Provenance
from ccgr_data.evaluation.report.files import EMBEDDINGS, check_current
from ccgr_data.evaluation.report.upgrade import FORMAT_VERSION, split_synthetic
from ccgr_data.evaluation.report.views import AnyReport, load_report
from ccgr_data.evaluation.scoring import evaluate
from ccgr_data.evaluation.test_set import TestSet

EmbeddingBlock = ArrayLike | torch.Tensor

_PEOPLE = TypeAdapter(dict[int, Person])
_LABELS = ("subject", "walk", "view")


class _SavedDataset(Record):
    """What scoring needs of a `DatasetInfo`."""

    name: str
    protocol: Protocol | None
    partition: Partition

    def info(self) -> DatasetInfo:
        return replace(dataset_named(self.name), protocol=self.protocol, partition=self.partition)


# How each optional member of an .npz is read.
_OPTIONAL: dict[str, Callable[[NDArray[Any]], Any]] = {
    "dataset": lambda text: _SavedDataset.model_validate_json(text.item()).info(),
    "gallery": as_texts,
    "flatten": bool,
    "one_probe": bool,
    "synthetic": bool,
    "metric": lambda text: as_texts(text)[0],
    "provenance": lambda text: Provenance.model_validate_json(text.item()),
    "people": lambda text: _PEOPLE.validate_json(text.item()),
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
    dataset: DatasetInfo | None = None

    def evaluate(self, protocol: AnyProtocol | None = None, **options: Any) -> AnyReport:
        """`evaluate` with the file's settings, unless `options` gives one that is not None."""
        given = {name: value for name, value in options.items() if value is not None}
        names = ("metric", "flatten", "synthetic", "provenance", "people", "dataset")
        settings = {name: getattr(self, name) for name in names}
        if not given.keys() & {"gallery", "partition"} and not given.get("one_probe"):
            settings |= {"gallery": self.gallery, "one_probe": self.one_probe}
        return evaluate(self.embeddings, self.keys, protocol, **settings | given)


def load_embeddings(path: AnyPath) -> Embeddings:
    """Open an .npz, a run, or a folder of 1.npy to 4.npy. The embeddings are memory-mapped.

    A run's embeddings are refused if the run has changed since they were made.
    """
    path = given = user_path(path)
    if (path / EMBEDDINGS).is_file():
        path = path / EMBEDDINGS
    if not path.exists():
        raise UsageError(f"There are no embeddings at {path}. Make them with: ccgr embed RUN")
    try:
        stored = _load_folder(path) if path.is_dir() else _load_npz(path)
    except CCGRError:
        raise
    except Exception as error:  # zipfile and NumPy raise a dozen kinds for damaged headers
        if "pickle" in str(error):
            raise DataError(
                f"{path} is damaged or holds pickled objects, which are never loaded ({error}). "
                "Save embeddings as numbers, and names as np.array(names, dtype=str)."
            ) from None
        raise DataError(
            f"{path} is not a whole .npz file or a folder of 1.npy to 4.npy: {error}."
        ) from None
    check_current(given, stored.provenance, "embeddings")
    return stored


def score_run(folder: AnyPath, device: Device = None) -> AnyReport:
    """A run's own scores: those of its embeddings, with no filters or other options.

    The saved report is returned if it is that one. Otherwise this rank scores and saves it.
    """
    try:
        report: AnyReport | None = load_report(folder)
    except CCGRError:
        report = None
    try:
        stored = load_embeddings(folder)
        if not (report and _is_default_report(report, stored)):
            report = stored.evaluate(device=device)
            report.save(folder)
    except UsageError:  # the embeddings were deleted, or they need --partition
        if not report or report.filters:
            raise
    return report


def _is_default_report(report: AnyReport, stored: Embeddings) -> bool:
    names = ("dataset", "gallery", "one_probe", "provenance")
    test_set = TestSet(stored.keys, **{name: getattr(stored, name) for name in names})
    found = report.protocol, report.test_set, report.metric, report.flatten, report.provenance
    how = stored.metric, stored.flatten, stored.provenance
    return found == (test_set.protocol.name, test_set.digest(), *how) and not report.filters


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
    with npz.open_archive(path) as archive:
        names = {name.removesuffix(".npy") for name in archive.namelist()}
        wanted = names & {"format_version", "keys", *_LABELS, *_OPTIONAL}
        arrays = {name: npz.read_member(archive, name) for name in wanted}
        if (version := int(arrays.get("format_version", 0))) > FORMAT_VERSION:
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
        if version < 4:
            optional |= split_synthetic(
                optional.get("synthetic", False), optional.get("provenance")
            )
        return Embeddings(npz.map_member(path, archive, "embeddings"), keys, **optional)


def _join(labels: Mapping[str, NDArray[Any]]) -> list[str]:
    columns = [as_texts(labels[name].ravel()) for name in _LABELS]
    if len(set(lengths := [len(column) for column in columns])) > 1:
        raise DataError(
            f"Each row needs a subject, a walk and a view, but their lengths differ: {lengths}."
        )
    return ["/".join(names) for names in zip(*columns, strict=True)]


def write_embeddings(
    path: AnyPath,
    batches: Iterable[tuple[Sequence[str], EmbeddingBlock]],
    count: int,
    shape: Sequence[int] | None = None,
    dtype: DTypeLike = np.float32,
    *,
    dataset: DatasetInfo | None = None,
    metric: str = "euclidean",
    flatten: bool = False,
    gallery: Iterable[str] | None = None,
    one_probe: bool = False,
    synthetic: bool = False,
    provenance: Provenance | None = None,
    people: Mapping[int, Person] | None = None,
) -> None:
    """Write an .npz that `ccgr evaluate` scores with no flags. It appears whole or not at all.

        write_embeddings("test.npz", ((batch["key"], model(batch)) for batch in batches), count)

    `batches` yields keys and their embeddings, `count` in all; one block is held at a time.
    `shape` is that of one embedding, by default the first block's. Keys are CCGR's, unless
    `dataset` or `provenance.dataset` is another. The other options are those of `evaluate`.
    """
    stored = np.dtype(dtype)
    if stored.kind not in "fiu":
        raise UsageError(f"Embeddings are saved as real numbers, such as float32; got {stored}.")
    small: dict[str, ArrayLike] = {
        "format_version": FORMAT_VERSION,
        "metric": choose("metric", metric, METRICS),
        "flatten": bool(flatten),
        "one_probe": bool(one_probe),
        "synthetic": bool(synthetic),
    }
    if dataset is not None:
        saved = {name: getattr(dataset, name) for name in _SavedDataset.model_fields}
        small["dataset"] = _SavedDataset(**saved).model_dump_json()
    if gallery is not None:
        small["gallery"] = as_texts(gallery)
    if provenance is not None:
        small["provenance"] = provenance.model_dump_json()
    if people:
        small["people"] = _PEOPLE.dump_json(_PEOPLE.validate_python(people)).decode()

    pairs = ((as_texts(keys), _as_numpy(block)) for keys, block in batches)
    if (first := next(pairs, None)) is None:
        raise DataError(f"There are no embeddings to save in {path}.")
    whole = (int(count), *map(int, first[1].shape[1:] if shape is None else shape))
    every_key: list[str] = []

    def blocks() -> Iterator[NDArray[Any]]:
        for keys, block in chain([first], pairs):
            _check_block(keys, block, whole, stored)
            every_key.extend(keys)
            yield block

    with atomic_write(user_path(path)) as file, zipfile.ZipFile(file, "w") as archive:
        npz.write_member(archive, "embeddings", blocks(), whole, stored)
        if len(every_key) != count:
            raise DataError(f"The file should hold {count:,} embeddings; got {len(every_key):,}.")
        _check_keys(every_key, dataset, provenance)
        for name, value in (small | {"keys": every_key}).items():
            array = np.asarray(value)
            npz.write_member(archive, name, [array], array.shape, array.dtype)


def save_embeddings(
    path: AnyPath,
    blocks: Iterable[EmbeddingBlock],
    keys: Sequence[str],
    shape: Sequence[int] | None = None,
    dtype: DTypeLike = np.float32,
    **options: Any,
) -> None:
    """`write_embeddings` for blocks of consecutive rows in the order of `keys`.

    save_embeddings("test.npz", [embeddings], keys, metric="cosine")
    """
    texts = as_texts(keys)
    # Now, since the blocks may take an hour.
    _check_keys(texts, options.get("dataset"), options.get("provenance"))

    def batches() -> Iterator[tuple[list[str], EmbeddingBlock]]:
        start = 0
        for block in map(_as_numpy, blocks):
            stop = start + len(np.atleast_1d(block))
            yield texts[start:stop], block
            start = stop

    write_embeddings(path, batches(), len(texts), shape, dtype, **options)


def _check_keys(keys: list[str], dataset: DatasetInfo | None, origin: Provenance | None) -> None:
    number_keys(keys, ccgr=is_ccgr(dataset.name if dataset else origin.dataset if origin else CCGR))


def _as_numpy(block: EmbeddingBlock) -> NDArray[Any]:
    if not isinstance(block, torch.Tensor):
        return np.asarray(block)
    return (block.float() if block.dtype == torch.bfloat16 else block).numpy(force=True)


def _check_block(
    keys: list[str], block: NDArray[Any], whole: tuple[int, ...], dtype: np.dtype[Any]
) -> None:
    if block.ndim < 2 or block.shape[1:] != whole[1:] or 0 in whole:
        raise DataError(f"Each block holds rows of the array {whole}; got {block.shape}.")
    if block.dtype.kind not in "fiub":
        raise DataError(f"Embeddings are real numbers; got {block.dtype}.")
    if len(keys) != len(block):
        raise DataError(f"Each embedding needs one key; got {len(block):,} for {len(keys):,} keys.")
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    axes = tuple(range(1, block.ndim))
    least, most = block.min(axes).astype(float), block.max(axes).astype(float)
    if len(bad := np.flatnonzero(~((least >= limits.min) & (most <= limits.max)))):
        raise DataError(
            f"Embeddings must be finite and fit in {dtype}, but that of {keys[bad[0]]} runs from "
            f"{least[bad[0]]:g} to {most[bad[0]]:g}. Look for a diverged run or an overflow in "
            "half precision, or save with a wider dtype."
        )
