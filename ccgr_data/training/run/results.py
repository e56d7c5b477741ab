"""A run's own embeddings and scores, which are made again whenever what they depend on changes."""

import zipfile
from pathlib import Path

import torch
from torch import nn

from ccgr_data import CCGR
from ccgr_data._runtime.user_code import digest_of
from ccgr_data.evaluation import GridReport, RetrievalReport, score_run
from ccgr_data.evaluation.report.files import BEST, EMBEDDINGS, SCORES
from ccgr_data.training.distributed import on_first_rank, print_on_rank0
from ccgr_data.training.embedding import write_trained
from ccgr_data.training.run.checkpoint import CheckpointFile
from ccgr_data.training.run.folder import read_run_json, saving, update_run_json
from ccgr_data.training.settings import Settings
from ccgr_data.training.sources import scoring_options


def score_run_folder(
    folder: Path, network: type[nn.Module], ds: CCGR, device: torch.device, settings: Settings
) -> GridReport | RetrievalReport:
    """Embed and score, unless the folder has that for this checkpoint and test set already."""
    file = on_first_rank(lambda: CheckpointFile.at(folder))
    run, state = file.checkpoint()
    if file.path.name == BEST:
        print_on_rank0(f"Scoring the checkpoint that validated best, of step {state['step']:,}.")
    test_set = (on_first_rank(ds.contents_digest), scoring_options(network, ds))
    wanted = (run.digest, state["step"], test_set, settings.precision)

    def stamp() -> str:
        return digest_of((wanted, _checksums(folder / EMBEDDINGS)))

    def keep_if_current() -> bool:
        if read_run_json(folder).get("embedded") == stamp():
            return True
        (folder / SCORES).unlink(missing_ok=True)
        return False

    def score() -> GridReport | RetrievalReport:
        update_run_json(folder, embedded=stamp())
        with saving(folder / SCORES):
            return score_run(folder, device)

    if not on_first_rank(keep_if_current):
        write_trained(file.trained(network), folder, ds, folder / EMBEDDINGS, device, settings)
    return on_first_rank(score)


def _checksums(path: Path) -> list[int] | None:
    """An .npz file's checksums, which show whether `ccgr embed` has replaced it."""
    try:
        with zipfile.ZipFile(path) as archive:
            return [member.CRC for member in archive.infolist()]
    except (FileNotFoundError, zipfile.BadZipFile):
        return None
