"""Training and embedding on one GPU, at the paper's sizes, beside an earlier release.

    python -m benchmarks.gpu TREE [--release CHECKOUT] [--models NAME...] [--compile NAME...]

TREE has silhouettes and poses, in the download's layout. Its files are linked into a store of
Mini's shape, from which every model reads its batches as `ccgr train` does.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks import plain_loop, stores
from benchmarks.contender import HERE
from benchmarks.harness import judge
from ccgr_data.training.models import MODELS

#: How many times as fast as release 0.1.0 a step should be, compiled where that is timed.
STEP_TARGETS = {
    "gaitbase": 104 / 92,
    "deepgaitv2": 236 / 190,
    "gaitgl": 149 / 110,
    "gaitgraph": 95 / 30,
}
EMBEDDED = ("gaitbase", "deepgaitv2")

Job = tuple[str, str, dict[str, object]]  # its kind, its run's name, and its options


def measure(
    checkout: Path, tree: Path, folder: Path, jobs: list[Job]
) -> Iterator[dict[str, float]]:
    """Each job's result, from a process and a store of that checkout's own."""
    root, environment = folder / "store", os.environ.copy()
    environment["PYTHONPATH"] = os.pathsep.join([str(checkout), os.environ.get("PYTHONPATH", "")])
    options = {"cwd": checkout, "env": environment, "text": True}
    ingest = [sys.executable, "-m", "ccgr_data", "ingest", tree, "--to", root]
    subprocess.run(ingest, check=True, capture_output=True, **options)
    listed = json.dumps([(kind, str(root), str(folder / run), given) for kind, run, given in jobs])
    line = [sys.executable, HERE / "benchmarks/gpu_jobs.py", listed]
    with subprocess.Popen(line, stdout=subprocess.PIPE, **options) as process:
        yield from map(json.loads, process.stdout)


def jobs_for(models: list[str], compiled: list[str], *, ours: bool) -> list[Job]:
    jobs: list[Job] = [
        ("steps", model, {"model": model, "readings": 4, "compiled": False}) for model in models
    ]
    # The release is slow enough to show its speed on a part of the test set.
    embedding = {"subjects": "601-1000" if ours else "601-650", "check": ours}
    jobs += [("embedding", model, embedding) for model in EMBEDDED if model in models]
    return jobs + [
        ("steps", f"{model} compiled", {"model": model, "readings": 10, "compiled": True})
        for model in compiled
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tree", type=Path)
    parser.add_argument("--release", type=Path, help="A checkout to time beside this one.")
    parser.add_argument(
        "--models", nargs="*", default=list(MODELS), help="Timed without compiling."
    )
    parser.add_argument("--compile", nargs="*", default=list(MODELS), help="Timed compiled too.")
    given = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")

    sides = {"ours": (HERE, jobs_for(given.models, given.compile, ours=True))}
    if given.release:
        compared = [model for model in STEP_TARGETS if model in {*given.models, *given.compile}]
        sides["release"] = (given.release.resolve(), jobs_for(compared, [], ours=False))
    results = {}
    with tempfile.TemporaryDirectory() as name:
        tree = stores.link_tree(given.tree, stores.mini_codes(970), Path(name) / "tree")
        for side, (checkout, jobs) in sides.items():
            found = measure(checkout, tree, Path(name) / side, jobs)
            for (kind, run, _), result in zip(jobs, found, strict=True):
                results[side, kind, run] = result
                print(f"    {side}, {run}: {describe(result)}", flush=True)
        if "gaitbase" in given.models:
            plain = plain_loop.seconds_a_step(tree, 571)
            print(f"    plain loop, gaitbase: {plain * 1e3:.1f} ms a step")
    judge_all(results)


def describe(result: dict[str, float]) -> str:
    if "speed" in result:
        return f"embeds {result['speed']:,.0f} frames a second, over {result['frames']:,} frames"
    return (
        f"{result['seconds'] * 1e3:.1f} ms a step, {result['wait']:.2%} waiting for data, "
        f"{result['start']:.0f} s to start"
    )


def judge_all(results: dict[tuple[str, str, str], dict[str, float]]) -> None:
    for (side, kind, run), result in results.items():
        release = results.get(("release", kind, run.split()[0]))
        if side == "ours" and kind == "embedding":
            judge(f"{run}, largest error of an embedding x 1000", result["error"] * 1e3, at_most=2)
            if release:
                judge(
                    f"{run}, embedding / release", result["speed"] / release["speed"], at_least=2.5
                )
        elif side == "ours":
            judge(f"{run}, % waiting for data", 100 * result["wait"], at_most=1)
            if release and (side, kind, f"{run} compiled") not in results:
                target = round(STEP_TARGETS[run.split()[0]], 2)
                judge(f"{run} / release", release["seconds"] / result["seconds"], at_least=target)


if __name__ == "__main__":
    main()
