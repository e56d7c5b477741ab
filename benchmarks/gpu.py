"""Every CUDA test and GPU benchmark, and loading on many cores, in at most twelve minutes.

    python -m benchmarks.gpu [PART...] [--out FOLDER] [--tree TREE] [--rehearse]

It needs no data and no network. Each part runs in its own process and is stopped at its time
limit. Each line is printed as it comes, and appended to FOLDER/results.txt. The exit status is 1
if a part failed or ran out of time. A missed target is reported, but is not a failure.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

REPOSITORY = Path(__file__).parent.parent
TARGET_MODELS = ["gaitbase", "deepgaitv2", "gaitgl"]
OTHER_MODELS = ["gaitset", "gaitpart", "cstl", "geinet", "gaitgraph", "gaitgraph2"]


class Part(NamedTuple):
    seconds: int  #: its time limit, to which the time that earlier parts left over is added
    arguments: list[object]  #: of `python -m`


def parts(scratch: Path, tree: Path | None = None, *, rehearse: bool = False) -> dict[str, Part]:
    """In the order in which they run. The first makes the data that the others read."""
    job = ["benchmarks.gpu_jobs", *(["--rehearse"] if rehearse else []), scratch]
    grid = ["--device", "cuda", "--cells", 1782, "--gpu-gb", 12]
    # A test file whose own dependency is missing must not stop the others.
    tests = ["pytest", "-m", "cuda", "-v", "--tb=short", "--continue-on-collection-errors"]
    loading = ["benchmarks", scratch / "source", "many-cores"]
    if rehearse:
        grid = ["--device", "cpu", "--cells", 4]
        tests += ["-qq", "tests/training/test_cuda.py"]
        loading += ["--size", "small"]

    def each(method: str, models: list[str]) -> list[object]:
        return [*job, *(f"{method}:{model}" for model in models)]

    return {
        "data": Part(40, [*job, f"data:{tree.resolve()}" if tree else "data"]),
        "steps": Part(40, each("steps", TARGET_MODELS[1:])),
        "first-steps": Part(125, [*job, "first_steps"]),
        "embedding": Part(45, each("embedding", TARGET_MODELS[:2])),
        "tests": Part(115, tests),
        "grid": Part(110, ["benchmarks.evaluation", *grid]),
        "many-cores": Part(95, loading),
        "other-steps": Part(50, [*each("steps", OTHER_MODELS), "plain_loop"]),
        "recomputed": Part(40, [*job, "recomputed:deepgaitv2", "biggergait"]),
        # Last, since it takes whatever time is left. GaitBase gains least from compiling.
        "compiled": Part(55, each("compiled", TARGET_MODELS[::-1])),
    }


def run_part(arguments: list[object], seconds: float, write: Callable[[str], None]) -> str:
    """Pass on each line of the part's output. Returns "done", "FAILED" or "OUT OF TIME"."""
    path = os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")]))
    process = subprocess.Popen(
        [sys.executable, "-m", *map(str, arguments)],
        cwd=REPOSITORY,
        env=os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,  # so that its workers can be stopped with it
    )

    def relay() -> None:
        for line in process.stdout:
            write(line.rstrip())

    reader = threading.Thread(target=relay, daemon=True)
    reader.start()
    try:
        return "FAILED" if process.wait(seconds) else "done"
    except subprocess.TimeoutExpired:
        return "OUT OF TIME"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        reader.join(2)


def run_parts(chosen: dict[str, Part], results: Path, patience: float = 1) -> bool:
    """Whether all parts finished. `patience` multiplies the time limits."""
    outcomes, deadline = {}, time.monotonic()
    with results.open("a", encoding="utf-8", buffering=1) as file:

        def write(line: str) -> None:
            print(line, file=file)
            print(line, flush=True)

        for name, part in chosen.items():
            start, deadline = time.monotonic(), deadline + patience * part.seconds
            write(f"\n== {name}, within {deadline - start:.0f} s")
            outcomes[name] = run_part(part.arguments, deadline - start, write)
            write(f"{name}: {outcomes[name]} after {time.monotonic() - start:.0f} s")
        write("\n" + ", ".join(f"{name}: {outcome}" for name, outcome in outcomes.items()))
    return set(outcomes.values()) == {"done"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    names = list(parts(Path()))
    parser.add_argument("parts", nargs="*", help=f"Default: all of {', '.join(names)}.")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"), help="For results.txt.")
    parser.add_argument("--tree", type=Path, help="Silhouettes and poses. Default: synthetic.")
    parser.add_argument("--rehearse", action="store_true", help="Tiny sizes, on the CPU.")
    parser.add_argument("--patience", type=float, default=1, help="Multiplies the time limits.")
    given = parser.parse_args()
    if unknown := set(given.parts) - set(names):
        parser.error(f"no part {min(unknown)!r}; choose from {', '.join(names)}")
    if given.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    else:
        import torch

        if not torch.cuda.is_available():
            parser.error("there is no GPU; --rehearse runs every part at a tiny size on the CPU")
    given.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        every = parts(Path(scratch), given.tree, rehearse=given.rehearse)
        chosen = {name: every[name] for name in names if name in ("data", *(given.parts or names))}
        return 0 if run_parts(chosen, given.out / "results.txt", given.patience) else 1


if __name__ == "__main__":
    sys.exit(main())
