import pickle

import numpy as np
import pytest

from ccgr_data import catalog
from ccgr_data.catalog import Person
from ccgr_data.ingest import ingest
from ccgr_data.store import Location


@pytest.fixture(scope="package")
def uneven(tmp_path_factory):
    """A small store whose every silhouette frame is one grey: 5 x (view number + 1) + frame."""
    folder = tmp_path_factory.mktemp("uneven")

    def write(key, tag, array):
        subject, walk, view = key.split("/")
        place = folder / "tree" / subject / catalog.walk(walk).folder / catalog.view(view).folder
        place.mkdir(parents=True, exist_ok=True)
        (place / f"x-{tag}.pkl").write_bytes(pickle.dumps(array))

    lengths = {f"1/NM1/{view.name}": 3 for view in catalog.VIEWS}
    lengths |= {"2/NM1/L1-000": 1, "2/NM2/L1-000": 2, "601/BG-TC/L1-090": 8}
    for key, length in lengths.items():
        greys = 5 * (catalog.view(key.split("/")[2]).number + 1) + np.arange(length)
        write(key, "sil", (greys[:, None, None] + np.zeros((64, 64))).astype(np.uint8))
    for key in ("2/NM2/L1-000", "803/CL/overhead"):
        write(key, "par", np.full((5, 64, 64), 65, np.uint8))
    write("601/BG-TC/L1-090", "pose", np.arange(4 * 56, dtype=np.float32).reshape(4, 56))
    write("601/BG-TC/L1-090", "rgb", np.full((8, 3, 40, 20), 200, np.uint8))
    people = {1: Person(age=18, gender="male"), 2: Person(age=19), 9: Person(age=70)}
    assert not ingest([folder / "tree"], Location(folder / "[b]store"), people=people).faults
    return str(folder / "[b]store")
