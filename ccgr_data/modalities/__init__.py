"""The kinds of data that a sequence comes in. Each is declared in one file. No torch."""

from collections.abc import Iterable

from ccgr_data.catalog.names import choose
from ccgr_data.modalities.base import Companion, Modality
from ccgr_data.modalities.parsing import Parsing
from ccgr_data.modalities.pose import Pose
from ccgr_data.modalities.ratios import Ratios
from ccgr_data.modalities.rgb import RGB
from ccgr_data.modalities.silhouette import Silhouette

#: Every modality by its name, in the order that stores list them.
MODALITIES: dict[str, Modality] = {
    modality.name: modality for modality in (Silhouette(), Parsing(), Pose(), RGB(), Ratios())
}
COMPANIONS = {name: kind for name, kind in MODALITIES.items() if isinstance(kind, Companion)}

__all__ = ["COMPANIONS", "MODALITIES", "Modality", "modalities_named", "modality_named"]


def modality_named(given: object) -> str:
    """The name of the modality that `given` spells, or whose files it tags: `"sil"`."""
    by_tag = {tag: name for name, modality in MODALITIES.items() for tag in modality.tags}
    return by_tag.get(str(given)) or choose("modality", given, MODALITIES)


def modalities_named(texts: Iterable[str] | None) -> list[str]:
    """The modalities in an option that may be repeated, or hold several: `["sil,pose"]`."""
    words = (word for text in texts or () for word in text.replace(",", " ").split())
    return list(dict.fromkeys(map(modality_named, words)))
