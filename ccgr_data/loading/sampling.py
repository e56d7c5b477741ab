"""A dataset's settings, and how its work is shared among ranks, workers and threads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch.utils.data import get_worker_info

from ccgr_data._runtime.cores import cores
from ccgr_data._runtime.hashing import Hashes, mix
from ccgr_data._runtime.ranks import ALONE, Rank, current_rank
from ccgr_data.errors import UsageError
from ccgr_data.loading.clips import Frames
from ccgr_data.loading.collate import Sample
from ccgr_data.loading.decoder import Decoder
from ccgr_data.loading.frameworks import called_by_accelerate
from ccgr_data.loading.order import Numbers, Purpose, pass_length, pass_order
from ccgr_data.loading.rows import Subset

#: What decides the items of a stream, as plain values.
StreamSettings = dict[str, str | int | None]

# Part of the work on a batch holds the GIL, so more threads would only queue for it.
_MOST_THREADS = 8
_MOST_THREADS_WITHOUT_IMAGES = 4


class Preparation(NamedTuple):
    """The arguments of a dataset that decide what a model gets from a sequence."""

    frames: Frames | None
    rgb_size: tuple[int, int] | None
    rgb_fit: str
    transform: Callable[[Sample], Sample] | None


def this_worker() -> Rank:
    """This process's place among a DataLoader's workers."""
    worker = get_worker_info()
    return Rank(worker.id, worker.num_workers) if worker else ALONE


def default_threads(subset: Subset) -> int:
    has_images = any(modality.is_image for modality in subset.source_modalities.values())
    most = _MOST_THREADS if has_images else _MOST_THREADS_WITHOUT_IMAGES
    return max(1, min(cores() // this_worker().world_size, most))


@dataclass(frozen=True)
class Sampling:
    """Which sequences and clips a dataset gives to this rank."""

    decoder: Decoder
    shuffle: bool
    seed: int
    given: Rank | None
    #: The rank of the process that pickled this. A spawned worker has no process group to ask.
    inherited: Rank | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"inherited": self.rank}

    @property
    def subset(self) -> Subset:
        return self.decoder.subset

    @property
    def preparation(self) -> Preparation:
        return Preparation(*(getattr(self.decoder, name) for name in Preparation._fields))

    @cached_property
    def indexing_seed(self) -> Hashes:
        return mix(self.seed, Purpose.INDEXING)

    @property
    def rank(self) -> Rank:
        found = current_rank()
        if found.world_size == 1 and self.inherited and get_worker_info():
            found = self.inherited
        return self.given or found

    def refuse_double_sharding(self) -> None:
        """Accelerate would shard this rank's shard again, and most sequences would be lost."""
        if self.rank.world_size > 1 and called_by_accelerate() and current_rank().world_size > 1:
            raise UsageError(
                "This stream is already sharded across ranks, and Accelerate's prepare() would "
                "shard it again. Leave the stream out of prepare():\n"
                "    batches = ds.batches(16, device=accelerator.device)  # or identity_batches\n"
                "or let Accelerate do the sharding:\n"
                "    loader = accelerator.prepare(DataLoader(ds.indexed(), 16, collate_fn=collate))"
            )

    def order(self, epoch: int) -> Numbers:
        return pass_order(self.subset.ids, self.rank, self.shuffle, self.seed, epoch)

    def length(self) -> int:
        return pass_length(len(self.subset), self.rank, self.shuffle)

    def clip_seed(self, epoch: int) -> Hashes:
        return mix(self.seed, Purpose.CLIPS, epoch)

    def settings(self, stream: str) -> StreamSettings:
        """What decides the items of any stream."""
        subset, frames = self.subset, self.decoder.frames
        clips = (
            f"{frames.count}, ordered={frames.ordered}, slack={frames.slack}" if frames else None
        )
        return {
            "stream": stream,
            "modality": ",".join(sorted(subset.rows)),
            **{
                name: f"{len(values):,} keys" if name == "keys" else ",".join(map(str, values))
                for name, values in subset.selection.values.items()
            },
            "data": subset.fingerprint,
            "frames": clips,
            "seed": self.seed,
        }

    def pass_settings(self, stream: str) -> StreamSettings:
        return self.settings(stream) | {"shuffle": self.shuffle, "world_size": self.rank.world_size}
