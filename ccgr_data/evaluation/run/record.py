"""What a run is: its code, recipe and data. run.json and each checkpoint hold this record."""

import base64
import json
import zlib
from textwrap import shorten
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ccgr_data._runtime.names import Record
from ccgr_data._runtime.user_code import digest_of
from ccgr_data.evaluation.provenance import Fingerprint, Provenance
from ccgr_data.modalities.derived import Description

FORMAT = 4

#: Names with their dataset's, such as "casia-b:001".
Subjects = tuple[str, ...]


class TrainedSubjects(Record):
    """The subjects that a model has trained on. Synthetic ones share their names with real ones."""

    real: Subjects = ()
    synthetic: Subjects = ()
    complete: bool = True  #: false if it descends from weights whose training we do not know

    def among(self, *, synthetic: bool) -> Subjects:
        return self.synthetic if synthetic else self.real


class InitCheckpoint(Record):
    """The checkpoint whose weights a run began with."""

    path: str
    step: int | None
    seen: TrainedSubjects
    digest: str = ""  #: of the file


class SequenceIds(Record):
    """Some of a store's sequences: which ones, and a digest of what they hold."""

    count: int
    digest: str
    #: The gaps between the sorted `ds.ids`, compressed. run.json leaves them out.
    gaps: str = Field(default="", repr=False)

    @classmethod
    def of(cls, ids: NDArray[Any], digest: str) -> "SequenceIds":
        gaps = np.diff(np.sort(ids), prepend=0).astype("<i8").tobytes()
        packed = base64.b64encode(zlib.compress(gaps)).decode()
        return cls(count=len(ids), digest=digest, gaps=packed)

    def ids(self) -> NDArray[np.int64]:
        return np.frombuffer(zlib.decompress(base64.b64decode(self.gaps)), "<i8").cumsum()


class SourceHash(Record):
    """The syntax of a user's model, transform or sampler. `user_code.Source` has the details."""

    name: str
    digest: str
    files: dict[str, str]
    definitions: str = ""

    def __str__(self) -> str:
        return f"{self.name} {self.digest[:8]}"


class ArraySpec(Record):
    """Enough about an array to make up one like it."""

    shape: tuple[int, ...]
    dtype: str
    low: float
    high: float


SampleSpec = dict[str, ArraySpec | str | bool | int | float]


class TrainingJob(Record):
    """One stretch of training, with what a paper's appendix says about it."""

    first_step: int
    command: str
    versions: dict[str, str]
    device: str
    precision: str
    ranks: int


class ValidationScores(Record):
    step: int
    rank1: float
    map: float


