"""Checking what a user passes to `evaluate`: keys, a gallery and a device."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from ccgr_data.catalog.keys import Codes, format_key, parse_key
from ccgr_data.catalog.selection import as_list
from ccgr_data.errors import DataError, UsageError
from ccgr_data.store.partition import read_partition

Gallery = str | os.PathLike[str] | Iterable[str]


def as_texts(values: Any) -> list[str]:
    """Names as strings, also when they were saved as bytes."""
    return [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in as_list(values)]


def _parse(keys: Iterable[str]) -> Codes:
    texts = as_texts(keys)
    codes = np.empty(len(texts), np.int32)
    for row, key in enumerate(texts):
        try:
            codes[row] = parse_key(key)
        except UsageError as error:
            raise DataError(f"Key {row} is not a CCGR sequence. {error}") from None
    return codes


def sequence_codes(keys: Iterable[str], count: int) -> Codes:
    """The codes of `count` rows, each of them a different sequence."""
    codes = _parse(keys)
    if len(codes) != count:
        raise DataError(
            f"Each embedding needs one key, but the lengths differ: "
            f"got {count:,} embeddings and {len(codes):,} keys."
        )
    if len(repeated := np.flatnonzero(np.bincount(codes) > 1)):
        first, second = np.flatnonzero(codes == repeated[0])[:2]
        raise DataError(
            f"Each sequence may appear once, but {len(repeated):,} key(s) are repeated, such as "
            f"{format_key(repeated[0])} (rows {first} and {second}). A distributed sampler that "
            "pads its last batch does this; keep one row of each."
        )
    return codes


def read_gallery(gallery: Gallery | None) -> tuple[Codes | None, list[int]]:
    """The gallery's codes, if there is one, and the test subjects, if a partition names them."""
    if gallery is None:
        return None, []
    if not isinstance(gallery, str | os.PathLike):
        return np.unique(_parse(gallery)), []
    partition = read_partition(gallery)
    return (_parse(partition.gallery) if partition.gallery else None), partition.test


def choose_device(given: str | torch.device | None, embeddings: Any) -> torch.device:
    """By default the GPU that holds the embeddings, else this rank's GPU, else the CPU."""
    if given is None:
        if isinstance(embeddings, torch.Tensor) and embeddings.is_cuda:
            return embeddings.device
        given = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(given)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise UsageError(f"The device is cpu, cuda or cuda:N; got {given!r}.")
    if device.type == "cpu":
        return device
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        raise UsageError(f"Cannot use {device}: PyTorch sees {count} GPU(s). Use the device cpu.")
    if device.index is None and "LOCAL_RANK" in os.environ:
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % count)
    return device
