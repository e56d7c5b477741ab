import pytest

from tests.training.helpers import make_store

WALKS = ("BG", "CL", "NM1", "NM2", "BG-TC")
VIEWS = ("L1-000", "L1-090")


@pytest.fixture(scope="session")
def walkers(tmp_path_factory):
    """A store of noise at the models' frame size: three subjects to train on and three to test."""
    subjects = (1, 2, 3, 601, 602, 603)
    keys = [f"{s:04d}/{walk}/{view}" for s in subjects for walk in WALKS for view in VIEWS]
    return make_store(tmp_path_factory.mktemp("walkers"), keys, also=["pose", "rgb"])
