"""Fixtures for every test. Tests reach loopback only, and never the user's own folders."""

import os
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

from ccgr_data.cli import main
from ccgr_data.ingest import ingest
from ccgr_data.store import Location
from ccgr_data.store.io import remote
from tests import cudasim, servers, trees

if "PYTEST_XDIST_WORKER" in os.environ:  # or the workers' threads would spin on the same cores
    os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


# The simulator has no compiler and no caching allocator, so these would check nothing under it.
NEED_A_REAL_GPU = (
    "test_compiling_really_compiles",
    "test_a_compiled_model_has_the_eager_loss_for_any_lengths",
    "test_a_users_model_trains_and_is_scored[compiled]",
    "test_many_passes_strand_no_gpu_memory",
)


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs a GPU, real or simulated")
    config.addinivalue_line("markers", "simulated: a cuda test that needs the simulator")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU, or python -m tests.cudasim")
    if item.get_closest_marker("simulated") and not cudasim.is_active():
        pytest.skip("needs python -m tests.cudasim")
    if item.name in NEED_A_REAL_GPU and cudasim.is_active():
        pytest.skip("needs a real GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Only tests marked `cuda` see a GPU, so the others' default device is the CPU everywhere."""
    with pytest.MonkeyPatch.context() as patch:
        if torch.cuda.is_available() and not item.get_closest_marker("cuda"):
            patch.setattr(torch.cuda, "is_available", lambda: False)
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base  # one demo:// a run
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "CCGR_", "FSSPEC_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        for name, value in servers.ENVIRONMENT.items():
            patch.setenv(name, value)
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        patch.setenv("CCGR_CACHE", str(shared / "cache"))
        patch.setenv("CCGR_ROOT", str(base / "default-root"))
        yield


@pytest.fixture
def ccgr(capsys):
    """Run the command in this process: `ccgr("verify", root).code`."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=stop.value.code or 0, out=out, err=err)

    return run


@pytest.fixture(scope="session")
def tree(tmp_path_factory):
    """A small, uneven download. Do not change it."""
    return trees.write_tree(tmp_path_factory.mktemp("tree"))


@pytest.fixture(scope="session")
def root(tree, tmp_path_factory):
    """The store made from `tree`. Do not change it."""
    folder = tmp_path_factory.mktemp("store")
    ingest([tree], Location(folder), people=trees.PEOPLE)
    return folder


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with servers.s3_server(tmp_path_factory.mktemp("s3")) as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def s3_root(s3_server, tree):
    url = f"s3://{servers.BUCKET}/store"
    ingest([tree], Location(url, {"endpoint_url": s3_server}), people=trees.PEOPLE)
    return url


@pytest.fixture
def proxy(s3_server, monkeypatch):
    """Stands before the S3 server, to count requests and inject faults."""
    monkeypatch.setattr(remote, "retries", remote.RetryPolicy(attempts=5, pause=0.002, silence=0.5))
    with servers.Proxy(s3_server) as running:
        yield running
