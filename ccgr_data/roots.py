"""From what a user gives as `root` to an open store."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock
from platformdirs import user_data_path

from ccgr_data._runtime.progress import stderr
from ccgr_data.errors import UsageError
from ccgr_data.store import Cache, Location, Store
from ccgr_data.store.cache import cache_home
from ccgr_data.store.manifest import MANIFEST

DEMO = "demo://"

Root = str | os.PathLike[str] | None


def locate(
    root: Root, storage_options: Mapping[str, Any] | None = None, *, writing: bool = False
) -> Location:
    """None means `$CCGR_ROOT`, then the user's data folder. `demo://` is made on first use."""
    if root is None:
        root = os.environ.get("CCGR_ROOT") or user_data_path("ccgr-data", appauthor=False) / "store"
    if os.fspath(root) not in (DEMO, "demo:"):  # the second is what Path() makes of the first
        return Location(root, storage_options)
    if writing:
        raise UsageError(f"{DEMO} is read-only. Name another root with --to.")
    return Location(_demo_store(), name=DEMO)


def open_store(
    root: Root = None,
    storage_options: Mapping[str, Any] | None = None,
    cache: bool | str | os.PathLike[str] = True,
    cache_size: int | str | None = None,
) -> Store:
    folder = None if isinstance(cache, bool) else cache
    return Store(locate(root, storage_options), Cache(folder, cache_size) if cache else None)


def _demo_store() -> Path:
    from ccgr_data import synthetic
    from ccgr_data.ingest import ingest, read_demographics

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
                    ingest(
                        [tree], Location(folder), people=read_demographics(tree / "subjects.csv")
                    )
                finally:
                    shutil.rmtree(tree, ignore_errors=True)
    return folder
