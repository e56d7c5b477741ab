"""What the sections read, each made when it is first needed."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path

from benchmarks import stores
from benchmarks.contender import HERE, Checkout, Contender
from ccgr_data.catalog.keys import CELLS
from ccgr_data.ingest import ingest
from ccgr_data.store import Location
from ccgr_data.store.format.manifest import MANIFEST
from tests import servers


class Inputs(ExitStack):
    """Silhouette trees and stores in three shapes, an S3 server, and an earlier release.

    `dense` has every sequence of 8 subjects, in files of their own. `mini` has 49 sequences of each
    of 600. `broad` has 132 of each of 96, which is enough shards for many workers.
    """

    def __init__(
        self, tree: Path, kept: Path, scratch: Path, release: Path | None, size: str
    ) -> None:
        super().__init__()
        self.tree, self.scratch, self.size = tree, scratch, size
        self._kept, self._release = kept.resolve() / size, release
        self._uploaded: set[str] = set()
        self._checkouts: dict[tuple[Path, float], Checkout] = {}

    def count(self, usual: int) -> int:
        return max(2, usual // 10) if self.size == "small" else usual

    def pickles(self, shape: str) -> Path:
        folder, small = self._kept / shape / "tree", self.size == "small"
        if not folder.exists():
            mini = stores.mini_codes(20 if small else 970)
            codes = {
                "dense": stores.dense_codes(3 if small else 54, range(1, 9)),
                "mini": [code for code in mini if code // CELLS <= 600],
                "broad": stores.dense_codes(1 if small else 4, range(1, 17 if small else 97)),
            }[shape]
            shutil.rmtree(unfinished := folder.with_suffix(".partial"), ignore_errors=True)
            stores.link_tree(self.tree, codes, unfinished, "*sil*.pkl", copies=shape == "dense")
            unfinished.rename(folder)
        return folder

    def store(self, shape: str, kind: str = "zstd") -> Path:
        """`kind` is a codec, or "release" for the store that the earlier release makes."""
        tree, root = self.pickles(shape), self._kept / shape / kind
        if (root / MANIFEST).exists():
            return root
        if kind == "release":
            line = [sys.executable, "-m", "ccgr_data", "ingest", tree, "--to", root]
            subprocess.run(line, cwd=self._release, check=True, stdout=subprocess.DEVNULL)
        else:
            ingest([tree], Location(root), codec=kind)
        return root

    def contenders(
        self, codecs: Iterable[str] = ("zstd", "lz4"), delay: float = 0
    ) -> dict[str, tuple[Contender, str]]:
        """Ours with each codec, and the release if there is one, each with its kind of store."""
        # Not in this process, whose peers' many objects would slow the garbage collector.
        ours = self._checkout(HERE, delay)
        found = {f"ours, {codec}": (ours, codec) for codec in codecs}
        if self._release:
            found["release"] = (self._checkout(self._release, delay), "release")
        return found

    @cached_property
    def endpoint(self) -> str:
        """Starts the server, and points this process at it."""
        (self.scratch / "s3").mkdir()
        endpoint = self.enter_context(servers.s3_server(self.scratch / "s3"))
        os.environ["AWS_ENDPOINT_URL"] = endpoint
        self._checkouts.clear()  # those that are running do not know of it
        return endpoint

    def on_s3(self, shape: str, kind: str = "zstd") -> str:
        return self.upload(self.store(shape, kind), f"{shape}-{kind}")

    def upload(self, root: Path, name: str) -> str:
        """Copy a store's silhouettes to the server. Returns its URL there."""
        url = f"s3://{servers.BUCKET}/{name}"
        if url not in self._uploaded:
            bucket = Location(url, {"endpoint_url": self.endpoint})
            shards = str(root / "silhouette")
            bucket.fs.put(shards, bucket.path("silhouette"), recursive=True, batch_size=8)
            bucket.write(MANIFEST, (root / MANIFEST).read_bytes())
            self._uploaded.add(url)
        return url

    def _checkout(self, folder: Path, delay: float) -> Checkout:
        if (folder, delay) not in self._checkouts:
            self._checkouts[folder, delay] = self.enter_context(closing(Checkout(folder, delay)))
        return self._checkouts[folder, delay]
