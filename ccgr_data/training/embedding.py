"""Embedding a dataset into a file, on one rank or many."""

from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ccgr_data import CCGR
from ccgr_data._runtime.files import AnyPath, user_path
from ccgr_data._runtime.progress import progress
from ccgr_data._runtime.ranks import current_rank, gather
from ccgr_data.catalog.presets import DRAWS
from ccgr_data.errors import UsageError
from ccgr_data.evaluation import Provenance, write_embeddings
from ccgr_data.roots import Root, open_store
from ccgr_data.training.devices import working_on
from ccgr_data.training.distributed import in_rank_order, on_first_rank, say
from ccgr_data.training.held_out import held_out_data, provenance_of
from ccgr_data.training.inference import embed_samples
from ccgr_data.training.models.declaration import declaration_of
from ccgr_data.training.models.registry import Model, name_of
from ccgr_data.training.recipe import Recipe
from ccgr_data.training.run.folder import BEST, saving
from ccgr_data.training.settings import Settings
from ccgr_data.training.trained import TorchFile, Trained

Block = tuple[list[str], NDArray[np.float32]]


def embed(
    run: AnyPath,
    out: AnyPath,
    root: Root = None,
    *,
    model: Model | None = None,
    modality: str | None = None,
    filters: Mapping[str, Any] | None = None,
    settings: Settings | None = None,
) -> int:
    """Embed the test set with a run or a checkpoint, for `evaluate`. Returns how many sequences.

    `root` and `modality` are by default those that the run trained on. `filters` narrow the test
    set, or with `split`, choose another. For a model of your own, pass its class as `model`.
    """
    path, settings = _npz_path(out), settings or Settings()
    with working_on(settings.device) as device:
        file = on_first_rank(lambda: TorchFile.at(run))
        trained = file.trained(model)
        if file.path.name == BEST:
            say(f"Using the run's best checkpoint, of step {trained.step:,}.")
        root = root or (trained.run.root if trained.run else None)
        modality = _modality(trained, modality, root, settings)
        recipe = trained.recipe.model_copy(update={"modality": modality})
        ds = held_out_data(recipe, trained.run, root, filters or {}, settings)
        write(trained.model, ds, path, device, settings, provenance_of(trained, ds))
    return len(ds.table)


def embed_model(
    model: nn.Module,
    ds: CCGR,
    out: AnyPath,
    *,
    trained_on: Iterable[int] | None = None,
    device: str | torch.device | None = None,
    precision: str | None = None,
) -> int:
    """Embed a dataset with any trained module, for `evaluate`. Returns how many sequences.

        embed_model(model, CCGR(split="test"), "test.npz", trained_on=train_ds.subjects)

    The module gets what it would get from `train`, and is left as it was. Under torchrun, every
    rank makes the call and embeds its share. With `trained_on`, reports can vouch for the split.
    """
    path, settings = _npz_path(out), Settings(precision=precision)
    model = model.module if isinstance(model, DistributedDataParallel) else model
    if not isinstance(model, nn.Module) or not isinstance(ds, CCGR):
        kinds = f"{type(model).__name__} and {type(ds).__name__}"
        raise UsageError(f"embed_model takes an nn.Module and a CCGR dataset; got {kinds}.")
    provenance = Provenance(
        model=name_of(type(model)),
        modality=",".join(ds._subset.rows),
        trained_on=None if trained_on is None else tuple(trained_on),
        root=ds.root,
    )
    own_gpu = next((weight.device for weight in model.parameters() if weight.is_cuda), None)
    with working_on(device or own_gpu) as chosen:
        write(model, ds, path, chosen, settings, provenance)
    return len(ds.table)


def write(
    model: nn.Module,
    ds: CCGR,
    out: Path,
    device: torch.device,
    settings: Settings,
    provenance: Provenance,
) -> None:
    """Write each sequence's embedding once. Rank 0 writes, and no rank holds them all."""
    with closing(_own_blocks(model, ds, device, settings)) as own:
        blocks = in_rank_order(own, out.parent)
        if current_rank().rank == 0:
            with saving(out):
                write_embeddings(
                    out,
                    _each_once(blocks),
                    len(ds.table),
                    **scoring_options(model, ds),
                    synthetic=ds.synthetic or provenance.recipe.get("synthetic") is True,
                    provenance=provenance,
                )
        else:
            list(blocks)
    gather(None)  # no rank returns before the file is there


def scoring_options(model: nn.Module | type[nn.Module], ds: CCGR) -> dict[str, Any]:
    """How the model is scored on this data, as an embeddings file records it."""
    declared = declaration_of(model)
    one_probe = ds._subset.selection.filters.get("preset", [None])[0] in DRAWS
    return {
        "metric": declared.metric,
        "flatten": declared.flatten_on_full and not ds.mini,
        "gallery": ds.gallery if ds.mini and ds.gallery and not one_probe else None,
        "one_probe": one_probe,
        "people": ds._subset.store.manifest.people,
    }


def _own_blocks(
    model: nn.Module, ds: CCGR, device: torch.device, settings: Settings
) -> Generator[Block, None, None]:
    with progress("Embedding", len(ds), show=current_rank().rank == 0) as advance:
        samples, modalities = ds.samples(threads=settings.threads), list(ds._subset.rows)
        for keys, block in embed_samples(model, samples, modalities, device, settings.precision):
            yield keys, block
            advance(len(keys))


def _each_once(blocks: Iterable[Block]) -> Iterator[Block]:
    """A shuffled dataset repeats a few sequences, so that all ranks get as many."""
    written: set[str] = set()
    for keys, block in blocks:
        rows = {key: row for row, key in enumerate(keys) if key not in written}
        written.update(rows)
        if rows:
            yield list(rows), block if len(rows) == len(keys) else block[list(rows.values())]


def _npz_path(out: AnyPath) -> Path:
    path = user_path(out)
    if path.suffix != ".npz" or path.is_dir():
        raise UsageError(f"Embeddings go to a file whose name ends in .npz; got {path}.")
    return path


def _modality(trained: Trained, given: str | None, root: Root, settings: Settings) -> str:
    if given:
        return Recipe.paper(type(trained.model), modality=given).modality
    if trained.run:
        return trained.recipe.modality
    accepted = declaration_of(trained.model).modalities
    present = [name for name in accepted if name in open_store(root, **settings.access).shards]
    if len(present) > 1:
        raise UsageError(
            f"OpenGait's checkpoints do not say whether they trained on {' or '.join(present)}, "
            "and the store has both. Name one with --modality."
        )
    return (present or accepted)[0]
