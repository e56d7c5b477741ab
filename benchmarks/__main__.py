"""Time the library on a tree of pickles in the download's layout.

    python -m benchmarks TREE [SECTION...]

The tree needs 64 x 64 silhouettes, parsing and pose, and at least 8 train subjects.
It runs on Linux, with `minio` on the PATH.
"""

import argparse
import os
import tempfile
import warnings
from functools import partial
from pathlib import Path

from benchmarks import local, remote, width


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tree", type=Path)
    parser.add_argument("sections", nargs="*", help="Default: all of them.")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create|lance is not fork-safe")
    with tempfile.TemporaryDirectory() as folder, remote.served(Path(folder)) as endpoint:
        tree, scratch = arguments.tree, Path(folder)
        root = scratch / "store"
        os.environ["CCGR_CACHE"] = str(scratch / "cache")
        sections = {
            "ingest": partial(local.ingesting, tree, root),
            "memory": partial(local.memory, root),  # early, while this process is still small
            "open": partial(local.opening, scratch),
            "pass": partial(local.shuffled_pass, root, scratch),
            "identity": partial(local.identity_batches, tree, root),
            "s3-filter": partial(remote.filtered, tree, endpoint),
            "s3-first-touch": partial(remote.first_touch, root, endpoint),
            "s3-latency": partial(remote.with_latency, endpoint),
            "s3-cache": partial(remote.warm_cache, root, endpoint, scratch),
            "s3-faults": partial(remote.with_faults, root, endpoint),
            "width": partial(width.everything, tree, scratch),
        }
        wanted = set(arguments.sections or sections)
        if unknown := wanted - sections.keys():
            parser.error(f"no section {min(unknown)!r}; choose from {', '.join(sections)}")
        # These two make the stores that the others read.
        wanted |= {"ingest"} if wanted - {"open", "width"} else set()
        wanted |= {"s3-filter"} if any(name.startswith("s3") for name in wanted) else set()
        for name, section in sections.items():
            if name in wanted:
                print(f"\n== {name}", flush=True)
                section()


if __name__ == "__main__":
    main()
