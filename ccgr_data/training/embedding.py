"""Embedding with a trained model: a store, a folder or one walk, on one rank or many."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import Dataset

from ccgr_data import CCGR
from ccgr_data._runtime.devices import Device, compute_device
from ccgr_data._runtime.files import AnyPath, user_path
from ccgr_data._runtime.progress import progress
from ccgr_data._runtime.ranks import current_rank, gather
from ccgr_data.errors import UsageError
from ccgr_data.evaluation import Provenance, write_embeddings
from ccgr_data.evaluation.report.files import BEST
from ccgr_data.interop import SequenceFolder, prepare_walk
from ccgr_data.modalities import MODALITIES
from ccgr_data.roots import Root, open_store, recorded_root
from ccgr_data.training.data import held_out_data
from ccgr_data.training.distributed import in_rank_order, on_first_rank, print_on_rank0, working_on
from ccgr_data.training.inference import EmbeddedRows, embed_samples, embedding_precision
from ccgr_data.training.models.declaration import declaration_of
from ccgr_data.training.models.registry import Model, name_of
from ccgr_data.training.recipe import Recipe
from ccgr_data.training.run.checkpoint import CheckpointFile, Trained
from ccgr_data.training.run.folder import saving
from ccgr_data.training.run.record import Run
from ccgr_data.training.run.resume import check_embedding_code
from ccgr_data.training.settings import Settings, Transform
from ccgr_data.training.sources import SampleSource, preparation, source_of

#: The recipe and run of each module that `load_model` gave, which say how to prepare its input.
_origins: "WeakKeyDictionary[nn.Module, tuple[Recipe, Run | None]]" = WeakKeyDictionary()


def load_model(
    location: AnyPath, model: Model | None = None, *, model_args: Mapping[str, Any] | None = None
) -> nn.Module:
    """The model of a run, of one of its checkpoints or of OpenGait's, on the CPU, in eval mode.

    For a model of your own, pass its class again: opening a run never imports code.
    """
    trained = CheckpointFile.at(location).trained(model, model_args)
    _origins[trained.model] = (trained.recipe, trained.run)
    return trained.model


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
    with working_on(settings.device) as device:
        file = on_first_rank(lambda: CheckpointFile.at(run))
        trained = file.trained(model, model_args)
        checked = check_embedding_code(trained, settings, code_changed=code_changed)
        trained = trained._replace(run=checked)
        if file.path.name == BEST:
            print_on_rank0(f"Using the run's best checkpoint, of step {trained.step:,}.")
        if not isinstance(root, SequenceFolder):
            root = recorded_root(trained.run.root if trained.run else None, root)
        elif filters:
            raise UsageError("Filters select from a store. Narrow a folder with --partition.")

        chosen = modality or _modality(trained, root, settings)
        modality = _own_recipe(trained.model, chosen).modality
        recipe = trained.recipe.model_copy(update={"modality": modality})
        if isinstance(root, SequenceFolder):
            ds: CCGR | SequenceFolder = root.prepared(**preparation(recipe, trained.run))
        else:
            ds = held_out_data(recipe, trained.run, root, filters or {}, settings)
        return write_trained(trained, run, ds, path, device, settings)


def embed_model(
    model: nn.Module,
    ds: Dataset[Any],
    out: AnyPath,
    *,
    trained_on: Iterable[int] | None = None,
    device: Device = None,
    precision: str | None = None,
) -> int:
    """Embed a dataset with any trained module, for `evaluate`. Returns how many sequences.

        embed_model(model, CCGR(split="test"), "test.npz", trained_on=train_ds.subjects)

    `ds` may also be a `SequenceFolder`, or a map-style dataset of such samples. The module gets
    what it would get from `train`, and is left as it was. Under torchrun, every rank makes the call
    and embeds its share. With `trained_on`, reports can vouch for the split.
    """
    path, model = _npz_path(out), _unwrapped(model)
    recipe, run = _origins.get(model, (None, None))
    if isinstance(ds, SequenceFolder):
        _refuse_missing_transform(run, "Call embed(run, out, folder, settings=...) with it.")
        ds = ds.prepared(**preparation(recipe or _own_recipe(model, ds.modality), run))
    source = source_of(ds, model, run, Settings())
    provenance = Provenance(
        model=name_of(type(model)),
        trained_on=None if trained_on is None else tuple(trained_on),
        **source.provenance,
    )
    with working_on(device or _gpu_of(model)) as chosen:
        precision = embedding_precision(model, chosen, precision, run)
        synthetic = bool(run and run.synthetic)
        return _write(model, source, path, chosen, precision, provenance, synthetic=synthetic)


def embed_sequence(
    model: nn.Module,
    masks: Any,
    *,
    transform: Transform | None = None,
    device: Device = None,
    precision: str | None = None,
) -> Tensor:
    """The embedding of one walk, from its raw masks or frames, or from a folder of them.

        embed_sequence(load_model("runs/base"), "walks/anna")

    They are aligned, cut and fitted as the model's training data was. `transform` is the run's
    `test_transform`, if it had one.
    """
    model = _unwrapped(model)
    recipe, run = _origins.get(model) or (_own_recipe(model, None), None)
    if transform is None:
        _refuse_missing_transform(run, "Give it as transform=.")
    frames = prepare_walk(masks, **preparation(recipe, run))
    sample = {"key": "the walk", recipe.modality: frames}
    chosen = compute_device(device or _gpu_of(model) or "cpu")
    [(_, rows)] = embed_samples(
        model,
        [transform(sample) if transform else sample],
        {recipe.modality: MODALITIES[recipe.modality]},
        chosen,
        embedding_precision(model, chosen, precision, run),
    )
    return torch.from_numpy(rows[0])


def write_trained(
    trained: Trained,
    location: AnyPath,
    ds: "CCGR | SequenceFolder",
    out: Path,
    device: torch.device,
    settings: Settings,
) -> int:
    """Embed with the checkpoint at `location`, in a file that names its run and step."""
    run, source = trained.run, source_of(ds, trained.model, trained.run, settings)
    seen = trained.seen.among(synthetic=ds.synthetic if isinstance(ds, CCGR) else False)
    is_known = trained.seen.complete or (isinstance(ds, CCGR) and set(seen) & set(ds.subjects))
    provenance = Provenance(
        model=trained.recipe.model,
        step=trained.step,
        digest=run.digest if run else None,
        run=str(user_path(location).resolve()),
        trained_on=seen if is_known else None,
        training_data=run.describe_data() if run else "",
        recipe=run.settings() if run else {},
        **source.provenance,
    )
    precision = embedding_precision(trained.model, device, settings.precision, run)
    synthetic = bool(run and run.synthetic)
    return _write(trained.model, source, out, device, precision, provenance, synthetic=synthetic)


def _write(
    model: nn.Module,
    source: SampleSource,
    out: Path,
    device: torch.device,
    precision: str,
    provenance: Provenance,
    *,
    synthetic: bool,
) -> int:
    """Write each sequence's embedding once. Rank 0 writes, and no rank holds them all."""
    is_rank0, count = current_rank().rank == 0, source.total

    def own_blocks() -> Iterator[EmbeddedRows]:
        share = -(-source.total // current_rank().world_size)
        with progress("Embedding", share, show=is_rank0) as advance:
            for block in embed_samples(model, source.samples, source.modalities, device, precision):
                yield block
                advance(len(block[0]))

    with closing(own_blocks()) as own:  # type: ignore[type-var]
        blocks: Iterable[EmbeddedRows] = in_rank_order(own, out.parent)
        blocks = _each_once(blocks) if source.may_repeat else blocks
        if source.may_skip or not is_rank0:
            blocks = list(blocks)
            count = sum(len(keys) for keys, _ in blocks)
        if is_rank0:
            options: dict[str, Any] = source.options | {"synthetic": source.synthetic or synthetic}
            with saving(out):
                write_embeddings(out, blocks, count, **options, provenance=provenance)
    return gather(count)[0]  # no rank returns before the file is there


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


def _own_recipe(model: nn.Module, modality: str | None) -> Recipe:
    return Recipe.paper(type(model), modality=modality)


def _refuse_missing_transform(run: Run | None, fix: str) -> None:
    if run and (own := run.code.get("test_transform")):
        raise UsageError(f"The run was tested with the test_transform {own.name}. {fix}")


def _npz_path(out: AnyPath) -> Path:
    path = user_path(out)
    if path.suffix != ".npz" or path.is_dir():
        raise UsageError(f"Embeddings go to a file whose name ends in .npz; got {path}.")
    return path


def _modality(trained: Trained, root: "Root | SequenceFolder", settings: Settings) -> str:
    """The run's. OpenGait's checkpoints name none, so then the one that the data has."""
    accepted = declaration_of(trained.model).modalities
    if trained.run or isinstance(root, SequenceFolder):
        return trained.recipe.modality
    present = [name for name in accepted if name in open_store(root, **settings.access).shards]
    if len(present) > 1:
        raise UsageError(
            f"OpenGait's checkpoints do not say whether they trained on {' or '.join(present)}, "
            "and the store has both. Name one with --modality."
        )
    return (present or accepted)[0]
