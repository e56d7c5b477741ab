"""A stand-in for OpenGait's `DataSet`, so that one changed import trains from a store.

# opengait/modeling/base_model.py
from ccgr_data.interop.opengait import DataSet
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from ccgr_data.catalog import VIEWS, WALKS
from ccgr_data.catalog.keys import format_key, unpack
from ccgr_data.catalog.selection import Selection, as_list
from ccgr_data.errors import UsageError
from ccgr_data.loading.subset import Subset
from ccgr_data.modalities import MODALITIES, modality_named
from ccgr_data.modalities.base import Array
from ccgr_data.roots import open_store
from ccgr_data.store.partition import read_partition

#: A label, a type, a view and a list of paths.
Info = list[str | list[str]]
Item = tuple[list[Array], Info]


class DataSet(Dataset[Item]):
    """Item i is `([one array a modality], [label, type, view, paths])`, in the download's names.

    `data_cfg` gives `dataset_root`, `dataset_partition` and `data_in_use`, and may give
    `storage_options` and `unequal`. Arrays are as they were in the pickles.
    """

    def __init__(self, data_cfg: Mapping[str, Any], training: bool) -> None:
        if missing := [
            key for key in ("dataset_root", "dataset_partition") if not data_cfg.get(key)
        ]:
            raise UsageError(f"data_cfg needs {' and '.join(missing)}.")
        modalities = _modalities(data_cfg.get("data_in_use") or "sil")
        partition = read_partition(data_cfg["dataset_partition"])
        store = open_store(data_cfg["dataset_root"], data_cfg.get("storage_options"))
        selection = Selection(subjects=partition.train if training else partition.test)
        self._subset = Subset(store, modalities, selection, data_cfg.get("unequal") == "skip")
        self._subset.refuse_unequal("Set `unequal: skip` in data_cfg to leave them out.")

        # OpenGait lists each subject's folders in alphabetical order.
        subjects, walks, views = unpack(self._subset.codes)
        types = np.array([walk.folder for walk in WALKS], object)
        cameras = np.array([view.folder for view in VIEWS], object)
        type_ranks, camera_ranks = (names.argsort().argsort() for names in (types, cameras))
        self._order = np.lexsort((camera_ranks[views], type_ranks[walks], subjects))

        starts = self._subset.starts.tolist()
        self.indices_dict: dict[str, list[int]] = {
            str(subject): list(range(starts[label], starts[label + 1]))
            for label, subject in enumerate(self._subset.subjects)
        }
        self.label_list = [label for label, rows in self.indices_dict.items() for _ in rows]
        self.types_list: list[str] = types[walks[self._order]].tolist()
        self.views_list: list[str] = cameras[views[self._order]].tolist()
        self.label_set = sorted(self.indices_dict)
        self.types_set = sorted(set(self.types_list))
        self.views_set = sorted(set(self.views_list))

    @cached_property
    def seqs_info(self) -> list[Info]:
        return [self._info(index) for index in range(len(self))]

    def __len__(self) -> int:
        return len(self._subset)

    def __getitem__(self, index: int) -> Item:
        subset, number = self._subset, self._order[index]
        arrays = []
        for name, [member] in subset.read(np.array([number])).items():
            row = subset.rows[name][number]
            array = subset.store.decode(name, int(row["code"]), int(row["frames"]), member)
            arrays.append(np.require(array, requirements=["W"]))
        return arrays, self._info(index)

    def _info(self, index: int) -> Info:
        key = format_key(self._subset.codes[self._order[index]])
        paths = [f"{self._subset.store.location}/{name}/{key}" for name in self._subset.rows]
        return [self.label_list[index], self.types_list[index], self.views_list[index], paths]


def _modalities(data_in_use: object) -> list[str]:
    names = as_list(data_in_use)
    if not all(isinstance(name, str) for name in names):
        raise UsageError(
            f"A store has no file positions, so data_in_use names modalities: one or a list of "
            f"{', '.join(repr(modality.tags[0]) for modality in MODALITIES.values())}. "
            f"Got {data_in_use!r}."
        )
    return list(dict.fromkeys(map(modality_named, names)))
