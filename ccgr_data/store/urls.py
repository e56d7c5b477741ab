"""What a user may give as a root."""

import os
import re
from pathlib import Path

from platformdirs import user_data_path

from ccgr_data._runtime.files import AnyPath, user_path

DEMO = "demo://"

Root = AnyPath | None


def root_url(root: Root) -> str:
    """None means `$CCGR_ROOT`, then the user's data folder."""
    if root is None:
        root = os.environ.get("CCGR_ROOT") or user_data_path("ccgr-data", appauthor=False) / "store"
    url = os.fspath(root)
    return DEMO if url == "demo:" else url  # which is what Path() makes of demo://


def local_path(url: str) -> Path | None:
    """The path that a root names, if it is on this machine."""
    if "://" in url and not url.startswith("file://"):
        return None
    # In file:///C:/data, the slash before the drive is no part of the path.
    return user_path(re.sub(r"^file://(/(?=[A-Za-z]:[/\\]))?", "", url))
