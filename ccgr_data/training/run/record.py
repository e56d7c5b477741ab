"""What a run is: its code, recipe and data. Checkpoints carry it, and results its digest."""

import base64
import json
import zlib
from collections.abc import Iterable, Mapping
from textwrap import shorten
from typing import Any

import numpy as np
from pydantic import Field

from ccgr_data._runtime.user_code import Code, digest_of
from ccgr_data.catalog.keys import Codes, format_key
from ccgr_data.catalog.names import Record
from ccgr_data.modalities.derived import Description
from ccgr_data.training.recipe import Recipe

Subjects = tuple[int, ...]


class Seen(Record):
    """The subjects that a model has trained on. Synthetic ones share their IDs with real ones."""

    real: Subjects = ()
    synthetic: Subjects = ()
    complete: bool = True  #: false if it descends from weights whose training we do not know

    def among(self, *, synthetic: bool) -> Subjects:
        return self.synthetic if synthetic else self.real


class Start(Record):
    """The checkpoint whose weights a run began with."""

    path: str
    step: int | None
    seen: Seen
    digest: str = ""  #: of the file


class Sequences(Record):
    """Some of a store's sequences: which ones, and a digest of what they hold."""

    count: int
    digest: str
    bitmap: str = Field(repr=False)  #: a bit for each possible key, compressed

    @classmethod
    def of(cls, codes: Codes, digest: str = "") -> "Sequences":
        bits = np.packbits(np.bincount(codes).astype(bool)).tobytes()
        bitmap = base64.b64encode(zlib.compress(bits)).decode()
        return cls(count=len(codes), digest=digest, bitmap=bitmap)

    def keys(self) -> list[str]:
        bits = np.frombuffer(zlib.decompress(base64.b64decode(self.bitmap)), np.uint8)
        return list(map(format_key, np.flatnonzero(np.unpackbits(bits)).tolist()))


class CodeRecord(Record):
    """A user's model, transform or sampler. `user_code.Code` explains the fields."""

    name: str
    digest: str
    files: dict[str, str]
    in_script: bool

    @classmethod
    def of(cls, code: Code) -> "CodeRecord":
        return cls(name=code.name, digest=code.digest, files=code.files, in_script=code.in_script)

    def __str__(self) -> str:
        return f"{self.name} {self.digest[:8]}"

    def changes_since(self, earlier: "CodeRecord") -> str | None:
        """What differs, in a few words. A file may be renamed, and a script may be imported."""
        old, new = set(earlier.files.values()), set(self.files.values())
        is_imported_script = self.in_script != earlier.in_script and self.name == earlier.name
        if self.digest == earlier.digest or (is_imported_script and new and old <= new):
            return None
        if self.name != earlier.name:
            return f"was {earlier.name}, now {self.name}"
        if files := [name for name, digest in self.files.items() if digest not in old]:
            return f"has changed in {', '.join(files)}"
        return f"has changed: {self.name} has other code, or refers to other values"


class TrainingJob(Record):
    """One stretch of training, with what a paper's appendix says about it."""

    first_step: int
    command: str
    versions: dict[str, str]
    device: str
    precision: str
    ranks: int


class Run(Record):
    """Formats 1 and 2 lack the fields that have defaults, or some of them."""

    recipe: Recipe
    root: str
    filters: dict[str, list[Any]]
    subjects: Subjects  #: in the order of the classifier's columns
    sequences: int
    synthetic: bool
    fingerprint: str = ""  #: of the keys and lengths. Only formats 1 and 2 have one.
    frame_shapes: dict[str, tuple[int, ...]] = Field(default={})  #: as the model sees them
    validation: Subjects = ()
    start: Start | None = None
    #: For each time that it was made longer: the step that it had reached, and its steps before.
    extensions: tuple[tuple[int, int], ...] = ()

    mini: bool | None = None
    derived: dict[str, Description] = Field(default={})  #: the recipe's derived modalities
    data: Sequences | None = None
    validation_data: Sequences | None = None
    validate_every: int | None = None
    loader: str = ""  #: those of `Settings.loader` that change the samples, apart from `transform`
    #: By role: model, transform, test_transform or sampler. Built-in models have no entry.
    code: dict[str, CodeRecord] = Field(default={})
    #: Each change that `code_changed` let through, with the step that the run had reached.
    code_changes: tuple[tuple[int, str], ...] = ()
    jobs: tuple[TrainingJob, ...] = ()

    @property
    def predates_digests(self) -> bool:
        """Whether the record is of format 1 or 2, which name neither code nor data contents."""
        return self.data is None

    @property
    def seen(self) -> Seen:
        before = self.start.seen if self.start else Seen()
        subjects = tuple(sorted({*self.subjects, *before.among(synthetic=self.synthetic)}))
        return before.model_copy(update={"synthetic" if self.synthetic else "real": subjects})

    @property
    def precision(self) -> str | None:
        return self.jobs[-1].precision if self.jobs else None

    @property
    def data_digest(self) -> str:
        return "+".join(data.digest for data in (self.data, self.validation_data) if data)

    @property
    def digest(self) -> str:
        return digest_of(json.dumps(self.settings(), sort_keys=True))

    def settings(self) -> dict[str, Any]:
        """All that tells this run from another, as JSON values."""
        others = {
            "synthetic": self.synthetic,
            "data": self.data_digest,
            "validate": len(self.validation),
            "validate_every": self.validate_every,
            "loader": self.loader,
            "init": self.start and f"{self.start.path} {self.start.digest[:8]}".strip(),
            **{"code" if role == "model" else role: str(own) for role, own in self.code.items()},
            "code_changes": [list(change) for change in self.code_changes],
            "extensions": [list(extension) for extension in self.extensions],
        }
        given = {name: value for name, value in others.items() if value}
        return self.recipe.model_dump(mode="json") | {"filters": self.filters} | given

    def describe_data(self) -> str:
        return (
            f"{self.sequences:,} {'synthetic ' if self.synthetic else ''}{self.recipe.modality} "
            f"sequences of {len(self.subjects)} subjects"
        )

    def differences(self, earlier: "Run") -> dict[str, str]:
        """The choices, other than code, in which this run differs from `earlier`."""
        old, new = earlier._choices(), self._choices()
        unrecorded = ("validate_every", "loader") if earlier.predates_digests else ()
        return {
            name: f"{name} was {_brief(old.get(name))}, now {_brief(new.get(name))}"
            for name in new | old
            if old.get(name) != new.get(name) and name not in unrecorded
        }

    def changed_code(self, now: Mapping[str, CodeRecord], roles: Iterable[str]) -> dict[str, str]:
        """For each of these roles whose code is not the run's, what differs."""
        changes: dict[str, str | None] = {}
        for role in () if self.predates_digests else roles:
            old, new = self.code.get(role), now.get(role)
            if old and new:
                changes[role] = new.changes_since(old)
            elif old or new:
                before, after = (own.name if own else "not given" for own in (old, new))
                changes[role] = f"was {before}, now {after}"
        return {role: f"the {role} {change}" for role, change in changes.items() if change}

    def _choices(self) -> dict[str, object]:
        return {
            **self.recipe.model_dump(mode="json"),
            **self.filters,
            "validate": len(self.validation) or None,
            "validate_every": self.validate_every,
            "loader": self.loader or None,
            "init": self.start and self.start.path,
            "the data": "synthetic" if self.synthetic else "real",
        }


def _brief(value: object) -> str:
    text = "not given" if value is None else str(value)
    return shorten(text, 80) if isinstance(value, list) else text
