"""Embeddings files: our .npz, anyone's .npz, and the folder that the authors' code writes."""

import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from ccgr_data._runtime.files import atomic_write, user_path
from ccgr_data.errors import CCGRError, DataError, UsageError
from ccgr_data.evaluation.inputs import as_texts, sequence_codes
from ccgr_data.evaluation.npz import map_member, write_member
from ccgr_data.evaluation.protocols import evaluate
from ccgr_data.evaluation.report import GridReport, RetrievalReport

FORMAT_VERSION = 1
_LABELS = ("subject", "walk", "view")
_FLAGS = ("flatten", "one_probe", "synthetic")


@dataclass(frozen=True, eq=False)
class Embeddings:
    """What an embeddings file holds: the rows, their keys, and how to score them."""

    embeddings: NDArray[Any] = field(repr=False)
    keys: list[str] = field(repr=False)
    gallery: list[str] | None = field(default=None, repr=False)
    flatten: bool = False
    one_probe: bool = False
    synthetic: bool = False

    def evaluate(self, protocol: str | None = None, **options: Any) -> GridReport | RetrievalReport:
        """`evaluate` with the file's settings, unless `options` gives one that is not None."""
        given = {name: value for name, value in options.items() if value is not None}
        settings: dict[str, Any] = {"flatten": self.flatten, "synthetic": self.synthetic}
        if "gallery" not in given and not given.get("one_probe"):
            settings |= {"gallery": self.gallery, "one_probe": self.one_probe}
        return evaluate(self.embeddings, self.keys, protocol, **settings | given)


def load_embeddings(path: str | os.PathLike[str]) -> Embeddings:
    """Open an .npz, or a folder of 1.npy to 4.npy. The embeddings are mapped, not read."""
    path = user_path(path)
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


def _load_folder(folder: Path) -> Embeddings:
    paths = [folder / f"{number}.npy" for number in (1, 2, 3, 4)]
    if absent := [path.name for path in paths if not path.is_file()]:
        raise UsageError(
            "A folder of embeddings holds 1.npy to 4.npy (embeddings, subjects, walks, views), "
            f"but {folder} lacks {', '.join(absent)}. For an .npz, name the file itself."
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
        return Embeddings(
            map_member(path, "embeddings"),
            keys,
            as_texts(arrays["gallery"]) if "gallery" in names else None,
            **{flag: bool(arrays[flag]) for flag in _FLAGS if flag in names},
        )


def _join(labels: Mapping[str, NDArray[Any]]) -> list[str]:
    columns = [as_texts(labels[name].ravel()) for name in _LABELS]
    if len(set(lengths := [len(column) for column in columns])) > 1:
        raise DataError(
            f"Each row needs a subject, a walk and a view, but their lengths differ: {lengths}."
        )
    return ["/".join(names) for names in zip(*columns, strict=True)]


def save_embeddings(
    path: str | os.PathLike[str],
    blocks: Iterable[Any],
    keys: Sequence[str],
    shape: Sequence[int] | None = None,
    dtype: DTypeLike = np.float32,
    *,
    flatten: bool = False,
    gallery: Iterable[str] | None = None,
    one_probe: bool = False,
    synthetic: bool = False,
) -> None:
    """Write an .npz that `ccgr evaluate` scores with no flags. It appears whole or not at all.

        save_embeddings("test.npz", (model(batch) for batch in batches), keys)

    `blocks` are arrays or tensors of consecutive rows, in the order of `keys`; one is held at a
    time. `shape` is that of one embedding, by default the first block's.
    """
    texts = as_texts(keys)
    sequence_codes(texts, len(texts))
    fields = dict(zip(_FLAGS, map(bool, (flatten, one_probe, synthetic)), strict=True))
    small: dict[str, Any] = {"format_version": FORMAT_VERSION, "keys": texts, **fields}
    if gallery is not None:
        small["gallery"] = as_texts(gallery)

    arrays = map(_as_numpy, blocks)
    if (first := next(arrays, None)) is None:
        raise DataError(f"There are no embeddings to save in {path}.")
    whole = (len(texts), *map(int, first.shape[1:] if shape is None else shape))
    with atomic_write(user_path(path)) as file, zipfile.ZipFile(file, "w") as archive:
        rows = _checked(chain([first], arrays), whole)
        write_member(archive, "embeddings", rows, whole, np.dtype(dtype))
        for name, value in small.items():
            array = np.asarray(value)
            write_member(archive, name, [array], array.shape, array.dtype)


def _as_numpy(block: Any) -> NDArray[Any]:
    if not isinstance(block, torch.Tensor):
        return np.asarray(block)
    return (block.float() if block.dtype == torch.bfloat16 else block).numpy(force=True)


def _checked(blocks: Iterable[NDArray[Any]], whole: tuple[int, ...]) -> Iterator[NDArray[Any]]:
    count = 0
    for block in blocks:
        if block.ndim < 2 or block.shape[1:] != whole[1:]:
            raise DataError(f"Each block holds rows of the array {whole}; got {block.shape}.")
        count += len(block)
        yield block
    if count != whole[0]:
        raise DataError(f"Each key needs one embedding; got {count:,} for {whole[0]:,} keys.")
