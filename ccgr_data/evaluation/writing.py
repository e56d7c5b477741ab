"""Writing an embeddings file a block at a time."""

import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike, NDArray
from torch import Tensor

from ccgr_data._runtime.files import AnyPath, atomic_write, user_path
from ccgr_data.catalog import Person
from ccgr_data.catalog.names import choose
from ccgr_data.errors import DataError, UsageError
from ccgr_data.evaluation.embeddings import FORMAT_VERSION, PEOPLE
from ccgr_data.evaluation.inputs import METRICS, as_texts, sequence_codes
from ccgr_data.evaluation.npz import write_member
from ccgr_data.evaluation.provenance import Provenance

Block = ArrayLike | Tensor


def write_embeddings(
    path: AnyPath,
    batches: Iterable[tuple[Sequence[str], Block]],
    count: int,
    shape: Sequence[int] | None = None,
    dtype: DTypeLike = np.float32,
    *,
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
    `shape` is that of one embedding, by default the first block's.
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
    if gallery is not None:
        small["gallery"] = as_texts(gallery)
    if provenance is not None:
        small["provenance"] = provenance.model_dump_json()
    if people:
        small["people"] = PEOPLE.dump_json(PEOPLE.validate_python(people)).decode()

    pairs = ((as_texts(keys), _as_numpy(block)) for keys, block in batches)
    if (first := next(pairs, None)) is None:
        raise DataError(f"There are no embeddings to save in {path}.")
    whole = (int(count), *map(int, first[1].shape[1:] if shape is None else shape))
    every_key: list[str] = []

    def blocks() -> Iterator[NDArray[Any]]:
        for keys, block in chain([first], pairs):
            _check(keys, block, whole, stored)
            every_key.extend(keys)
            yield block

    with atomic_write(user_path(path)) as file, zipfile.ZipFile(file, "w") as archive:
        write_member(archive, "embeddings", blocks(), whole, stored)
        if len(every_key) != count:
            raise DataError(f"The file should hold {count:,} embeddings; got {len(every_key):,}.")
        sequence_codes(every_key, count)
        for name, value in (small | {"keys": every_key}).items():
            array = np.asarray(value)
            write_member(archive, name, [array], array.shape, array.dtype)


def save_embeddings(
    path: AnyPath,
    blocks: Iterable[Block],
    keys: Sequence[str],
    shape: Sequence[int] | None = None,
    dtype: DTypeLike = np.float32,
    **options: Any,
) -> None:
    """`write_embeddings` for blocks of consecutive rows in the order of `keys`.

    save_embeddings("test.npz", [embeddings], keys, metric="cosine")
    """
    texts = as_texts(keys)
    sequence_codes(texts, len(texts))  # before the blocks, which may take an hour to make

    def batches() -> Iterator[tuple[list[str], Block]]:
        start = 0
        for block in map(_as_numpy, blocks):
            stop = start + len(np.atleast_1d(block))
            yield texts[start:stop], block
            start = stop

    write_embeddings(path, batches(), len(texts), shape, dtype, **options)


def _as_numpy(block: Block) -> NDArray[Any]:
    if not isinstance(block, Tensor):
        return np.asarray(block)
    return (block.float() if block.dtype == torch.bfloat16 else block).numpy(force=True)


def _check(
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
