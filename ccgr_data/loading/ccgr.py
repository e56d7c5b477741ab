"""`CCGR`: the dataset with CCGR's own fields, and `open_dataset`, which chooses a store's class."""

from typing import Any, cast

import numpy as np

from ccgr_data.catalog import WALKS, Person
from ccgr_data.catalog.keys import COVARIATE_IDS, GRID
from ccgr_data.errors import UsageError
from ccgr_data.loading.dataset import GaitDataset
from ccgr_data.loading.fields import Field, Fields, named_fields
from ccgr_data.roots import Root, open_store
from ccgr_data.store import Store

UNKNOWN_AGE, UNKNOWN_GENDER = -1, "unknown"


class CCGR(GaitDataset):
    """A store of CCGR or CCGR-Mini. A sample has its covariate and walk, and subjects are numbers.

    ds = CCGR("s3://lab/ccgr", modality="parsing", covariates=["BG", "CL"], frames=30)
    for batch in ds.identity_batches(8, 16, device="cuda", dtype=torch.float32): ...
    """

    @property
    def subjects(self) -> tuple[int, ...]:  # type: ignore[override]
        """The selection's subjects. `subjects[label]` is the subject with that label."""
        return tuple(map(int, super().subjects))

    @property
    def mini(self) -> bool:
        """Whether the store is CCGR-Mini."""
        return self.dataset.name == "ccgr-mini"

    @property
    def gallery(self) -> tuple[str, ...]:
        """CCGR-Mini's gallery keys, if `ccgr ingest --partition` recorded them."""
        return self._subset.store.manifest.partition.gallery

    def _fields(self, store: Store) -> Fields:
        if store.keys is not GRID:
            raise UsageError(
                f"{store.location} holds {store.dataset.title}, not CCGR. Open it with GaitDataset."
            )
        named = named_fields(GRID)
        fields = {
            "subject": Field(0, np.arange(len(GRID.subjects), dtype=np.int64)),
            "key": None,
            "label": None,
            "covariate": Field(1, np.array([walk.covariate for walk in WALKS], object)),
            "walk": named["condition"],
            "view": named["view"],
            "covariate_id": Field(1, COVARIATE_IDS),
            "walk_id": named["condition_id"],
            "view_id": named["view_id"],
        }
        if table := store.manifest.people:
            nobody = Person()
            people = [table.get(subject, nobody) for subject in range(len(GRID.subjects))]
            ages = np.array([person.age or UNKNOWN_AGE for person in people], np.int64)
            genders = np.array([person.gender or UNKNOWN_GENDER for person in people], object)
            fields["age"] = Field(0, ages, UNKNOWN_AGE)
            fields["gender"] = Field(0, genders, UNKNOWN_GENDER)
        return fields


def open_dataset(root: Root = None, **arguments: Any) -> GaitDataset:
    """`CCGR` on a store of CCGR or CCGR-Mini, and `GaitDataset` on any other."""
    access = {n: arguments[n] for n in ("storage_options", "cache", "cache_size") if n in arguments}
    store = open_store(root, **access)
    return (CCGR if store.keys is GRID else GaitDataset)(cast(Root, store), **arguments)
