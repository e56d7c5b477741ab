"""The kinds of dataset that can be embedded, each in the one form that embedding needs."""

from collections.abc import Iterable, Mapping, Sized
from typing import Any, NamedTuple

from torch import nn

from ccgr_data import CCGR
from ccgr_data._runtime.ranks import current_rank
from ccgr_data.catalog.presets import DRAWS
from ccgr_data.errors import UsageError
from ccgr_data.interop import SequenceFolder
from ccgr_data.loading import Sample
from ccgr_data.modalities import MODALITIES, Modality
from ccgr_data.modalities.derived import Derived
from ccgr_data.training.models.declaration import declaration_of
from ccgr_data.training.recipe import Recipe
from ccgr_data.training.run.record import Run
from ccgr_data.training.settings import Settings


class SampleSource(NamedTuple):
    samples: Iterable[Sample]  #: this rank's share
    total: int  #: sequences over all ranks
    modalities: Mapping[str, Modality]
    options: dict[str, Any]  #: for scoring, as an embeddings file records them
    where: dict[str, str]  #: the `root` and `dataset` of a `Provenance`
    synthetic: bool = False
    may_repeat: bool = False
    may_skip: bool = False

    @property
    def provenance(self) -> dict[str, Any]:
        return {"modality": ",".join(self.modalities), **self.where}


def source_of(ds: Any, model: nn.Module, run: Run | None, settings: Settings) -> SampleSource:
    if isinstance(ds, CCGR):
        samples, options = ds.samples(threads=settings.threads), scoring_options(model, ds)
        where = {"root": ds.root}
        return SampleSource(
            samples, len(ds.table), ds.modalities, options, where, ds.synthetic, True
        )

    metric = {"metric": declaration_of(model).metric}
    if isinstance(ds, SequenceFolder):
        own: Iterable[Any] = ds.samples(threads=settings.threads)
        own = map(settings.test_transform, own) if settings.test_transform else own
        where = {"root": str(ds.path), "dataset": ds.path.name.replace("ccgr", "CCGR")}
        modalities = {str(ds.modality): MODALITIES[str(ds.modality)]}
        return SampleSource(own, len(ds), modalities, metric, where, may_skip=ds.skip_bad)

    first: Any = ds[0] if isinstance(ds, Sized) and hasattr(ds, "__getitem__") and len(ds) else None
    modalities = _modalities_in(first, run) if isinstance(first, Mapping) else {}
    if not (modalities and "key" in first):
        raise UsageError(
            "embed_model takes a CCGR, a SequenceFolder, or a map-style dataset whose samples are "
            f'dicts with a "key" and frames under a name such as "silhouette"; got {ds!r:.80}.'
        )
    rank, world_size = current_rank()
    own = map(ds.__getitem__, range(rank, len(ds), world_size))
    where = {} if "walk" in first else {"dataset": type(ds).__name__}  # only CCGR has walks
    return SampleSource(own, len(ds), modalities, metric, where)


def _modalities_in(sample: Mapping[str, Any], run: Run | None) -> dict[str, Modality]:
    """The run's modalities if the sample has them all, or else the built-in ones that it has."""
    if run and all(name in sample for name in run.recipe.modalities):
        derived = {name: Derived(name, description) for name, description in run.derived.items()}
        return {name: derived.get(name) or MODALITIES[name] for name in run.recipe.modalities}
    return {name: modality for name, modality in MODALITIES.items() if name in sample}


def scoring_options(model: nn.Module | type[nn.Module], ds: CCGR) -> dict[str, Any]:
    """How the model is scored on this data, as an embeddings file records it."""
    declared = declaration_of(model)
    one_probe = ds.filters.get("preset", [None])[0] in DRAWS
    return {
        "metric": declared.metric,
        "flatten": declared.flatten_on_full and not ds.mini,
        "gallery": ds.gallery if ds.mini and ds.gallery and not one_probe else None,
        "one_probe": one_probe,
        "people": ds.people,
    }


def preparation(recipe: Recipe, run: Run | None) -> dict[str, Any]:
    """The arguments with which `SequenceFolder` and `prepare_walk` make the run's frames."""
    if recipe.modality not in MODALITIES:
        raise UsageError(
            f"A folder or a walk gives one of {', '.join(MODALITIES)}, but the model takes "
            f"{recipe.modality}. Give embed_model a dataset that makes those."
        )
    if MODALITIES[recipe.modality].may_be_video:
        return {"modality": recipe.modality, "rgb_size": recipe.rgb_size, "rgb_fit": recipe.rgb_fit}
    is_image = MODALITIES[recipe.modality].is_image
    shape = run.frame_shapes.get(recipe.modality) if run and is_image else None
    return {"modality": recipe.modality, "frame_size": shape}
