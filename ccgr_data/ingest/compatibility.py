"""What is fixed once a store is made: its origin, its codec, and whether it is CCGR-Mini."""

from collections.abc import Set

import numpy as np

from ccgr_data.catalog.keys import Codes
from ccgr_data.catalog.subjects import LAST_TRAIN_SUBJECT, split_of
from ccgr_data.errors import UsageError
from ccgr_data.store import Location, Store
from ccgr_data.store.edition import is_surely_mini, subject_walks
from ccgr_data.store.format.codecs import CODECS, Codec
from ccgr_data.store.format.manifest import Origin
from ccgr_data.store.partition import Partition

EDITIONS = {True: "CCGR-Mini", False: "the full set"}
_FLAGS = {True: "--mini", False: "--full"}


def check_split(partition: Partition) -> None:
    for split, subjects in (("train", partition.train), ("test", partition.test)):
        if wrong := [subject for subject in subjects if split_of(subject) != split]:
            raise UsageError(
                f"The partition puts subject {wrong[0]} in {split}, but in CCGR subjects up to "
                f"{LAST_TRAIN_SUBJECT} train and the rest test. For a split of your own, "
                'load with split="all" and subjects=[...].'
            )


def check_modalities(store: Store | None, modalities: Set[str]) -> None:
    if store and (unreadable := modalities & store.manifest.unknown.keys()):
        raise UsageError(
            f"{store.location} holds {min(unreadable)} in a codec that this release does not know. "
            "Upgrade ccgr-data, or name another root with --to."
        )


def origin_for(store: Store | None, synthetic: Set[bool]) -> Origin:
    """`synthetic` holds, for each source, whether it is marked as synthetic."""
    marks = {*synthetic, store.synthetic} if store else synthetic
    if len(marks) > 1:
        raise UsageError("Synthetic and real sequences cannot share a store. Use another root.")
    return "synthetic" if marks == {True} else "real"


def codec_for(location: Location, store: Store | None, asked: str | None) -> Codec:
    if store is None:  # decoding limits a local store's speed, and bytes limit a remote one's
        return CODECS[asked or ("lz4" if location.folder else "zstd")]
    kept = next(iter(store.manifest.modalities.values())).codec
    if asked not in (None, kept):
        raise UsageError(
            f"A store keeps its codec, and {store.location} has {kept}; got {asked}. "
            f"Leave out --codec, or convert it: `ccgr ingest {store.location} --to NEW --codec "
            f"{asked}`."
        )
    return CODECS[kept]


def mini_for(store: Store | None, offered: Codes, asked: bool | None) -> bool | None:
    """Whether the store is Mini once the `offered` codes are added. None if that is unclear."""
    if store is None:
        return is_surely_mini(offered) if asked is None else asked
    if not len(offered):  # nothing can be mixed, so this is how a record is corrected
        return store.manifest.mini if asked is None else asked
    stored = store.codes()
    suggested = is_surely_mini(stored)
    recorded = suggested if store.manifest.mini is None else store.manifest.mini
    together = np.union1d(stored, offered)
    if recorded is None:
        return is_surely_mini(together) if asked is None else asked
    if asked is None:
        # Second views of Mini's walks show the full set, even when they come one at a time.
        touched = together[np.isin(subject_walks(together), subject_walks(offered))]
        found = is_surely_mini(touched if recorded else offered)
        # If the user overruled what the stored keys suggest, accept more keys like those.
        asked = recorded if found in (None, suggested) else found
    if asked != recorded:
        raise UsageError(
            f"{store.location} holds {EDITIONS[recorded]}, and this would add "
            f"{EDITIONS[not recorded]}. They have different recipes and protocols, so name another "
            f"root with --to. If these sources do belong to {EDITIONS[recorded]}, say "
            f"{_FLAGS[recorded]}. To correct the record, run "
            f"`ccgr ingest --to {store.location} {_FLAGS[not recorded]}` with no source."
        )
    return recorded
