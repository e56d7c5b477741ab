"""What a run is: a recipe, its data, and where it started. Checkpoints carry this record."""

from textwrap import shorten
from typing import Any

from pydantic import Field

from ccgr_data.catalog.names import Record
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


class Run(Record):
    """The fields with defaults are new in format 2."""

    recipe: Recipe
    root: str
    filters: dict[str, list[Any]]
    subjects: Subjects  #: in the order of the classifier's columns
    sequences: int
    fingerprint: str  #: of the keys and lengths, so the same data may move to another root
    synthetic: bool
    frame_shapes: dict[str, tuple[int, ...]] = Field(default={})  #: as the model sees them
    validation: Subjects = ()
    start: Start | None = None
    #: For each time that it was made longer: the step that it had reached, and its steps before.
    extensions: tuple[tuple[int, int], ...] = ()

    @property
    def seen(self) -> Seen:
        before = self.start.seen if self.start else Seen()
        subjects = tuple(sorted({*self.subjects, *before.among(synthetic=self.synthetic)}))
        return before.model_copy(update={"synthetic" if self.synthetic else "real": subjects})

    def describe_data(self) -> str:
        return (
            f"{self.sequences:,} {'synthetic ' if self.synthetic else ''}{self.recipe.modality} "
            f"sequences of {len(self.subjects)} subjects"
        )

    def differences(self, earlier: "Run") -> dict[str, str]:
        """What makes this another run than `earlier`: a few words for each value that differs."""
        old, new = earlier._identity(), self._identity()
        return {
            name: f"{name} was {_brief(old.get(name))}, now {_brief(new.get(name))}"
            for name in new | old
            if old.get(name) != new.get(name)
        }

    def _identity(self) -> dict[str, object]:
        kind = "synthetic sequences" if self.synthetic else "sequences"
        return {
            **self.recipe.model_dump(),
            **self.filters,
            "validate": len(self.validation) or None,
            "init": self.start and self.start.path,
            "the data": f"{self.sequences:,} {kind} (fingerprint {self.fingerprint})",
        }


def _brief(value: object) -> str:
    text = "not given" if value is None else str(value)
    return shorten(text, 80) if isinstance(value, list) else text
