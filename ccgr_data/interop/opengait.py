"""A stand-in for OpenGait's `DataSet`, so that one changed import trains from a store.

# opengait/modeling/base_model.py, and multidataset_model.py beside it
from ccgr_data.interop.opengait import DataSet
"""

from collections.abc import Mapping
from functools import cached_property
from importlib import import_module
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from ccgr_data._runtime.filters import FILTERS
from ccgr_data._runtime.progress import stderr
from ccgr_data._runtime.ranks import current_rank
from ccgr_data.catalog import VIEWS, WALKS
from ccgr_data.catalog.keys import GRID, format_key, unpack
from ccgr_data.catalog.partition import subject_ids
from ccgr_data.datasets import read_partition
from ccgr_data.errors import UsageError
from ccgr_data.ingest.write.names import JOURNAL
from ccgr_data.interop.opengait_config import read_config
from ccgr_data.loading.rows import Subset
from ccgr_data.modalities import MODALITIES
from ccgr_data.modalities.base import Array, Fit
from ccgr_data.roots import Root, open_store
from ccgr_data.store.format.manifest import MANIFEST
from ccgr_data.store.format.members import is_video
from ccgr_data.store.urls import local_path, root_url

#: A label, a type, a view and a list of paths.
Info = list[str | list[str]]
OpenGaitItem = tuple[list[Array], Info]

# The frames that OpenGait's organising script makes from a video, for BigGait.
_BIGGAIT = Fit(128, 128, "area")


class DataSet(Dataset[OpenGaitItem]):
    """Item i is `([one array a modality], [label, type, view, paths])`, in the download's names.

    docs/opengait.md lists the keys of `data_cfg`. Where `dataset_root` is a folder of other data,
    the result is an instance of OpenGait's own class.
    """

    def __new__(cls, data_cfg: Mapping[str, Any] | None = None, training: bool = True) -> Any:
        # Unpickling, in a spawned worker, gives no arguments.
        if data_cfg and (root := data_cfg.get("dataset_root")) and _holds_other_data(root):
            return _their_dataset(data_cfg, training)
        return super().__new__(cls)

    def __init__(self, data_cfg: Mapping[str, Any], training: bool) -> None:
        self._config = config = read_config(data_cfg, training)
        self.dataset_name: str | None = data_cfg.get("dataset_name")
        partition = read_partition(data_cfg["dataset_partition"])
        store = open_store(data_cfg["dataset_root"], data_cfg.get("storage_options"))
        if store.keys is not GRID:
            raise UsageError(
                f"{store.location} holds {store.dataset.title}, and this class reads only CCGR's "
                "stores. Give dataset_root the folder of pickles instead."
            )
        side = subject_ids(partition.train if training else partition.test)
        chosen = sorted({*side} & {*config.filters.get("subjects", side)})
        selection = store.selection(**{**config.filters, "subjects": chosen})
        self._subset = subset = Subset(store, config.modalities, selection, config.skip_unequal)
        subset.refuse_unequal("Set `unequal: skip` in data_cfg to leave them out.")
        if subset.left_out and current_rank().rank == 0:
            stderr.print(f"Using {len(subset):,} sequences; {subset.describe_left_out()}.")

        # OpenGait lists each subject's folders in alphabetical order.
        subjects, walks, views = unpack(subset.codes)
        types = np.array([walk.folder for walk in WALKS], object)
        cameras = np.array([view.folder for view in VIEWS], object)
        type_ranks, camera_ranks = (names.argsort().argsort() for names in (types, cameras))
        self._order = np.lexsort((camera_ranks[views], type_ranks[walks], subjects))

        self.types_list: list[str] = types[walks[self._order]].tolist()
        self.views_list: list[str] = cameras[views[self._order]].tolist()
        labels = {
            subject: f"{config.label_prefix}{subject}" for subject in map(int, subset.subjects)
        }
        self.label_list = [labels[subject] for subject in subjects.tolist()]
        if config.self_supervised:
            parts = zip(self.label_list, self.types_list, self.views_list, strict=True)
            self.label_list = list(map("-".join, parts))
        self.indices_dict: dict[str, list[int]] = {}
        for index, label in enumerate(self.label_list):
            self.indices_dict.setdefault(label, []).append(index)
        self.label_set = sorted(self.indices_dict)
        self.types_set = sorted(set(self.types_list))
        self.views_set = sorted(set(self.views_list))

    @cached_property
    def seqs_info(self) -> list[Info]:
        return [self._info(index) for index in range(len(self))]

    def __len__(self) -> int:
        return len(self._subset)

    def __getitem__(self, index: int) -> OpenGaitItem:
        subset, number = self._subset, self._order[index]
        store, arrays = subset.store, {}
        for name, [member] in subset.read(np.array([number])).items():
            row = subset.stored[name][number]
            code, frames = int(row["code"]), int(row["frames"])
            if name == "rgb" and "ratios" in subset.rows and is_video(member):
                ratios = np.empty((frames, 2), np.int64)
                arrays[name] = store.decode(name, code, frames, member, fit=_BIGGAIT, ratios=ratios)
                arrays["ratios"] = ratios
            elif name not in arrays:
                arrays[name] = store.modalities[name].as_loaded(
                    store.decode(name, code, frames, member)
                )
        for name in self._config.binary:
            arrays[name] = (arrays[name] > 0) * np.uint8(255)
        inputs = [np.require(arrays[name], None, ["C", "W"]) for name in self._config.modalities]
        return inputs, self._info(index)

    def _info(self, index: int) -> Info:
        key = format_key(self._subset.codes[self._order[index]])
        paths = [f"{self._subset.store.location}/{name}/{key}" for name in self._config.modalities]
        return [self.label_list[index], self.types_list[index], self.views_list[index], paths]


def _holds_other_data(root: Root) -> bool:
    """Whether `root` is a local folder of folders, with no part of a store in it.

    Any other root is opened as a store, whose errors say what is wrong with it.
    """
    if (folder := local_path(root_url(root))) is None:
        return False
    try:
        folders = {path.name for path in folder.iterdir() if path.is_dir()}
    except OSError:
        return False
    ours = folders & MODALITIES.keys()
    has_manifest = (folder / MANIFEST).exists()
    if JOURNAL in folders or any(has_manifest or any((folder / m).glob("*.tar")) for m in ours):
        return False
    return bool(folders - ours)


def _their_dataset(data_cfg: Mapping[str, Any], training: bool) -> object:
    root = data_cfg["dataset_root"]
    if training and (filters := [key for key in FILTERS if data_cfg.get(key) is not None]):
        raise UsageError(
            f"{root} is not a store, and OpenGait's own class would ignore {', '.join(filters)}. "
            "Remove that from data_cfg, or make a store with `ccgr ingest`."
        )
    try:
        theirs = import_module("data.dataset").DataSet
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{root} is not a store, and OpenGait's own class cannot be imported ({error}). "
            "Run this inside OpenGait, or make a store with `ccgr ingest`."
        ) from error
    return theirs(data_cfg, training)
