"""Time the library on a tree of pickles in the download's layout.

    python -m benchmarks TREE [SECTION...] [--release CHECKOUT] [--videos FOLDER] [--keep FOLDER]

The tree needs 64 x 64 silhouettes, parsing and pose. It runs on Linux. The s3 sections and `width`
need `minio` on the PATH.
"""

import argparse
import os
import tempfile
import time
import warnings
from importlib import import_module
from pathlib import Path

from benchmarks.inputs import Inputs
from tests import servers

# Imported when they run, so that a section needs only its own peers installed.
SECTIONS = {
    "memory": "local.memory",  # first, while this process is still small
    "prepare": "local.prepare",
    "identity": "disk.identity_batches",
    "long": "disk.long_sequences",
    "gil": "disk.gil",
    "whole": "disk.whole_sequences",
    "old-stores": "disk.old_stores",
    "poses": "disk.poses",
    "workers": "disk.data_loader",
    "other-disks": "disk.other_disks",
    "slow-reads": "disk.slow_reads",
    "cold": "disk.cold",
    "pass": "disk.shuffled_pass",
    "rgb-arrays": "large.rgb_arrays",
    "features": "large.features",
    "many-cores": "disk.many_cores",
    "ingest": "local.ingesting",
    "open": "local.opening",
    "s3-filter": "remote.filtered",
    "s3-mini": "remote.into_an_empty_cache",
    "s3-dense": "remote.with_no_cache",
    "s3-latency": "remote.with_latency",
    "s3-cache": "remote.warm_cache",
    "s3-faults": "remote.with_faults",
    "width": "width.loaders",
    "commands": "width.commands",
    "chart": "chart.draw",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tree", type=Path)
    parser.add_argument("sections", nargs="*", help=f"Default: all of {', '.join(SECTIONS)}.")
    parser.add_argument("--release", type=Path, help="An earlier release to time beside this one.")
    parser.add_argument(
        "--against",
        type=Path,
        action="append",
        default=[],
        help="A variant of this checkout, to time on the same stores. May be repeated.",
    )
    parser.add_argument("--no-peers", action="store_true", help="Leave out peers and the release.")
    parser.add_argument("--videos", type=Path, help="A folder of AVI files, for RGB arrays.")
    parser.add_argument("--keep", type=Path, help="Keep the inputs and the chart here.")
    parser.add_argument(
        "--size",
        choices=["small", "usual", "large"],
        default="usual",
        help="small only checks that sections run. large adds full stores to width and commands.",
    )
    given = parser.parse_args()
    if unknown := set(given.sections) - SECTIONS.keys():
        parser.error(f"no section {min(unknown)!r}; choose from {', '.join(SECTIONS)}")
    warnings.filterwarnings("ignore", "This DataLoader will create|lance is not fork-safe")
    # Nothing here may reach any server but our own.
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ.update(servers.ENVIRONMENT, LITDATA_DISABLE_VERSION_CHECK="1")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        os.environ["CCGR_CACHE"] = str(scratch / "cache")
        kept = given.keep or scratch
        with Inputs(
            given.tree,
            kept,
            scratch,
            size=given.size,
            videos=given.videos,
            release=given.release,
            others=given.against,
            with_peers=not given.no_peers,
        ) as inputs:
            for name in (name for name in SECTIONS if name in (given.sections or SECTIONS)):
                print(f"\n== {name}", flush=True)
                start = time.perf_counter()
                module, function = SECTIONS[name].split(".")
                getattr(import_module(f"benchmarks.{module}"), function)(inputs)
                print(f"    The section took {time.perf_counter() - start:.0f} s.", flush=True)


if __name__ == "__main__":
    main()
