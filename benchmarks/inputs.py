"""What the sections read, each made when it is first needed and then kept."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from functools import cached_property, partial
from pathlib import Path

from benchmarks import stores
from benchmarks.contender import HERE, Checkout
from ccgr_data.catalog.keys import CELLS
from ccgr_data.store import Location
from ccgr_data.store.format.manifest import MANIFEST
from tests import servers


def run_ingest(checkout: Path, tree: Path, root: Path, *options: str) -> None:
    line = [sys.executable, "-m", "ccgr_data", "ingest", tree, "--to", root, *options]
    subprocess.run(line, cwd=checkout, check=True, stdout=subprocess.DEVNULL)


class Inputs(ExitStack):
    """Trees of pickles and their stores, an S3 server, and other checkouts.

    | shape | sequences |
    | dense | every cell of 8 subjects, in files of their own |
    | long | a third of those, of 110 frames each |
    | mini | 49 of each of 600 subjects |
    | broad | 132 of each of 96, which is enough shards for many workers |
    | pose | as dense, of poses |
    | rgb | 33 of each of 16, as arrays of 256 x 128 |
    | features | 8 of each of 8, with 512 x 384 float16 features a frame |
    """

    def __init__(
        self,
        tree: Path,
        kept: Path,
        scratch: Path,
        *,
        size: str,
        videos: Path | None,
        release: Path | None,
        others: Sequence[Path],
        with_peers: bool,
    ) -> None:
        super().__init__()
        self.tree, self.scratch, self.size, self.videos = tree.resolve(), scratch, size, videos
        self.kept, self.release, self.others = kept.resolve() / size, release, others
        self.with_peers = with_peers
        self._uploaded: set[str] = set()
        self._checkouts: dict[tuple[Path, str], Checkout] = {}

    def count(self, usual: int) -> int:
        return max(2, usual // 20) if self.size == "small" else usual

    def made(self, name: str, make: Callable[[Path], object]) -> Path:
        """A kept folder, which `make` fills unless an earlier run has."""
        if not (folder := self.kept / name).exists():
            shutil.rmtree(unfinished := folder.with_suffix(".partial"), ignore_errors=True)
            unfinished.mkdir(parents=True)
            make(unfinished)
            unfinished.rename(folder)
        return folder

    def pickles(self, shape: str) -> Path:
        return self.made(f"{shape}/tree", partial(self._write_tree, shape))

    def store(self, shape: str, kind: str = "lz4") -> Path:
        """`kind` is "lz4", "zstd" or "old-lz4". Any release given makes the last two."""
        if shape == "features":
            return self.made("features/lz4", partial(stores.add_features, self.pickles(shape)))
        checkout = HERE if kind == "lz4" else self.release or HERE
        codec = ("--codec", kind.removeprefix("old-"))
        make = partial(run_ingest, checkout, self.pickles(shape))
        return self.made(f"{shape}/{kind}", lambda root: make(root, *codec))

    def contenders(
        self, kinds: Iterable[str] = ("lz4",), release: Iterable[str] = (), disk: str = "local"
    ) -> dict[str, tuple[Checkout, str]]:
        """This checkout and the others on each kind of store, and the release on its own kinds."""
        # Not in this process, whose peers' many objects would slow the garbage collector.
        entries = [("ours", HERE, kinds), *((other.name, other, kinds) for other in self.others)]
        if self.release and self.with_peers:
            entries.append(("release", self.release, release))
        return {
            f"{name}, {kind}": (self._checkout(folder, disk), kind)
            for name, folder, own in entries
            for kind in own
        }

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

    def _write_tree(self, shape: str, folder: Path) -> None:
        small, eight = self.size == "small", range(1, 9)
        link = partial(stores.link_tree, self.tree, folder=folder, pattern="*sil*.pkl")
        match shape:
            case "dense":
                link(stores.dense_codes(1 if small else 54, eight), copies=True)
            case "long":
                stores.write_joined(
                    self.tree, stores.dense_codes(1 if small else 18, eight), folder
                )
            case "mini":
                link([c for c in stores.mini_codes(20 if small else 970) if c // CELLS <= 600])
            case "broad":
                link(stores.dense_codes(1 if small else 4, eight if small else range(1, 97)))
            case "pose":
                link(stores.dense_codes(1 if small else 54, eight), pattern="*pose*.pkl")
            case "rgb":
                codes = stores.dense_codes(1, eight if small else range(1, 17))
                stores.write_rgb_arrays(self.videos, codes[:: 33 if small else 1], folder)
            case "features":
                link(stores.dense_codes(1, eight)[:: 66 if small else 4][:64])

    def _checkout(self, folder: Path, disk: str) -> Checkout:
        if (folder, disk) not in self._checkouts:
            self._checkouts[folder, disk] = self.enter_context(closing(Checkout(folder, disk)))
        return self._checkouts[folder, disk]
