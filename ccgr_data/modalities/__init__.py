"""The modalities, one to a file, and their names. Importing this does not import torch."""

import re
from collections.abc import Iterable
from typing import cast, get_args

from ccgr_data._runtime.names import choose, unknown
from ccgr_data.errors import UsageError
from ccgr_data.modalities.base import Companion, Fit, Modality, RGBFit
from ccgr_data.modalities.parsing import Parsing
from ccgr_data.modalities.pose import Pose
from ccgr_data.modalities.ratios import Ratios
from ccgr_data.modalities.rgb import RGB
from ccgr_data.modalities.silhouette import Silhouette

#: The built-in modalities by name, in the order that stores list them.
MODALITIES: dict[str, Modality] = {
    modality.name: modality for modality in (Silhouette(), Parsing(), Pose(), RGB(), Ratios())
}
COMPANIONS = {name: kind for name, kind in MODALITIES.items() if isinstance(kind, Companion)}
RGB_FITS: tuple[str, ...] = get_args(RGBFit)

_SPELLINGS = {tag: name for name, modality in MODALITIES.items() for tag in (name, *modality.tags)}
_NAME = re.compile("[a-z][0-9a-z_]{0,31}")
# A name is also a field of samples and batches, a tag in file names and a folder's name.
_RESERVED = re.compile(
    "key|subject|label|covariate|walk|view|condition|age|age_group|gender|.*_length|.*_id"
    f"|({'|'.join(_SPELLINGS)})s?|con|prn|aux|nul|com[0-9]|lpt[0-9]"
)

__all__ = [
    "COMPANIONS",
    "MODALITIES",
    "RGB_FITS",
    "Fit",
    "Modality",
    "RGBFit",
    "check_derived_name",
    "make_fit",
    "modalities_named",
    "modality_name",
    "modality_named",
]


def check_derived_name(name: object) -> str:
    """Return `name` if a new modality may have it. Raise UsageError otherwise."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise UsageError(
            "A modality's name is 1 to 32 lower-case letters, digits and underscores, and starts "
            f"with a letter; got {name!r}."
        )
    if _RESERVED.fullmatch(name):
        raise UsageError(
            f"The name {name!r} is reserved for a built-in modality, a field of a batch or a "
            "Windows device. Choose another."
        )
    return name


def modality_name(given: object) -> str:
    """Normalise a built-in spelling (`"Sil"`), or check a derived name. No store is needed."""
    spelling = str(given).strip().lower()
    if spelling in _SPELLINGS:
        return _SPELLINGS[spelling]
    try:
        return check_derived_name(spelling if isinstance(given, str) else given)
    except UsageError:
        raise unknown("modality", given, MODALITIES) from None


def modality_named(given: object, known: Iterable[str] = MODALITIES) -> str:
    """The modality that `given` spells: a built-in one, or one of the `known` names."""
    spelling = str(given).strip().lower()
    return _SPELLINGS.get(spelling) or choose("modality", given, [*MODALITIES, *known])


def modalities_named(texts: Iterable[str] | None) -> list[str]:
    """`modality_name` for an option that may be repeated, or hold several: `["sil,heat"]`."""
    words = (word for text in texts or () for word in text.replace(",", " ").split())
    return list(dict.fromkeys(map(modality_name, words)))


def make_fit(size: tuple[int, int] | None, mode: object = "stretch") -> Fit | None:
    """Check `rgb_fit` and pair it with `rgb_size`. None leaves frames as they are stored."""
    checked = cast(RGBFit, choose("rgb_fit", mode, RGB_FITS))
    if size is None and checked != "stretch":
        raise UsageError(f"rgb_fit={checked!r} needs a size, such as rgb_size=(256, 128).")
    return None if size is None else Fit(*size, checked)
