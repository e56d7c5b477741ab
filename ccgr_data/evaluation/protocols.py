"""`evaluate`: check the input, choose a protocol, and share the work over the ranks."""

import zlib
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ccgr_data._runtime import ranks
from ccgr_data._runtime.devices import compute_device
from ccgr_data.catalog.keys import CELLS, Codes, format_key
from ccgr_data.catalog.names import choose
from ccgr_data.catalog.presets import lowest_hashes
from ccgr_data.errors import UsageError
from ccgr_data.evaluation import published
from ccgr_data.evaluation.averages import grid_averages
from ccgr_data.evaluation.distances import full_precision
from ccgr_data.evaluation.grid import Grid, density
from ccgr_data.evaluation.inputs import METRICS, Gallery, read_gallery, sequence_codes
from ccgr_data.evaluation.points import Points, as_array
from ccgr_data.evaluation.probes import GRID_FIGURES, probe_table, tallies
from ccgr_data.evaluation.provenance import Provenance
from ccgr_data.evaluation.report import GridReport, RetrievalReport
from ccgr_data.evaluation.retrieval import RESULT, Entries, rank_gallery
from ccgr_data.evaluation.tiles import count_hits, float32_will_do

_DENSE = 0.25
_PROBE_SALT = 0  # the presets' draws use 1 to 3
_RETRIEVAL_HINT = (
    "--partition CCGR-MINI.json for Mini, or --one-probe for presets B1 to B3 "
    "(in Python: gallery=... or one_probe=True)"
)


