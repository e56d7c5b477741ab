"""From what a user gives as `root` to an open store."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from ccgr_data._runtime.progress import stderr
from ccgr_data.store import Cache, Location, Store
from ccgr_data.store.format.manifest import MANIFEST
from ccgr_data.store.io.cache import cache_home
from ccgr_data.store.urls import DEMO, Root, root_url

__all__ = ["DEMO", "Root", "locate", "open_store", "recorded_root"]


def locate(root: Root, storage_options: Mapping[str, Any] | None = None) -> Location:
    """Where to read from. `demo://` is made on first use."""
    if (url := root_url(root)) == DEMO:
        return Location(_demo_store(), name=DEMO)
    return Location(url, storage_options)


def open_store(
    root: Root | Store = None,
    storage_options: Mapping[str, Any] | None = None,
    cache: bool | str | os.PathLike[str] = True,
    cache_size: int | str | None = None,
) -> Store:
    if isinstance(root, Store):  # from `open_dataset`, which has had to look at it
        return root
    folder = None if isinstance(cache, bool) else cache
    return Store(locate(root, storage_options), Cache(folder, cache_size) if cache else None)


def recorded_root(recorded: str | None, given: Root = None) -> Root:
    """The root to open for a run: `given`, or else the one that the run recorded.

    If the recorded store is gone, it is `$CCGR_ROOT` or the default root, if a store is there.
    """
    if given is not None or recorded is None:
        return given
    fallback = root_url(None)
    if _has_store(recorded) or not _has_store(fallback):
        return recorded
    stderr.print(f"There is no store at {recorded} any more. Using {locate(fallback)}.")
    return fallback


def _has_store(root: str) -> bool:
    return root == DEMO or Location(root).size(MANIFEST) is not None


def _demo_store() -> Path:
    from ccgr_data import synthetic
    from ccgr_data.ingest.api import ingest

    folder = cache_home() / f"demo-{synthetic.VERSION}"
    if not (folder / MANIFEST).exists():
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not (folder / MANIFEST).exists():
                stderr.print(f"Making the synthetic demo store in {folder}, once.")
                tree = folder.with_suffix(".tree")
                shutil.rmtree(tree, ignore_errors=True)  # what a killed attempt left
                try:
                    synthetic.write_tree(tree)
                    ingest([tree], folder, people=tree / "subjects.csv")
                finally:
                    shutil.rmtree(tree, ignore_errors=True)
    return folder
