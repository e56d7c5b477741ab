"""Where embeddings come from."""

from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from math import dist, hypot
from numbers import Integral
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, Field, JsonValue, ValidationInfo, field_validator

from ccgr_data._runtime.names import Record
from ccgr_data.datasets import dataset_named
from ccgr_data.errors import UsageError
from ccgr_data.store.io.location import without_secrets

CCGR = "ccgr"
#: A provenance's `dataset`, before the name of a folder whose dataset was not given.
FOLDER = "the folder "


class Measurement(Record):
    """A few numbers that some code computed, and how far from them it may land when run again."""

    values: tuple[float, ...]
    tolerance: float = 0.0

    @classmethod
    def of(cls, array: Any, tolerance: float = 0.0) -> "Measurement":
        """Of a NumPy array or a tensor."""
        return cls(values=array.ravel().tolist(), tolerance=tolerance)

    def distance(self, other: "Measurement") -> float:
        """As a share of the longer one's length, so at most 2."""
        if len(self.values) != len(other.values):
            return 2.0
        length = max(hypot(*self.values), hypot(*other.values))
        return length and dist(self.values, other.values) / length

    def agrees_with(self, other: "Measurement") -> bool:
        return self.distance(other) <= max(self.tolerance, other.tolerance)


#: What a user's code computes, by name: "embedding", "loss", "transform" and so on.
Fingerprint = dict[str, Measurement]


def differences(a: Fingerprint, b: Fingerprint) -> list[str]:
    """The names that both fingerprints have, and on which they disagree."""
    return [name for name in a if name in b and not a[name].agrees_with(b[name])]


class Provenance(Record):
    """The model behind a set of embeddings. Files and reports carry it.

    Provenance(model="mine", modality="silhouette", trained_on=ds.qualified_subjects)
    """

    model: str
    modality: str = Field(description="Several are joined by commas.")

    dataset: str = Field(default=CCGR, description="What was embedded, as `--dataset` names it.")
    root: Annotated[str, AfterValidator(without_secrets)] | None = Field(
        default=None, description="The store or folder that was embedded, without credentials."
    )
    contents: dict[str, str] = Field(
        default={}, description="A digest of the embedded sequences by modality, where known."
    )
    precision: str | None = Field(default=None, description="That of the embedding.")
    test_transform: str | None = Field(
        default=None, description="Names a transform of the test data that is not the run's own."
    )

    step: int | None = None
    digest: str | None = Field(default=None, description="Of the run's code, recipe and data.")
    run: str | None = Field(
        default=None, description="The absolute path of the run's folder, or of a lone checkpoint."
    )
    training_dataset: str | None = Field(default=None, description="As `--dataset` names it.")
    training_data: str = Field(default="", description="In words.")
    synthetic_training: bool = Field(default=False, description="If it trained on synthetic data.")
    trained_on: tuple[str, ...] | None = Field(
        default=None,
        description="Every subject that the model has seen, as `casia-b:001`. None means unknown. "
        "An int is one of CCGR's, and a bare name is of `training_dataset`, or else of `dataset`.",
    )
    recipe: dict[str, JsonValue] = Field(
        default={}, description="Every setting that tells runs apart, with `seed`."
    )
    fingerprint: Fingerprint = Field(
        default={}, repr=False, description="What the model's code computes with one fixed seed."
    )

    if TYPE_CHECKING:  # `trained_on` takes more than it keeps

        def __init__(self, **fields: Any) -> None: ...

    @field_validator("trained_on", mode="before")
    @classmethod
    def _qualified(cls, subjects: object, known: ValidationInfo) -> object:
        if isinstance(subjects, str) or not isinstance(subjects, Iterable):
            return subjects
        dataset = known.data.get("training_dataset") or known.data.get("dataset", CCGR)
        return tuple(qualified(subject, dataset) for subject in subjects)

    def count_seen(self, subjects: Iterable[int | str]) -> int | None:
        """How many of these subjects the model trained on, if known. Bare names are `dataset`'s."""
        if self.trained_on is None:
            return None
        seen, people = set(self.trained_on), _people_of(self.dataset)
        return sum(  # a bare name may hold a colon too
            qualified(subject, self.dataset) in seen or f"{people}:{subject}" in seen
            for subject in set(subjects)
        )

    def stamp(self) -> dict[str, str]:
        """The run's `digest` and `step`, where known, for the files that are made from it."""
        known = {"digest": self.digest, "step": self.step}
        return {name: str(value) for name, value in known.items() if value is not None}


def qualified(subject: object, dataset: str) -> str:
    """A subject's name with that of its dataset, as in `ds.qualified_subjects`."""
    if isinstance(subject, Integral):
        return f"{CCGR}:{subject:04d}"
    if not isinstance(subject, str):
        raise ValueError(f"a subject is a name, or one of CCGR's numbers; got {subject!r}")
    if ":" in subject:
        return subject
    people = _people_of(dataset)
    return f"{people}:{subject.zfill(4) if people == CCGR else subject}"


@lru_cache
def _people_of(dataset: str) -> str:
    with suppress(UsageError):  # a folder may have any name
        known = dataset_named(dataset)
        return known.same_people_as or known.name
    return dataset
