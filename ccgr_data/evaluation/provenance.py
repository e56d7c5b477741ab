"""Where embeddings come from."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import AfterValidator, Field, JsonValue

from ccgr_data.catalog.names import Record
from ccgr_data.store.io.location import without_secrets

CCGR = "ccgr"


class Provenance(Record):
    """The model behind a set of embeddings. Files and reports carry it.

    Provenance(model="mine", modality="silhouette", trained_on=ds.subjects)
    """

    model: str
    modality: str = Field(description="Several are joined by commas.")
    step: int | None = None
    digest: str | None = Field(default=None, description="Of the run's code, recipe and data.")
    run: str | None = Field(
        default=None, description="The absolute path of the run's folder, or of a lone checkpoint."
    )
    trained_on: tuple[int, ...] | None = Field(
        default=None, description="Every CCGR subject that the model has seen. None means unknown."
    )
    training_data: str = Field(default="", description="In words.")
    recipe: dict[str, JsonValue] = Field(
        default={}, description="Every setting that tells runs apart, with `seed`."
    )
    dataset: str = Field(
        default=CCGR,
        description="What was embedded. Another dataset's keys are any subject/condition/view.",
    )
    root: Annotated[str, AfterValidator(without_secrets)] | None = Field(
        default=None, description="The store or folder that was embedded, without credentials."
    )

    def count_seen(self, subjects: Iterable[int]) -> int | None:
        """How many of these CCGR subjects the model trained on, if that is known."""
        return None if self.trained_on is None else len(set(self.trained_on) & set(subjects))

    def stamp(self) -> dict[str, str]:
        """The run's `digest` and `step`, where known, for the files that are made from it."""
        known = {"digest": self.digest, "step": self.step}
        return {name: str(value) for name, value in known.items() if value is not None}
