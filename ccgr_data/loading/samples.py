"""One pass, a sample at a time."""

from itertools import chain

import numpy as np

from ccgr_data.loading import pipeline
from ccgr_data.loading.arguments import thread_count
from ccgr_data.loading.passes import Passes
from ccgr_data.loading.resume import Resumable, Steps
from ccgr_data.loading.sampling import Sampling, Settings, default_threads, this_worker
from ccgr_data.modalities import MODALITIES

_SAMPLES_A_JOB = 32
# With more, the caller's own work on each sample would set the pace, unless they are videos.
_MOST_THREADS = 4


class Samples(Resumable):
    """One pass over this rank's sequences. Made by `CCGR.samples`."""

    def __init__(self, sampling: Sampling, passes: Passes, threads: int | None) -> None:
        super().__init__(sampling, passes)
        self._threads = thread_count(threads)

    def __len__(self) -> int:
        return self._sampling.length()

    def _settings(self) -> Settings:
        return self._sampling.pass_settings("samples")

    def _steps(self, epoch: int, start: int, position: int) -> Steps:
        return sample_steps(self._sampling, self._threads, epoch, start, position)


def sample_steps(
    sampling: Sampling, threads: int | None, epoch: int, start: int, position: int
) -> Steps:
    subset, worker = sampling.subset, this_worker()
    order = sampling.order(epoch)[start:]
    places = np.arange(start, start + len(order))
    turns = places - start
    if not sampling.shuffle:  # workers take turns at whole runs, so that each run is one read
        turns = pipeline.run_starts(subset.codes[order]).cumsum() - 1
    mine = (turns % worker.world_size == worker.rank) & (places >= position)
    if any(MODALITIES[name].may_be_video for name in subset.stored):
        size, usual = 1, default_threads(subset)
    else:
        size, usual = _SAMPLES_A_JOB, min(default_threads(subset), _MOST_THREADS)
    jobs = pipeline.pass_jobs(subset, order[mine], size, sampling.clip_seed(epoch))
    groups = pipeline.run(jobs, sampling.decoder.samples, threads or usual)
    for place, sample in zip(places[mine], chain.from_iterable(groups), strict=True):
        yield int(place) + 1, sampling.decoder.finish(sample)
