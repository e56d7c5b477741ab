"""How a trained model's input is prepared. Every way of embedding applies this, or refuses."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any, cast

from torch import nn

from ccgr_data import Frames, GaitDataset
from ccgr_data._runtime.user_code import source_of
from ccgr_data.errors import DataError, UsageError
from ccgr_data.evaluation.run.record import Run
from ccgr_data.loading import Indexed, Sample
from ccgr_data.modalities import MODALITIES
from ccgr_data.modalities.derived import Derived
from ccgr_data.roots import Root, open_store
from ccgr_data.training.data import frame_shapes, whole_sequences
from ccgr_data.training.inputs import Modalities
from ccgr_data.training.recipe import Recipe
from ccgr_data.training.run.checkpoint import Checkpoint
from ccgr_data.training.run.code import is_test_transform
from ccgr_data.training.settings import Settings, Transform

_ATTRIBUTE = "_ccgr_input_spec"  # on the module itself, so that its copies have it too


@dataclass(frozen=True)
class InputSpec:
    """For a module that comes from no checkpoint it is empty, and refuses nothing."""

    recipe: Recipe | None = None  #: has the modalities, and the size and fit of RGB
    run: Run | None = None  #: has the frame shapes, derived modalities and `test_transform`

    @property
    def modalities(self) -> list[str]:
        return self.recipe.modalities if self.recipe else []

    def test_set(self, root: Root, filters: Mapping[str, Any], settings: Settings) -> GaitDataset:
        """By default, a store's whole test split.

        The filters of training do not apply, so runs on different data are scored alike. The
        exception is a preset of Table 4, which stands for a whole dataset with its own test split.
        """
        run, recipe, chosen = self.run, cast(Recipe, self.recipe), {"split": "test"}
        preset = run.filters.get("preset", [""])[0] if run else ""
        if run and preset and not preset.startswith("covariates"):
            is_same = run.dataset in (None, open_store(root, **settings.access).dataset.name)
            chosen |= {"preset": preset} if is_same else {}
        ds = whole_sequences(recipe, root, settings, **{**chosen, **filters})
        seen = {*run.seen.among(synthetic=ds.synthetic)} & {*ds.qualified_subjects} if run else ()
        if seen and "split" not in filters:
            raise UsageError(
                f"The run trains on {len(seen)} of the test subjects, such as {min(seen)}, so a "
                "score on them would mislead. To embed them anyway: ccgr embed RUN --split test"
            )
        self.modalities_in(ds)
        transformed = settings.test_transform is not None
        for name, shape in frame_shapes(ds, transformed=transformed, what="test set").items():
            self._check_shape(name, shape, "the test set's")
        return ds

    def folder_arguments(self, network: type[nn.Module], name: str | None = None) -> dict[str, Any]:
        """The arguments with which `SequenceFolder` and `prepare_walk` make the model's frames.

        Without a checkpoint, they are those that the class declares for the modality `name`.
        """
        recipe = self.recipe or Recipe.paper(network, modality=name)
        if not (modality := MODALITIES.get(recipe.modality)):
            raise UsageError(
                f"A folder or a walk gives one of {', '.join(MODALITIES)}, but the model takes "
                f"{recipe.modality}. Ingest the folder and embed the store, or give embed_model a "
                "dataset that makes those."
            )
        if modality.may_be_video:
            return {"modality": modality.name, **_rgb_arguments(recipe)}
        shape = self.run.frame_shapes.get(modality.name) if self.run and modality.is_image else None
        return {"modality": modality.name, "frame_size": shape}

    def modalities_in(self, ds: GaitDataset | Indexed) -> Modalities:
        """Those that the model takes. Refuses a dataset that makes their frames another way."""
        self.check_present(ds.modalities)
        taken = (
            {name: ds.modalities[name] for name in self.modalities} if self.run else ds.modalities
        )
        for name, modality in taken.items():
            if self.recipe and modality.may_be_video:
                needed, given = _rgb_arguments(self.recipe), _rgb_arguments(ds.preparation)
                if needed != given:
                    raise UsageError(
                        f"The model takes {name} with {_keywords(needed)}, but the dataset has "
                        f"{_keywords(given)}. Open it with the model's."
                    )
            trained = self.run.derived.get(name) if self.run else None
            stored = modality.description if isinstance(modality, Derived) else None
            if trained and stored and not trained.same_function(stored):
                raise UsageError(
                    f"The {name} of this store was made by another function than the {name} that "
                    f"the model trained on ({trained.function or 'from files'}). Derive it again "
                    "as it was for the run."
                )
        return taken

    def check_present(self, names: Container[str]) -> None:
        if self.run and (absent := [name for name in self.modalities if name not in names]):
            raise UsageError(
                f"The model trained on {absent[0]}, which the dataset does not load. Open it with "
                f"modality={','.join(self.modalities)!r}. To test on another modality on purpose, "
                "call embed(run, out, modality=...)."
            )

    def check_transform(self, transform: Transform | None) -> None:
        if self.run and transform is None and (used := self.run.code.get("test_transform")):
            raise UsageError(
                f"The run is tested with the test_transform {used.name}. Give it again: as "
                "--test-transform FILE.py:NAME, in the settings of embed, or as the transform of "
                "embed_model or embed_sequence."
            )

    def departures(self, transform: Transform | None, frames: Frames | None) -> str | None:
        """What a user does to the test data on purpose, and the model's run does not."""
        if self.recipe is None:
            return None
        names = [repr(frames)] if frames else []
        if transform and not (self.run and is_test_transform(self.run, transform)):
            source = source_of(transform)
            names.append(f"{source.name} {source.digest[:8]}")
        return " and ".join(names) or None

    def checked(self, sample: Sample, modalities: Modalities) -> Sample:
        """The sample, if its frames have the shape that the model trained on."""
        for name, modality in modalities.items():
            cut: Callable[[Any], Any] = modality.crop
            self._check_shape(name, cut(sample[name]).shape[1:], f"those of {sample['key']}")
        return sample

    def _check_shape(self, name: str, shape: tuple[int, ...], whose: str) -> None:
        trained = self.run and self.run.frame_shapes.get(name)
        if trained and tuple(shape) != trained:
            before, now = (" x ".join(map(str, sides)) for sides in (trained, shape))
            raise DataError(
                f"The model trains on {name} frames of {before} once cut, but {whose} are {now}, "
                "so a score would mislead. Ingest both at one size, or resize them with a "
                "test_transform."
            )


def prepared_model(checkpoint: Checkpoint, modality: str | None = None) -> nn.Module:
    """A checkpoint's model, with its `InputSpec`. `modality` replaces the one that it knows."""
    model, recipe = checkpoint.build(), checkpoint.recipe
    if modality:
        chosen = Recipe.paper(type(model), modality=modality).modality
        recipe = recipe.model_copy(update={"modality": chosen})
    setattr(model, _ATTRIBUTE, InputSpec(recipe, checkpoint.run))
    return model


def input_spec_of(model: nn.Module) -> InputSpec:
    return vars(model).get(_ATTRIBUTE) or InputSpec()


def _rgb_arguments(chosen: Any) -> dict[str, Any]:
    return {"rgb_size": chosen.rgb_size, "rgb_fit": chosen.rgb_fit}


def _keywords(arguments: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in arguments.items())
