"""manifest.json: what a store holds. It is written last, so it names only whole files."""

import json
import operator
from typing import Annotated, Final, Literal

from pydantic import (
    Field,
    JsonValue,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from ccgr_data._runtime.names import Record
from ccgr_data.catalog.subjects import LAST_SUBJECT, Person
from ccgr_data.datasets import Partition, Protocol
from ccgr_data.errors import DataError
from ccgr_data.modalities import MODALITIES, check_derived_name
from ccgr_data.modalities.derived import Description
from ccgr_data.store.format.codecs import CODECS
from ccgr_data.store.format.limits import MAX_METADATA_BYTES
from ccgr_data.store.format.upgrade import upgrade_manifest

MANIFEST = "manifest.json"
FORMAT_VERSION: Final = 4

Origin = Literal["real", "synthetic"]
SubjectId = Annotated[int, Field(ge=1, le=LAST_SUBJECT)]
ShardNumber = Annotated[int, Field(ge=1, lt=10**7)]


class File(Record):
    """A file of the store. The pattern keeps its path inside the root."""

    path: str = Field(pattern="^[a-z][0-9a-z_]{0,31}/[0-9a-z][0-9a-z.-]{0,63}$")
    size: int = Field(ge=1, le=2**42)
    sha256: str = Field(pattern="^[0-9a-f]{64}$")


class Shard(File):
    """A WebDataset tar with the sequences of one or more subjects, in one modality."""

    number: ShardNumber
    sequences: int = Field(ge=1, le=10**7)


class Index(File):
    """A Parquet table with the byte range of each of a modality's sequences."""

    size: int = Field(ge=1, le=MAX_METADATA_BYTES)
    checksum: int = Field(ge=0, lt=2**32, description="CRC-32 of the file.")


class Contents(Record):
    """One modality's files."""

    codec: str = Field(description="How its arrays are compressed.")
    derived: Description | None = Field(default=None, description="Null for a built-in modality.")
    stretched: bool = Field(
        default=False, description="Whether its files were known to be crops stretched to a square."
    )
    index: Index
    shards: tuple[Shard, ...] = Field(min_length=1)

    @model_validator(mode="after")
    def _check_order(self) -> "Contents":
        numbers = [shard.number for shard in self.shards]
        if numbers != sorted(set(numbers)):
            raise ValueError("shards must be in the order of their numbers, and each appear once")
        return self

    @property
    def sequences(self) -> int:
        return sum(shard.sequences for shard in self.shards)


class SkippedFile(Record):
    """A source file or folder that could not be ingested."""

    source: str = Field(description="Its path inside the source.")
    cause: str
    modality: str | None = None
    key: str | None = None


class Names(Record):
    """Those of a dataset other than CCGR, in text order."""

    subjects: tuple[str, ...] = Field(min_length=1)
    conditions: tuple[str, ...] = Field(min_length=1)
    views: tuple[str, ...] = Field(min_length=1)
    shards: tuple[ShardNumber, ...] = Field(description="The number of each subject's shard.")

    @model_validator(mode="after")
    def _check_lists(self) -> "Names":
        for names in (self.subjects, self.conditions, self.views):
            if not all(map(operator.lt, ("", *names), names)) or "/" in "".join(names):
                raise ValueError("names must be in text order, appear once, and have no /")
        if len(self.shards) != len(self.subjects):
            raise ValueError("each subject needs one shard")
        return self


class Manifest(Record):
    """The table of contents of a store."""

    format: Literal["ccgr-data"] = "ccgr-data"
    version: Literal[1, 2, 3, 4] = FORMAT_VERSION
    origin: Origin
    dataset: str = Field(default="ccgr", description="CCGR-Mini's is ccgr too.")
    mini: bool | None = Field(
        default=None, description="Whether it is CCGR-Mini. Null while its keys do not tell."
    )
    joins: tuple[str, ...] = Field(default=(), description="The datasets of a joint training set.")
    modalities: dict[str, Contents] = Field(min_length=1)
    names: Names | None = Field(default=None, description="Null for CCGR, which has its catalog.")
    partition: Partition = Field(default=Partition(), description="Empty: the dataset's usual one.")
    protocol: Protocol | None = Field(default=None, description="Null: the dataset's usual one.")
    people: dict[SubjectId, Person] = Field(default={}, description="The user's subject table.")
    gaps: tuple[SkippedFile, ...] = Field(default=(), description="What --skip-bad accepted.")
    #: The entries of `modalities` whose name or codec this release does not know, unchanged.
    unknown: SkipJsonSchema[dict[str, JsonValue]] = Field(default={}, exclude=True)

    @field_validator("modalities")
    @classmethod
    def _check_names(cls, modalities: dict[str, Contents]) -> dict[str, Contents]:
        for name, contents in modalities.items():
            if contents.derived:
                check_derived_name(name)
        return modalities

    def to_bytes(self) -> bytes:
        document = self.model_dump(mode="json")
        document["modalities"] |= self.unknown
        data = json.dumps(document, indent=1).encode()
        if len(data) > MAX_METADATA_BYTES:
            raise DataError(f"{len(self.gaps):,} gaps are too many to record. Fix the source.")
        return data


def parse_manifest(data: bytes, where: str) -> Manifest:
    if len(data) > MAX_METADATA_BYTES:
        raise DataError(f"{where} is larger than the limit of {MAX_METADATA_BYTES:,} bytes.")
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{where} is not valid JSON: {error}.") from None
    if not isinstance(document, dict) or document.get("format") != "ccgr-data":
        raise DataError(f"{where} is not the manifest of a ccgr-data store.")
    version = document.get("version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise DataError(
            f"{where} is in format version {version}, and this release reads up to version "
            f"{FORMAT_VERSION}. Upgrade ccgr-data."
        )
    if isinstance(entries := document.get("modalities"), dict):
        known = {name: entry for name, entry in entries.items() if _is_known(name, entry)}
        unknown = {name: entry for name, entry in entries.items() if name not in known}
        if unknown and not known:
            raise DataError(
                f"{where} lists only modalities or codecs that this release does not know: "
                f"{', '.join(unknown)}. Upgrade ccgr-data."
            )
        document |= {"modalities": known, "unknown": unknown}
    try:
        return Manifest.model_validate(upgrade_manifest(document))
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise DataError(f"{where} is damaged at {field}: {first['msg']}.") from None


def _is_known(modality: str, entry: JsonValue) -> bool:
    """A damaged entry counts as known, so that its damage is reported."""
    fields = entry if isinstance(entry, dict) else {}
    if isinstance(codec := fields.get("codec"), str) and codec not in CODECS:
        return False
    return modality in MODALITIES or fields.get("derived") is not None
