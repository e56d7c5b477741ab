"""The kinds of dataset that can be embedded, each in the one form that embedding needs."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn
from torch.utils.data import Subset

from ccgr_data import Frames, GaitDataset
from ccgr_data._runtime.ranks import current_rank
from ccgr_data.errors import UsageError
from ccgr_data.evaluation import scoring_options
from ccgr_data.evaluation.provenance import FOLDER
from ccgr_data.interop import SequenceFolder
from ccgr_data.loading import Indexed, Sample
from ccgr_data.modalities import MODALITIES, Modality
from ccgr_data.modalities.derived import Derived
from ccgr_data.training.models.declaration import declaration_of
from ccgr_data.training.preparation import InputSpec, input_spec_of
from ccgr_data.training.settings import Transform


@dataclass(frozen=True)
class SampleSource:
    samples: Iterable[Sample]  #: this rank's share
    total: int  #: sequences over all ranks
    modalities: Mapping[str, Modality]
    transform: Transform | None = None  #: what the samples have been through
    frames: Frames | None = None  #: how they were cut, if they are clips
    may_repeat: bool = False
    may_skip: bool = False

    options: Mapping[str, Any] = field(default_factory=dict)  #: for `write_embeddings`
    where: Mapping[str, str] = field(default_factory=dict)  #: a `Provenance`'s dataset and root
    subjects: Sequence[str] = ()  #: with their dataset's name, where that is known
    contents: Callable[[], dict[str, str]] = dict  #: digests, which may take a pass over the data

    def transformed(self, transform: Transform | None) -> "SampleSource":
        if transform and self.transform:
            raise UsageError("The dataset has a transform already. Give only one.")
        if transform is None:
            return self
        return replace(self, samples=map(transform, self.samples), transform=transform)


def samples_of(ds: Any, model: nn.Module, threads: int | None = None) -> SampleSource:
    """The dataset's samples, prepared as the model's training data was, or a `UsageError`."""
    if isinstance(ds, GaitDataset):
        return _store(ds, model, threads)
    if isinstance(ds, SequenceFolder):
        return _folder(ds, model, threads)
    return _map_style(ds, input_spec_of(model))


def scoring_of(model: nn.Module, ds: GaitDataset) -> dict[str, Any]:
    """The `metric` and `flatten` with which the model is scored on this dataset."""
    declared = declaration_of(model)
    is_full_set = ds.dataset.name == "ccgr"
    return {"metric": declared.metric, "flatten": declared.flatten_on_full and is_full_set}


def _store(ds: GaitDataset, model: nn.Module, threads: int | None) -> SampleSource:
    modalities = input_spec_of(model).modalities_in(ds)
    options = {"synthetic": ds.synthetic, "people": ds.people}
    return SampleSource(
        ds.samples(threads=threads),
        len(ds.table),
        modalities,
        ds.preparation.transform,
        ds.preparation.frames,
        may_repeat=True,
        options=options | scoring_options(ds.dataset, ds.filters) | scoring_of(model, ds),
        where={"dataset": ds.dataset.name, "root": ds.root},
        subjects=ds.qualified_subjects,
        contents=lambda: {name: ds.contents_digest(name) for name in modalities},
    )


def _folder(given: SequenceFolder, model: nn.Module, threads: int | None) -> SampleSource:
    ds = given.prepared(**input_spec_of(model).folder_arguments(type(model), given.modality))
    # A folder's name says nothing certain about its dataset.
    name, options = FOLDER + ds.path.resolve().name, {}
    if ds.dataset:
        name = ds.dataset.name
        partition = ds.partition or ds.dataset.partition
        options = scoring_options(replace(ds.dataset, partition=partition))
    subjects = {key.partition("/")[0] for key in ds.keys}
    return SampleSource(
        ds.samples(threads=threads),
        len(ds),
        {ds.modality: MODALITIES[ds.modality]},
        may_skip=ds.skip_bad,
        options=options | {"synthetic": ds.synthetic},
        where={"dataset": name, "root": str(ds.path)},
        subjects=list(map(ds.dataset.qualified, subjects)) if ds.dataset else (),
        contents=lambda: {f"{ds.modality} files": ds.contents_digest()},  # not a store's digest
    )


def _map_style(ds: Any, spec: InputSpec) -> SampleSource:
    first: Any = ds[0] if isinstance(ds, Sized) and hasattr(ds, "__getitem__") and len(ds) else None
    modalities = _modalities_in(first, spec) if isinstance(first, Mapping) else {}
    if not (modalities and "key" in first):
        raise UsageError(
            "embed_model takes a GaitDataset, a SequenceFolder, or a map-style dataset whose "
            f'samples are dicts with a "key" and frames under a name such as "silhouette"; '
            f"got {ds!r:.80}."
        )
    rank, world_size = current_rank()
    samples = map(ds.__getitem__, range(rank, len(ds), world_size))
    where = {} if "walk" in first else {"dataset": type(ds).__name__}  # only CCGR has walks
    source, whole = SampleSource(samples, len(ds), modalities, where=where), ds
    while isinstance(whole, Subset):
        whole = whole.dataset
    if isinstance(whole, GaitDataset | Indexed):
        spec.modalities_in(whole)
        return replace(
            source, transform=whole.preparation.transform, frames=whole.preparation.frames
        )
    return source


def _modalities_in(sample: Mapping[str, Any], spec: InputSpec) -> dict[str, Modality]:
    """The run's modalities or, without a run, the built-in ones that the sample has."""
    if not (run := spec.run):
        return {name: modality for name, modality in MODALITIES.items() if name in sample}
    spec.check_present(sample)
    known = {**MODALITIES, **{name: Derived(name, one) for name, one in run.derived.items()}}
    return {name: known[name] for name in spec.modalities}
