"""Formats 1 to 3, which hold CCGR alone, read as today's. No other file knows their fields.

An old index lacks some columns. Their values are null, and are found from the members if needed.
"""

from contextlib import suppress
from copy import deepcopy
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ccgr_data.catalog.keys import GRID


def upgrade_manifest(document: dict[str, Any]) -> dict[str, Any]:
    """The version stays as it was, which tells a writer that there is more to upgrade."""
    if document.get("version") not in (1, 2, 3):
        return document
    document = deepcopy(document)
    document["partition"] = {"gallery": document.pop("gallery", ())}
    with suppress(LookupError, TypeError, AttributeError):  # validation then names the damage
        for contents in document["modalities"].values():
            contents.setdefault("codec", "zstd")
            for shard in contents["shards"]:
                shard["number"] = shard.pop("subject")
    return document


def upgrade_columns(columns: dict[str, Any]) -> dict[str, Any]:
    """Some of an index's columns, by name."""
    if "walk" not in columns:
        return columns
    columns = dict(columns, condition=columns["walk"])
    subjects = columns["subject"].cast(pa.int32())
    columns["subject"] = pa.DictionaryArray.from_arrays(subjects, GRID.subjects)
    if "content_checksum" not in columns:  # loader states knew these sequences by their members
        columns["state_checksum"] = columns["checksum"]
    elif "state_checksum" in columns:
        state = columns["state_checksum"]
        is_same = pc.equal(state, columns["content_checksum"])
        columns["state_checksum"] = pc.if_else(is_same, None, state)
    return columns