class Run(Record):
    """What an earlier release did not record is None or empty."""

    #: Marks the run's results. It is renewed by a recorded change, and by nothing else.
    digest: str | None = None
    step: int | None = None
    validation: ValidationScores | None = None  #: the best so far

    recipe: dict[str, Any]  #: the fields of a `Recipe`
    start: InitCheckpoint | None = None

    dataset: str | None = None
    root: str = ""
    synthetic: bool = False
    filters: dict[str, list[Any]] = Field(default={})
    loader: str = ""  #: those of `Settings.loader` that change the samples, apart from `transform`
    sequences: int = 0
    data: SequenceIds | None = None
    validation_data: SequenceIds | None = None
    validate_every: int | None = None
    frame_shapes: dict[str, tuple[int, ...]] = Field(default={})  #: as the model sees them
    derived: dict[str, Description] = Field(default={})  #: the recipe's derived modalities

    #: By role: model, transform, test_transform or sampler. Built-in models have no entry.
    code: dict[str, SourceHash] = Field(default={})
    fingerprint: Fingerprint = Field(default={})  #: of that code, with seed 0 and no training
    #: The form of a test sample: as "stored", and as "tested" after the test_transform.
    samples: dict[str, SampleSpec] = Field(default={})

    #: For each time that it was made longer: the step that it had reached, and its steps before.
    extensions: tuple[tuple[int, int], ...] = ()
    #: Each change that `code_changed` let through, with the step that the run had reached.
    code_changes: tuple[tuple[int, str], ...] = ()
    jobs: tuple[TrainingJob, ...] = ()

    subjects: Subjects = ()  #: in the order of the classifier's columns
    validation_subjects: Subjects = ()

    @property
    def scored_step(self) -> int | None:
        """The step of the checkpoint that `embed` would use."""
        return self.validation.step if self.validation else self.step

    @property
    def seen(self) -> TrainedSubjects:
        before = self.start.seen if self.start else TrainedSubjects()
        subjects = tuple(sorted({*self.subjects, *before.among(synthetic=self.synthetic)}))
        return before.model_copy(update={"synthetic" if self.synthetic else "real": subjects})

    @property
    def precision(self) -> str | None:
        return self.jobs[-1].precision if self.jobs else None

    @property
    def data_digest(self) -> str:
        return "+".join(data.digest for data in (self.data, self.validation_data) if data)

    def replace(self, **fields: object) -> "Run":
        return self.model_copy(update=fields)

    def with_new_digest(self) -> "Run":
        results = {name: measured.values for name, measured in self.fingerprint.items()}
        identity = self.settings() | ({"fingerprint": results} if results else {})
        return self.replace(digest=digest_of(json.dumps(identity, sort_keys=True)))

    def settings(self) -> dict[str, Any]:
        """All that was chosen for this run, as JSON values."""
        code = {"code" if role == "model" else role: str(one) for role, one in self.code.items()}
        others = {
            "synthetic": self.synthetic,
            "data": self.data_digest,
            "validate": len(self.validation_subjects),
            "validate_every": self.validate_every,
            "loader": self.loader,
            "init": self.start and f"{self.start.path} {self.start.digest[:8]}".strip(),
            **code,
            "code_changes": [list(change) for change in self.code_changes],
            "extensions": [list(extension) for extension in self.extensions],
        }
        given = {name: value for name, value in others.items() if value}
        return self._recipe_as_json() | {"filters": self.filters} | given

    def provenance(self, *, synthetic: bool, **fields: Any) -> Provenance:
        """Of the run's results on real or `synthetic` data. `fields` add to it, or replace."""
        seen = self.seen
        known = {
            "model": self.recipe["model"],
            "modality": self.recipe["modality"],
            "step": self.scored_step,
            "digest": self.digest,
            "training_dataset": self.dataset,
            "training_data": self.describe_data(),
            "synthetic_training": self.synthetic,
            "trained_on": seen.among(synthetic=synthetic) if seen.complete else None,
            "recipe": self.settings(),
            "fingerprint": self.fingerprint,
        }
        return Provenance(**known | fields)

    def describe_data(self) -> str:
        return (
            f"{self.sequences:,} {'synthetic ' * self.synthetic}{self.recipe['modality']} "
            f"sequences of {len(self.subjects):,} subjects"
        )

    def differences(self, earlier: "Run") -> dict[str, str]:
        """The choices, other than code, in which this run differs from `earlier`."""
        old, new = earlier._choices(), self._choices()
        unrecorded = () if earlier.data else ("validate_every", "loader")
        return {
            name: f"{name} was {_brief(old.get(name))}, now {_brief(new.get(name))}"
            for name in new | old
            if old.get(name) != new.get(name) and name not in unrecorded
        }

    def _choices(self) -> dict[str, object]:
        return {
            **self._recipe_as_json(),
            **self.filters,
            "validate": len(self.validation_subjects) or None,
            "validate_every": self.validate_every,
            "loader": self.loader or None,
            "init": self.start and self.start.path,
            "the data": "synthetic" if self.synthetic else "real",
        }

    def _recipe_as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", include={"recipe"})["recipe"]


def _brief(value: object) -> str:
    text = "not given" if value is None else str(value)
    return shorten(text, 80) if isinstance(value, list) else text
