"""Embedding with a trained model: a store, a folder or one walk, on one rank or many."""

from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import Dataset

from ccgr_data import GaitDataset
from ccgr_data._runtime.devices import Device, compute_device
from ccgr_data._runtime.files import AnyPath, user_path
from ccgr_data._runtime.names import choose
from ccgr_data._runtime.progress import progress
from ccgr_data._runtime.ranks import current_rank, gather
from ccgr_data.errors import UsageError
from ccgr_data.evaluation import Provenance, write_embeddings
from ccgr_data.evaluation.report.files import BEST
from ccgr_data.interop import SequenceFolder, prepare_walk
from ccgr_data.loading import Sample
from ccgr_data.modalities import MODALITIES
from ccgr_data.roots import Root, open_store, recorded_root
from ccgr_data.training.distributed import in_rank_order, on_first_rank, print_on_rank0, working_on
from ccgr_data.training.inference import EmbeddedRows, embed_samples, embedding_precision
from ccgr_data.training.models.declaration import declaration_of, method_of
from ccgr_data.training.models.registry import Model, name_of
from ccgr_data.training.preparation import input_spec_of, prepared_model
from ccgr_data.training.run.checkpoint import Checkpoint, load_checkpoint
from ccgr_data.training.run.code import checked
from ccgr_data.training.run.folder import saving
from ccgr_data.training.settings import PRECISIONS, Settings, Transform
from ccgr_data.training.sources import SampleSource, samples_of


def load_model(
    location: AnyPath,
    model: Model | None = None,
    *,
    model_args: Mapping[str, Any] | None = None,
    code_changed: bool = False,
) -> nn.Module:
    """The model of a run, of one of its checkpoints or of OpenGait's, on the CPU, in eval mode.

    For a model of your own, pass its class again: opening a run never imports code. A class that
    computes something else with these weights is refused, unless `code_changed`.
    """
    checkpoint = load_checkpoint(location, model, model_args)
    return prepared_model(checked(checkpoint, code_changed=code_changed, syntax=False))


def embed(
    run: AnyPath,
    out: AnyPath,
    root: "Root | SequenceFolder" = None,
    *,
    model: Model | None = None,
    model_args: Mapping[str, Any] | None = None,
    modality: str | None = None,
    filters: Mapping[str, Any] | None = None,
    code_changed: bool = False,
    settings: Settings | None = None,
) -> int:
    """Embed the test set with a run or a checkpoint, for `evaluate`. Returns how many sequences.

    `root` and `modality` are by default those that the run trained on. `filters` narrow the test
    set, or with `split`, choose another. For a model of your own, pass its class as `model`.
    """
    path, settings = _npz_path(out), settings or Settings()
    if isinstance(root, SequenceFolder) and filters:
        raise UsageError("Filters select from a store. Narrow a folder with --partition.")
    with working_on(settings.device) as device:
        checkpoint = load_checkpoint(run, model, model_args, shared=True)
        checkpoint = checked(checkpoint, code_changed=code_changed)
        if checkpoint.path and checkpoint.path.name == BEST:
            print_on_rank0(f"Using the run's best checkpoint, of step {checkpoint.step:,}.")
        if code_changed and checkpoint.run and "test_transform" in checkpoint.run.code:
            settings = replace(settings, test_transform=settings.test_transform or no_transform)

        if isinstance(root, SequenceFolder):
            module = prepared_model(checkpoint, modality)
            source = samples_of(root, module, settings.threads).transformed(settings.test_transform)
        else:
            root = recorded_root(checkpoint.run.root if checkpoint.run else None, root)
            module = prepared_model(checkpoint, modality or _modality(checkpoint, root, settings))
            ds = input_spec_of(module).test_set(root, filters or {}, settings)
            source = samples_of(ds, module, settings.threads)
        provenance = provenance_of(checkpoint, module, source, settings.precision)
        return write_source(module, source, path, device, provenance)


def embed_model(
    model: nn.Module,
    ds: Dataset[Any],
    out: AnyPath,
    *,
    trained_on: Iterable[int | str] | None = None,
    transform: Transform | None = None,
    device: Device = None,
    precision: str | None = None,
) -> int:
    """Embed a dataset with any trained module, for `evaluate`. Returns how many sequences.

        embed_model(model, CCGR(split="test"), "test.npz", trained_on=train_ds.qualified_subjects)

    `ds` may also be a `SequenceFolder`, or a map-style dataset of such samples. The module gets
    what it would get from `train`, and is left as it was. `transform` is the run's
    `test_transform`, if it had one. Under torchrun, every rank makes the call and embeds its share.
    With `trained_on`, reports can vouch for the split.
    """
    path, model = _npz_path(out), _unwrapped(model)
    run, source = input_spec_of(model).run, samples_of(ds, model).transformed(transform)
    with working_on(device or _gpu_of(model)) as chosen:
        provenance = Provenance(
            model=name_of(type(model)),
            trained_on=trained_on,
            synthetic_training=bool(run and run.synthetic),
            **_test_data(model, source, precision),
        )
        return write_source(model, source, path, chosen, provenance)


def embed_sequence(
    model: nn.Module,
    masks: Any,
    *,
    align: bool | None = None,
    transform: Transform | None = None,
    device: Device = None,
    precision: str | None = None,
) -> Tensor:
    """The embedding of one walk, from its raw masks or frames, or from a folder or video of them.

        embed_sequence(load_model("runs/base"), "walks/anna")

    They are aligned, cut and fitted as the model's training data was. `transform` is the run's
    `test_transform`, if it had one.
    """
    model = _unwrapped(model)
    arguments = input_spec_of(model).folder_arguments(type(model))
    name, frames = arguments["modality"], prepare_walk(masks, **arguments, align=align)
    source = SampleSource([{"key": "the walk", name: frames}], 1, {name: MODALITIES[name]})
    chosen = compute_device(device or _gpu_of(model) or "cpu")
    [(_, rows)] = embed_source(model, source.transformed(transform), chosen, precision)
    return torch.from_numpy(rows[0])


