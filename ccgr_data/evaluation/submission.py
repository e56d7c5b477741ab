"""The file that GREW's organisers score: for each unlabelled probe, its nearest subjects."""

from functools import partial
from pathlib import Path

import numpy as np
import torch

from ccgr_data._runtime.devices import Device
from ccgr_data._runtime.files import AnyPath, atomic_write, user_path
from ccgr_data._runtime.progress import stderr
from ccgr_data._runtime.ranks import ALONE
from ccgr_data._runtime.tables import csv_text
from ccgr_data.datasets import grew
from ccgr_data.errors import UsageError
from ccgr_data.evaluation.distances import Points, as_array, device_for, full_precision
from ccgr_data.evaluation.embeddings_file import Embeddings
from ccgr_data.evaluation.keys import number_keys
from ccgr_data.evaluation.retrieval import Entries, nearest_entries, rank_probes


def write_submission(stored: Embeddings, path: AnyPath, device: Device = None) -> Path:
    """Write GREW's CSV file. A subject appears twice in a row if both its sequences are near.

    write_submission(load_embeddings("grew.npz"), "submission.csv")
    """
    space, codes = number_keys(stored.keys, ccgr=False)
    order, array = np.argsort(codes), as_array(stored.embeddings, len(codes))
    subjects, conditions, videos = map(np.asarray, space.columns(codes[order]).values())
    probes = np.flatnonzero(conditions == grew.PROBE_CONDITION)
    is_numbered = np.array([subject.isdecimal() for subject in subjects])
    gallery = np.flatnonzero(np.isin(conditions, grew.GALLERY_CONDITIONS) & is_numbered)
    found = f"{len(probes):,} probes and {len(gallery):,} gallery sequences"
    if not len(probes) or len(gallery) < grew.SUBMITTED_RANKS:
        raise UsageError(
            f"GREW's submission needs probes, with keys like probe/{grew.PROBE_CONDITION}/NAME, "
            f"and at least {grew.SUBMITTED_RANKS} sequences of the conditions "
            f"{' and '.join(grew.GALLERY_CONDITIONS)}; got {found}. Embed its whole test split."
        )
    if (len(probes), len(gallery)) != (grew.OFFICIAL_PROBES, grew.OFFICIAL_GALLERY):
        stderr.print(
            f"These embeddings have {found}, where GREW has {grew.OFFICIAL_PROBES:,} and "
            f"{grew.OFFICIAL_GALLERY:,}."
        )

    target = device_for(array, device)
    with full_precision(target):
        points = Points(
            array, order, stored.keys.__getitem__, stored.metric, stored.flatten, target
        )
        everything = Entries.of_one_view(points, np.arange(len(order)), np.zeros_like(order))
        rank_block = partial(nearest_entries, count=grew.SUBMITTED_RANKS)
        sides = everything.take(probes), everything.take(gallery)
        nearest = rank_probes(*sides, rank_block, torch.float64, ALONE)
    header = ["videoId", *(f"rank{k + 1}" for k in range(grew.SUBMITTED_RANKS))]
    matches = subjects[nearest.astype(np.intp)].astype(int).tolist()
    rows = [[video, *row] for video, row in zip(videos[probes], matches, strict=True)]
    with atomic_write(out := user_path(path)) as file:
        file.write(csv_text([header, *rows]).encode())
    return out
