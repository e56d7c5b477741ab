"""Fitting a step into a GPU's memory."""

import gc
import math

import pytest
import torch

from benchmarks import memory
from ccgr_data.training import Recipe, read_log
from tests.training.helpers import TINY, tiny

pytestmark = [pytest.mark.cuda, pytest.mark.simulated]
SIZES = {"batch": (2, 4), "frames": 8}


@pytest.mark.parametrize("name", ["deepgaitv2", "biggergait"])
def test_the_largest_models_fit_at_the_papers_batch(name, tmp_path):
    arguments = {"backbone": memory.write_backbone(tmp_path)} if name == "biggergait" else {}
    recipe = Recipe.paper(name, dataset="ccgr", model_args=arguments)
    with memory.shapes_only():
        assert 8 < memory.peak_bytes(recipe, recompute=True) / 2**30 < memory.TARGET_GIB


@pytest.fixture(scope="module")
def peaks():
    recipe = tiny("deepgaitv2", **SIZES)
    return [memory.peak_bytes(recipe, recompute=recompute) for recompute in (False, True)]


def test_the_benchmark_counts_the_bytes_of_a_step_that_computes(peaks):
    with memory.shapes_only():
        counted = memory.peak_bytes(tiny("deepgaitv2", **SIZES))
    assert counted == pytest.approx(peaks[0], rel=0.02)


@pytest.fixture
def train_within(ccgr, walkers, tmp_path):
    def run(size, *options):
        gc.collect()
        room = (torch.cuda.memory_allocated() + size) / torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(room)
        sizes = [*TINY, "--batch=2x4", "--frames=8", "--steps=1", "--device=cuda", "--threads=1"]
        return ccgr("train", walkers, *sizes, "--no-score", *options, "--out", tmp_path / "run")

    yield run
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("is_short", [False, True])
def test_a_run_turns_recompute_on_if_it_must(is_short, peaks, train_within, tmp_path):
    plain, recomputed = peaks
    result = train_within((plain + recomputed) / 2 if is_short else math.inf, "--model=deepgaitv2")
    assert (result.code, "--recompute is on" in result.err) == (0, is_short), result.err
    logged = read_log(tmp_path / "run")[0]["peak_memory"] * 2**30
    assert logged == pytest.approx(recomputed if is_short else plain, rel=0.5)


@pytest.mark.parametrize(
    ("model", "advice"),
    [("deepgaitv2", "even with --recompute"), ("gaitset", "recomputed_layers()")],
)
def test_a_step_that_cannot_fit_gets_advice(model, advice, peaks, train_within):
    result = train_within(peaks[1] / 2, f"--model={model}")
    assert result.code == 2 and advice in result.err and "lower --batch" in result.err
