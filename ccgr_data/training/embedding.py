"""Embedding whole sequences with a trained model."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ccgr_data import CCGR
from ccgr_data._runtime.files import user_path
from ccgr_data._runtime.progress import progress
from ccgr_data._runtime.ranks import current_rank, gather
from ccgr_data.catalog.presets import DRAWS
from ccgr_data.catalog.selection import Selection
from ccgr_data.errors import UsageError
from ccgr_data.evaluation import save_embeddings
from ccgr_data.training.collective import in_rank_order, on_first_rank
from ccgr_data.training.devices import working_on
from ccgr_data.training.models import GaitModel
from ccgr_data.training.recipes import LONGEST, is_mini
from ccgr_data.training.runs import AnyPath, Run, load_checkpoint, restore_model
from ccgr_data.training.settings import Settings
from ccgr_data.training.trainer import model_input

_BATCH = 32
_FRAMES_AT_ONCE = {"cpu": 256, "cuda": 2048}
_FLATTENED = ("gaitset", "gaitgl")  # the authors score these as one vector, not part by part


class HeldOut:
    """The sequences that a run is scored on: by default, the whole test split.

    The filters of training do not apply, so runs on different data are scored alike. The
    exception is a preset of Table 4, which stands for a whole dataset with its own test split.
    """

    def __init__(
        self, run: Run, root: AnyPath | None, filters: Mapping[str, Any], settings: Settings
    ) -> None:
        preset = run.filters.get("preset", [None])[0]
        kept = {} if str(preset).startswith("covariates") else {"preset": preset}
        chosen = {"split": "test", **kept, **filters}
        self.run = run
        self.ds = CCGR(root or run.root, modality=run.recipe.modality, **chosen, **settings.loader)
        self._one_probe = Selection(**chosen).filters.get("preset", [None])[0] in DRAWS
        # A store that began as Mini keeps its gallery when the full set is added.
        by_gallery = self.ds.gallery and not self._one_probe and is_mini(self.ds)
        self._gallery = self.ds.gallery if by_gallery else None
        self._threads = settings.threads
        seen = set(run.subjects) & set(self.ds.subjects)
        if seen and self.ds.synthetic == run.synthetic and "split" not in filters:
            raise UsageError(
                f"The run trains on {len(seen)} of the test subjects, such as {min(seen)}, so a "
                "score on them would mislead. To embed them anyway: ccgr embed RUN --split test"
            )

    def embed(self, model: GaitModel, out: Path, device: torch.device) -> None:
        """Write each sequence's embedding once. Rank 0 writes, and no rank holds them all."""
        blocks = in_rank_order(self._blocks(model.eval(), device), out.parent)
        if current_rank().rank == 0:
            save_embeddings(
                out,
                blocks,
                self.ds.table["key"].to_pylist(),
                flatten=self.run.recipe.model in _FLATTENED,
                gallery=self._gallery,
                one_probe=self._one_probe,
                synthetic=self.run.synthetic or self.ds.synthetic,
            )
        else:
            list(blocks)
        gather(None)  # no rank returns before the file is there

    def _blocks(self, model: GaitModel, device: torch.device) -> Iterator[NDArray[Any]]:
        modality, (rank, world_size) = self.run.recipe.modality, current_rank()
        batches = self.ds.batches(_BATCH, device=device, dtype=torch.float32, threads=self._threads)
        with progress("Embedding", len(self.ds) / world_size, show=rank == 0) as advance:
            for batch in batches:
                clips = model_input(batch[modality][:, :LONGEST], modality)
                lengths = batch[f"{modality}_length"].clamp(max=LONGEST)
                yield embed_clips(model, clips, lengths).numpy(force=True)
                advance(len(lengths))


@torch.no_grad()
def embed_clips(model: GaitModel, clips: Tensor, lengths: Tensor) -> Tensor:
    """Embed a padded batch a few clips at a time, so that long ones do not fill the memory."""
    at_once = max(1, _FRAMES_AT_ONCE[clips.device.type] // int(lengths.max()))
    groups = zip(clips.split(at_once), lengths.split(at_once), strict=True)
    return torch.cat([model(*group).embeddings for group in groups])


def embed(
    run: AnyPath,
    out: AnyPath,
    root: AnyPath | None = None,
    *,
    filters: Mapping[str, Any] | None = None,
    settings: Settings | None = None,
) -> int:
    """Embed a run's test set into an .npz file for `evaluate`. Returns the number of sequences.

    `root` is by default the one that the run trained on. `filters` narrow the test set, or with
    `split`, choose another.
    """
    path, settings = user_path(out), settings or Settings()
    if path.suffix != ".npz" or path.is_dir():
        raise UsageError(f"Embeddings go to a file whose name ends in .npz; got {path}.")
    with working_on(settings.device) as device:
        trained, checkpoint = on_first_rank(lambda: load_checkpoint(run))
        held_out = HeldOut(trained, root, filters or {}, settings)
        held_out.embed(restore_model(trained, checkpoint).to(device), path, device)
    return len(held_out.ds)