def evaluate(
    embeddings: Any,
    keys: Iterable[str],
    protocol: str | None = None,
    *,
    gallery: Gallery | None = None,
    one_probe: bool = False,
    metric: str = "euclidean",
    flatten: bool = False,
    device: str | torch.device | None = None,
    synthetic: bool = False,
    distributed: bool = True,
    provenance: Provenance | None = None,
) -> GridReport | RetrievalReport:
    """Score embeddings by the "easy", "hard" or "retrieval" protocol.

        evaluate(embeddings, keys).rank1_hard
        evaluate(embeddings, keys, gallery="CCGR-MINI.json").map

    `embeddings` is an array, memory map or tensor of (N, channels, parts) or (N, channels), and
    `keys` names its rows, in our spelling or the download's. With no protocol it is retrieval if
    there is a gallery, else hard. `gallery` is a list of keys or a partition file; `one_probe`
    draws one probe a subject instead, and the rest are the gallery. Ties count against the probe.

    Under torchrun, every rank passes all the embeddings and gets the same report. To score on one
    rank alone, pass `distributed=False`.
    """
    array = as_array(embeddings)
    every_code = sequence_codes(keys, len(array))
    listed, test_subjects = read_gallery(gallery)
    rows = np.argsort(every_code)
    if test_subjects:
        rows = rows[np.isin(every_code[rows] // CELLS, test_subjects)]
    codes = every_code[rows]
    subjects = len(np.unique(codes // CELLS))
    if subjects < 2:
        where = " in the partition's TEST_SET" if test_subjects else ""
        raise UsageError(f"A score needs at least two subjects; got {subjects}{where}.")
    protocol = _choose_protocol(protocol, codes, listed, one_probe)
    metric = choose("metric", metric, METRICS)
    facts: dict[str, Any] = {
        "protocol": protocol,
        "metric": metric,
        "flatten": bool(flatten),
        "subjects": subjects,
        "sequences": len(codes),
        "synthetic": bool(synthetic),
        "provenance": provenance,
        "seen_subjects": _seen_subjects(provenance, codes),
    }
    if device is None and isinstance(array, torch.Tensor) and array.is_cuda:
        device = array.device
    target = compute_device(device, may_share=True)
    joined = ranks.joined() if distributed else nullcontext(ranks.Rank(0, 1))
    with joined as rank, full_precision(target):
        gather = ranks.gather if distributed else lambda value: [value]
        points = Points(
            array,
            rows,
            lambda n: format_key(codes[n]),
            cosine=metric == "cosine",
            flatten=flatten,
            device=target,
        )
        if len(set(gather((zlib.crc32(codes.tobytes()), points.largest, repr(facts))))) > 1:
            raise UsageError(
                "Every rank must pass the same embeddings, keys and options, but they differ. "
                "Gather the embeddings first, or pass distributed=False to score each share alone."
            )
        if protocol == "retrieval":
            return _retrieval(points, codes, listed, rank, gather, facts)
        easy = protocol == "easy"
        chosen = np.ones(len(codes), bool)
        grid = Grid(codes, chosen, points.values, easy=easy)
        dtype = (
            torch.float32 if all(gather(float32_will_do(points, grid.members))) else torch.float64
        )
        hits = _total(
            gather(count_hits(points, grid.members, grid.wanted, grid.columns, dtype, rank))
        )
    columns, tables = grid_averages(grid.by_sequence(hits), codes, chosen, easy=easy)
    figures = {n: t.percent() for n, t in tallies(probe_table(codes, {}, columns)).items()}
    fields: dict[str, Any] = dict.fromkeys(GRID_FIGURES) | figures | tables | facts
    return GridReport(caveat=published.grid_caveat(codes), **fields)


def _seen_subjects(provenance: Provenance | None, codes: Codes) -> int | None:
    if provenance is None or provenance.trained_on is None:
        return None
    return len(np.intersect1d(provenance.trained_on, codes // CELLS))


def _choose_protocol(given: str | None, codes: Codes, listed: Codes | None, one_probe: bool) -> str:
    if one_probe and listed is not None:
        raise UsageError("Give a gallery or ask for one probe a subject, not both.")
    has_gallery = one_probe or listed is not None
    default = "retrieval" if has_gallery else "hard"
    protocol = choose(
        "protocol", default if given is None else given, ("easy", "hard", "retrieval")
    )
    if protocol == "retrieval" and not has_gallery:
        raise UsageError(f"Retrieval needs a gallery list: pass {_RETRIEVAL_HINT}.")
    if protocol != "retrieval" and (share := density(codes)) < _DENSE:
        raise UsageError(
            f"Easy and hard need a dense grid, where each walk and view has at least {_DENSE:.0%} "
            f"of the subjects; these have {share:.0%}. Use retrieval, with {_RETRIEVAL_HINT}."
        )
    return protocol


def _retrieval(
    points: Points,
    codes: Codes,
    listed: Codes | None,
    rank: ranks.Rank,
    gather: Callable[[Any], list[Any]],
    facts: dict[str, Any],
) -> RetrievalReport:
    if listed is None:
        in_gallery = ~np.isin(codes, lowest_hashes(codes, _PROBE_SALT, 1))
    else:
        in_gallery = np.isin(codes, listed)
    matched = np.isin(codes // CELLS, codes[in_gallery] // CELLS)
    probes, gallery = np.flatnonzero(matched & ~in_gallery), np.flatnonzero(in_gallery)
    if not len(probes):
        raise UsageError(
            "Retrieval needs a subject with one sequence in the gallery and one outside it, but "
            f"there is none: {len(gallery):,} of the {len(codes):,} sequences are in the gallery. "
            "Embed the whole test split, and check that the gallery list is for this data."
        )
    if len(np.unique(codes[gallery] // CELLS)) < 2:
        raise UsageError(
            f"A gallery needs at least two subjects, or every probe is a hit; these {len(codes):,} "
            "sequences have gallery entries of one. Check that the gallery list is for this data."
        )
    everything = Entries(points, np.arange(len(codes)), codes // CELLS)
    found = np.concatenate(
        gather(rank_gallery(everything.take(probes), everything.take(gallery), rank))
    )
    table = probe_table(codes[probes], {}, {name: found[name] for name in RESULT.names or ()})
    return RetrievalReport(
        **facts | {name: tally.percent() for name, tally in tallies(table).items()},
        caveat=published.retrieval_caveat(codes, listed),
        probes=len(probes),
        gallery=len(gallery),
        skipped=int(np.count_nonzero(~matched)),
    )


def _total(shares: list[NDArray[Any]]) -> NDArray[Any]:
    return sum(shares[1:], shares[0])
