"""OpenGait's `data_cfg`, checked: each key is followed, known to be harmless, or refused."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ccgr_data._runtime.filters import FILTERS
from ccgr_data._runtime.names import choose, unknown
from ccgr_data.catalog.selection import GridSelection
from ccgr_data.errors import UsageError
from ccgr_data.modalities import MODALITIES, modality_name
from ccgr_data.modalities.images import GreyImages
from ccgr_data.selection import as_list

_REQUIRED = ("dataset_root", "dataset_partition")
_THEIRS = (*_REQUIRED, "dataset_name", "data_in_use", "binary", "self_supervised")
_OURS = ("storage_options", "unequal", *FILTERS)
# Other parts of OpenGait read these, or they change only the speed.
_HARMLESS = (
    "num_workers",
    "cache",
    "remove_no_gallery",
    "test_dataset_name",
    "frame_threshold",
    "train_data_preload",
)


class Config(NamedTuple):
    """What `data_cfg` asks of the training data, or of the test data."""

    modalities: list[str]
    binary: list[str]  #: the modalities whose values above 0 become 255
    filters: dict[str, list[Any]]
    skip_unequal: bool
    label_prefix: str
    self_supervised: bool


def read_config(data_cfg: Mapping[str, Any], training: bool) -> Config:
    known = (*_THEIRS, *_OURS, *_HARMLESS)
    for key in data_cfg.keys() - known:
        raise unknown("key of data_cfg", key, known)
    if missing := [key for key in _REQUIRED if not data_cfg.get(key)]:
        raise UsageError(f"data_cfg needs {' and '.join(missing)}.")
    in_use, name = data_cfg.get("data_in_use"), data_cfg.get("dataset_name")
    modalities = _modalities("sil" if in_use is None else in_use)
    filters = GridSelection({key: data_cfg.get(key) for key in FILTERS}).filters
    unequal = choose("value of unequal", data_cfg.get("unequal") or "refuse", ("refuse", "skip"))
    is_fork = isinstance(in_use, str)  # the dataset authors' fork has no lists here
    return Config(
        modalities=modalities,
        binary=_grey(modalities) if _is_on(data_cfg, "binary") else [],
        filters=filters if training else {},
        skip_unequal=unequal == "skip",
        label_prefix=f"{name}-" if training and name and not is_fork else "",
        self_supervised=_is_on(data_cfg, "self_supervised") and training,
    )


def _is_on(data_cfg: Mapping[str, Any], key: str) -> bool:
    if (value := data_cfg.get(key)) not in (None, False, True):
        raise UsageError(f"{key} is true or false; got {value!r}.")
    return bool(value)


def _grey(modalities: list[str]) -> list[str]:
    grey = [name for name in modalities if isinstance(MODALITIES.get(name), GreyImages)]
    if not grey:
        raise UsageError(
            f"`binary: true` is for silhouettes and parsing maps, but data_in_use has only "
            f"{', '.join(modalities)}. Set it to false."
        )
    return grey


def _modalities(data_in_use: object) -> list[str]:
    names = as_list(data_in_use)
    if not names or not all(isinstance(name, str) for name in names):
        raise UsageError(
            f"A store has no file positions, so data_in_use names modalities: one or a list of "
            f"{', '.join(repr(modality.tags[0]) for modality in MODALITIES.values())}. "
            f"Got {data_in_use!r}. In OpenGait's configurations for Mini, FoundationGait's "
            "[False, False, True] becomes [sil], and BigGait's [1, 0] becomes [rgb, ratios]."
        )
    return list(map(modality_name, names))
