"""The parts of `benchmarks.gpu` that time training and embedding, at the paper's sizes."""

import argparse
import math
import pickle
import statistics
import tempfile
import traceback
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from benchmarks import memory, plain_loop, stores
from benchmarks.harness import judge, seconds
from ccgr_data import CCGR, synthetic
from ccgr_data.catalog.keys import CELLS
from ccgr_data.evaluation import load_embeddings
from ccgr_data.ingest import ingest
from ccgr_data.training import Recipe, Settings, Trainer, embed_model, read_log, train
from ccgr_data.training.models import MODELS

CLASSES = 571
STEP_TARGETS = {"gaitbase": 92, "deepgaitv2": 190, "gaitgl": 110}  # milliseconds, on an H100
EMBEDDING_TARGETS = {"gaitbase": 130_000}  # frames a second
_TINY = {"width": 1 / 16, "batch": (2, 2), "frames": 3}


class Jobs:
    def __init__(self, scratch: Path, rehearse: bool) -> None:
        self.scratch, self.root, self.rehearse = scratch, scratch / "store", rehearse
        self.device = "cpu" if rehearse else "cuda"
        self.changes = _TINY if rehearse else {}

    def data(self, tree: str | None = None) -> None:
        """A store with all of CCGR's subjects, whose sequences are links to a small tree's."""
        if self.rehearse:
            print("    This is a rehearsal at tiny sizes. Its figures and verdicts mean nothing.")
        machine = "the CPU" if self.rehearse else torch.cuda.get_device_name()
        print(f"    {machine}, torch {torch.__version__}, {tree or 'synthetic walkers'}")
        source = self.scratch / "source"
        if tree:
            source.symlink_to(tree)
        else:
            _write_walkers(source, (4, 8) if self.rehearse else (60, 160))
        codes = np.reshape(stores.mini_codes(20 if self.rehearse else 970), (-1, 49))
        trained, tested = (2, 1) if self.rehearse else (6, 20)  # sequences of a subject
        kept = [
            code for row in codes for code in row[: trained if row[0] // CELLS <= 600 else tested]
        ]
        linked = stores.link_tree(source, kept, self.scratch / "tree")
        if not tree:
            (linked / "SYNTHETIC.txt").touch()
        ingest([linked], self.root)

    def steps(self, model: str, **options: bool) -> None:
        """The median over a run's own log, without its first line. Loading is included."""
        # Clips of unequal length give many shapes, and cuDNN plans each once. A long run soon knows
        # them all. So does a second short run, since its batches are those of the first.
        is_ragged = len(set(Recipe.paper(model, dataset="ccgr").frames)) > 1
        for _ in range(2 if is_ragged else 1):
            log = self._log(model, interval=8, lines=4, **options)
        name = ", ".join([model, *options])
        _report(name, log[1:], None if "recompute" in options else STEP_TARGETS.get(model))

    def first_steps(self) -> None:
        """GaitBase's first thousand steps, in which its clips give cuDNN about 490 shapes."""
        log = self._log("gaitbase", interval=100, lines=10)
        times = ", ".join(f"{line['milliseconds']:.1f}" for line in log)
        print(f"    gaitbase, ms a step in each hundred of its first thousand: {times}")
        _report("gaitbase", log[-2:], STEP_TARGETS["gaitbase"])

    def _log(self, model: str, interval: int, lines: int, **options: bool) -> list[dict]:
        """A new run's log, with the milliseconds of a step."""
        if self.rehearse:
            interval, lines = 1, 2
        uneven = {"frames": (3, 4)} if self.rehearse and model == "gaitbase" else {}
        changes = self.changes | uneven | {"steps": interval * lines}
        recipe = Recipe.paper(model, dataset="ccgr", **changes)
        settings = Settings(device=self.device, log_every=interval, score=False, **options)
        with tempfile.TemporaryDirectory() as run:
            train(recipe, run, self.root, settings=settings)
            log = read_log(run)
        count = math.prod(recipe.batch)
        return [line | {"milliseconds": 1e3 * count / line["sequences_per_second"]} for line in log]

    def recomputed(self, model: str) -> None:
        self.steps(model, recompute=True)

    def compiled(self, model: str) -> None:
        # A rehearsal traces the model, but generates no code: that takes minutes on a CPU.
        with torch.compiler.set_stance(force_backend="eager" if self.rehearse else None):
            self.steps(model, compile=True)

    def embedding(self, name: str) -> None:
        """A whole call, from the store to the file, after a small one that starts CUDA."""
        model = MODELS[name](CLASSES, self.changes.get("width", 1.0)).to(self.device)
        whole = CCGR(self.root, split="test")
        few = CCGR(self.root, split="test", subjects=whole.subjects[:4])
        with torch.no_grad():  # an untrained network needs statistics, or float16 overflows
            for batch in CCGR(self.root, frames=4, crop=True).batches(8, dtype=torch.float32):
                model(batch["silhouette"].to(self.device))
                if model.stem[1].num_batches_tracked == (1 if self.rehearse else 40):
                    break
        exact, timed = self.scratch / "exact.npz", self.scratch / "timed.npz"
        embed_model(model, few, exact, device=self.device, precision="float32")
        taken = seconds(lambda: embed_model(model, whole, timed, device=self.device))
        frames = int(whole.table["silhouette_length"].to_numpy().sum())
        print(f"    {name}: {frames / taken:,.0f} frames a second, over {frames:,} frames")
        if name in EMBEDDING_TARGETS:
            judge(f"{name}, frames a second", frames / taken, at_least=EMBEDDING_TARGETS[name])
        expected = load_embeddings(exact).embeddings
        errors = load_embeddings(timed).embeddings[: len(expected)] - expected
        worst = np.sqrt((errors**2).sum((1, 2)) / (expected**2).sum((1, 2))).max()
        judge(f"{name}, largest relative error against float32, x 1000", worst * 1e3, at_most=2)

    def plain_loop(self) -> None:
        step = plain_loop.seconds_a_step(self.scratch / "tree", CLASSES, tiny=self.rehearse)
        print(f"    gaitbase in a plain loop on pickles: {step * 1e3:.1f} ms a step")

    def biggergait(self) -> None:
        """On one random batch, with a backbone of DINOv2-small's shape and random weights."""
        if not find_spec("transformers"):
            print("not run biggergait, which needs transformers")
            return
        backbone = memory.write_backbone(self.scratch / "backbone", 12 if self.rehearse else 384)
        arguments = {"backbone": backbone, "patch_rows": 4 if self.rehearse else 32}
        recipe = Recipe.paper("biggergait", dataset="ccgr", model_args=arguments, **self.changes)
        trainer = Trainer(recipe, CLASSES, self.device, recompute=True)
        batch = memory.typical_batch(recipe, self.device)
        if not self.rehearse:
            torch.cuda.reset_peak_memory_stats()
        step = min(seconds(lambda: float(trainer.step(batch)["loss"])) for _ in range(4))
        peak = 0 if self.rehearse else torch.cuda.max_memory_allocated() / 2**30
        print(f"    biggergait, recompute, no loading: {step * 1e3:.1f} ms a step, {peak:.1f} GiB")


def _report(name: str, log: list[dict], target: float | None) -> None:
    step, wait = (
        statistics.median(line[key] for line in log) for key in ("milliseconds", "data_wait")
    )
    peak = log[-1].get("peak_memory", 0)
    print(f"    {name}: {step:.1f} ms a step, {wait:.2%} waiting for data, {peak:.1f} GiB")
    if target:
        judge(f"{name}, ms a step", step, at_most=target)
        judge(f"{name}, % waiting for data", 100 * wait, at_most=1)


def _write_walkers(folder: Path, lengths: tuple[int, int]) -> None:
    """One synthetic walker's silhouettes and poses, looped to lengths in this range."""
    synthetic.write_tree(folder, subjects=[1], rgb_views=[])
    random = np.random.default_rng(0)
    for view in sorted(folder.glob("*/*/*")):
        length = random.integers(*lengths)
        next(view.glob("*par*")).unlink()
        for path in view.iterdir():
            frames = pickle.loads(path.read_bytes())
            path.write_bytes(pickle.dumps(frames[np.arange(length) % len(frames)]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("jobs", nargs="+", help="A method of Jobs, as NAME or NAME:ARGUMENT.")
    parser.add_argument("--rehearse", action="store_true")
    given, status = parser.parse_args(), 0
    jobs = Jobs(given.scratch, given.rehearse)
    for job in given.jobs:
        name, *argument = job.split(":", 1)
        try:
            getattr(jobs, name)(*argument)
        except Exception:  # GPU time is scarce, so the other jobs still run
            traceback.print_exc()
            status = 1
    return status


if __name__ == "__main__":
    raise SystemExit(main())