def embed_source(
    model: nn.Module, source: SampleSource, device: torch.device, precision: str | None
) -> Iterator[EmbeddedRows]:
    """This rank's embeddings. Every way of embedding comes through here."""
    spec, samples = input_spec_of(model), source.samples
    spec.check_transform(source.transform)
    if not method_of(model, "expect_frames"):  # such a model checks them, as its user allows
        samples = (spec.checked(sample, source.modalities) for sample in samples)
    precision = embedding_precision(model, device, precision, spec.run)
    return embed_samples(model, samples, source.modalities, device, precision)


def embed_rows(
    model: nn.Module, ds: GaitDataset, device: torch.device, settings: Settings
) -> NDArray[np.float32]:
    """The embeddings of a small dataset, in the order of its table, on every rank."""
    source = samples_of(ds, model, settings.threads)
    shares = gather(list(embed_source(model, source, device, settings.precision)))
    rows = {
        key: row for share in shares for block in share for key, row in zip(*block, strict=True)
    }
    return np.stack([rows[key] for key in ds.table["key"].to_pylist()])


def write_source(
    model: nn.Module, source: SampleSource, out: Path, device: torch.device, provenance: Provenance
) -> int:
    """Write each sequence's embedding once. Rank 0 writes, and no rank holds them all."""
    is_rank0, count = current_rank().rank == 0, source.total

    def embedded() -> Generator[EmbeddedRows, None, None]:
        share = -(-source.total // current_rank().world_size)
        with progress("Embedding", share, show=is_rank0) as advance:
            for block in embed_source(model, source, device, provenance.precision):
                yield block
                advance(len(block[0]))

    with closing(embedded()) as share:
        blocks: Iterable[EmbeddedRows] = in_rank_order(share, out.parent)
        blocks = _each_once(blocks) if source.may_repeat else blocks
        if source.may_skip or not is_rank0:
            blocks = list(blocks)
            count = sum(len(keys) for keys, _ in blocks)
        if is_rank0:
            options = {"metric": declaration_of(model).metric, **source.options}
            with saving(out):
                write_embeddings(out, blocks, count, **options, provenance=provenance)
    return gather(count)[0]  # no rank returns before the file is there


def provenance_of(
    checkpoint: Checkpoint, model: nn.Module, source: SampleSource, precision: str | None
) -> Provenance:
    """Of the embeddings that the checkpoint's `model` makes of the source."""
    synthetic, test_data = (
        source.options.get("synthetic", False),
        _test_data(model, source, precision),
    )
    return checkpoint.provenance(synthetic=synthetic, subjects=source.subjects, **test_data)


def _test_data(model: nn.Module, source: SampleSource, precision: str | None) -> dict[str, Any]:
    """The fields of a `Provenance` that say what is embedded, and how."""
    spec = input_spec_of(model)
    spec.check_transform(source.transform)  # now, since the digests may take minutes
    return {
        **source.where,
        "modality": ",".join(source.modalities),
        "contents": on_first_rank(source.contents),
        "test_transform": spec.departures(source.transform, source.frames),
        "precision": precision and choose("precision", precision, PRECISIONS),
    }


def no_transform(sample: Sample) -> Sample:
    """Stands in for a run's `test_transform` that is left out on purpose. Reports name it."""
    return sample


def _each_once(blocks: Iterable[EmbeddedRows]) -> Iterator[EmbeddedRows]:
    """A shuffled dataset repeats a few sequences, so that all ranks get as many."""
    written: set[str] = set()
    for keys, block in blocks:
        rows = {key: row for row, key in enumerate(keys) if key not in written}
        written.update(rows)
        if rows:
            yield list(rows), block if len(rows) == len(keys) else block[list(rows.values())]


def _unwrapped(model: nn.Module) -> nn.Module:
    """A wrapper hides the model's declaration and its `test_embeddings`."""
    if not isinstance(model, nn.Module):
        raise UsageError(f"A model is an nn.Module, as load_model gives; got {model!r:.80}.")
    if isinstance(model, DistributedDataParallel | nn.DataParallel | AveragedModel):
        return _unwrapped(model.module)
    compiled = dict(model.named_children()).get("_orig_mod")  # where torch.compile keeps it
    return model if compiled is None else _unwrapped(compiled)


def _gpu_of(model: nn.Module) -> torch.device | None:
    return next((weight.device for weight in model.parameters() if weight.is_cuda), None)


def _npz_path(out: AnyPath) -> Path:
    path = user_path(out)
    if path.suffix != ".npz" or path.is_dir():
        raise UsageError(f"Embeddings go to a file whose name ends in .npz; got {path}.")
    return path


def _modality(checkpoint: Checkpoint, root: Root, settings: Settings) -> str | None:
    """OpenGait's checkpoints name none, so theirs is the one that the store has."""
    if checkpoint.run:
        return None
    accepted = declaration_of(checkpoint.recipe.network(checkpoint.network)).modalities
    present = [name for name in accepted if name in open_store(root, **settings.access).shards]
    if len(present) > 1:
        raise UsageError(
            f"OpenGait's checkpoints do not say whether they trained on {' or '.join(present)}, "
            "and the store has both. Name one with --modality."
        )
    return next(iter(present), None)
