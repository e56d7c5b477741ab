"""Steps on two ranks. Each function under `on_both_ranks` runs in two processes, as a test."""

import sys
from contextlib import closing
from datetime import timedelta
from functools import cache
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn

from ccgr_data import UsageError
from ccgr_data._runtime.ranks import ALONE, current_rank, gather, process_group
from ccgr_data.training import Declaration, Trainer, parallel
from ccgr_data.training.models import MODELS
from tests import processes
from tests.training import zoo
from tests.training.helpers import random_batch, tiny

MODULE = "tests.training.test_parallel"
CASES = {"cpu": {}, "cuda": {}}


def on_both_ranks(*kinds):
    def register(case):
        for kind in kinds:
            CASES[kind][case.__name__] = case

    return register


def trainer_for(network, device, classes=2, precision="float32", **changes):
    recipe = zoo.recipe_for(network, mini=False, **changes)
    return closing(Trainer(recipe, classes, device, precision=precision))


def share(trainer, lengths=(3,) * 4):
    """This rank's part of a batch."""
    rank, world_size = trainer.ranks.rank
    batch = random_batch(trainer.recipe, lengths, trainer.device)
    return {name: value.chunk(world_size)[rank] for name, value in batch.items()}


def alone():
    """A trainer that is built in this block takes whole batches by itself."""
    return patch("ccgr_data.training.trainer.current_rank", lambda: ALONE)


def gradient(trainer):
    weights = trainer.model.parameters()
    return torch.cat([w.grad.flatten() for w in weights if w.grad is not None]).cpu()


def is_alike(tensor):
    return torch.equal(*gather(tensor.cpu()))


@on_both_ranks("cpu", "cuda")
def baselines_get_the_loss_and_gradients_of_one_process(device):
    def step(model, recompute=False):
        # With three subjects on two ranks, one subject's sequences lie on both.
        recipe = tiny(model, batch=(3, 2), frames=(3, 6), augment=True)
        with closing(Trainer(recipe, 3, device, precision="float32", recompute=recompute)) as made:
            for layer in made.model.modules():
                # Each rank draws its own dropout, and on a CPU has its own batch statistics.
                is_norm = isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d)
                if isinstance(layer, nn.Dropout) or (is_norm and device == "cpu"):
                    layer.eval()
            return made.step(share(made, [6, 3, 5, 4, 5, 3]))["loss"].item(), gradient(made)

    for model in MODELS:
        loss, found = step(model, recompute=model == "deepgaitv2")
        with alone():
            expected_loss, expected = step(model)
        assert sum(gather(loss)) / 2 == pytest.approx(expected_loss, rel=1e-3), model
        error = (found - expected).norm() / expected.norm()
        assert error < (1e-3 if device == "cpu" else 2e-2), (model, error)


@on_both_ranks("cpu")
def a_field_as_long_as_the_batch_is_not_gathered_unless_declared(device):
    class Centred(zoo.Base):
        class Result(NamedTuple):
            embeddings: torch.Tensor
            centres: torch.Tensor

        def forward(self, clips):
            return self.Result(super().forward(clips).embeddings, self.classifier.weight * 2)

        def training_losses(self, output, labels):
            return nn.functional.cross_entropy(output.embeddings @ output.centres.T, labels)

    def loss():
        with trainer_for(Centred, device, classes=16) as trainer:
            return trainer.step(share(trainer, [3] * 32))["loss"]

    found = loss()
    with alone():
        torch.testing.assert_close(found, loss())


@on_both_ranks("cpu")
def a_step_pickles_nothing(device):
    with trainer_for(zoo.MoreFields, device) as trainer:
        trainer.step(share(trainer))
        with patch("torch.distributed.distributed_c10d._object_to_tensor") as pickling:
            trainer.step(share(trainer))
            assert trainer.ranks.any(current_rank().rank == 1) and not trainer.ranks.any(False)
        pickling.assert_not_called()


@on_both_ranks("cpu")
def accumulated_gradients_are_averaged_once(device):
    with trainer_for(zoo.Base, device, accumulate=2) as trainer:
        for is_last in (False, True) * 2:
            trainer.step(share(trainer))
            assert is_alike(gradient(trainer)) == is_last


@on_both_ranks("cpu")
def a_static_graph_accumulates_too(device):
    def weights():
        with trainer_for(zoo.Reentrant, device, accumulate=2) as trainer:
            for _ in range(4):
                trainer.step(share(trainer))
            return trainer.model.state_dict()

    found = weights()
    with alone():
        torch.testing.assert_close(found, weights())


@on_both_ranks("cpu")
def what_cannot_be_averaged_is_refused(device):
    class Misspelt(zoo.Base):
        declaration = Declaration(ddp={"static": True})

    class Thawing(zoo.FrozenBackbone):
        def features(self, clips):
            self.stem.requires_grad_()
            return super().features(clips)

    class Lopsided(zoo.MoreFields):
        def forward(self, clips):
            output = super().forward(clips)
            return output._replace(penalty=None) if current_rank().rank else output

    for network, message in (
        (zoo.SparseWeight, "DistributedDataParallel refuses SparseWeight .* The reason: ."),
        (Misspelt, "unexpected keyword argument 'static'"),
        (Thawing, "stem.weight was frozen at the first step and now trains"),
        (Lopsided, "Return each gathered field on all ranks, or on none"),
    ):
        with trainer_for(network, device) as trainer, pytest.raises(UsageError, match=message):
            trainer.step(share(trainer))


@on_both_ranks("cpu", "cuda")
def one_rank_can_compute_a_loss_alone(device):
    class Synchronised(zoo.WithNorm):
        def make_middle(self):
            return nn.SyncBatchNorm(6)

    if current_rank().rank == 0:
        with trainer_for(Synchronised, device) as trainer:
            assert trainer.local_losses(share(trainer))["loss"].isfinite()


@on_both_ranks("cuda")
def each_rank_takes_its_gpu_whichever_is_current(device):
    torch.cuda.set_device(0)
    with trainer_for(zoo.Base, device) as trainer:
        expected = current_rank().rank if device == "cuda" else 0
        assert trainer.model.stem.weight.device.index == torch.cuda.current_device() == expected


@on_both_ranks("cuda")
def ranks_skip_the_same_blocks_and_draw_their_own_dropout(device):
    class Skipping(zoo.WithNorm):
        def mix(self, frames):
            self.noise, self.skipped = torch.rand_like(frames), torch.rand(1).item() < 0.5
            return frames if self.skipped else super().mix(frames)

    with trainer_for(Skipping, device) as trainer:
        skipped = set()
        for _ in range(8):
            trainer.step(share(trainer))
            skipped.add(trainer.model.skipped)
            assert not is_alike(trainer.model.noise)
        assert skipped == {False, True} and is_alike(trainer.model.middle[1].running_var)


@on_both_ranks("cuda")
def a_model_that_declines_sync_batchnorm_may_branch_by_rank(device):
    class Branching(zoo.WithNorm):
        declaration = Declaration(sync_batchnorm=False)

        def mix(self, frames):
            return frames if current_rank().rank else super().mix(frames)

    with trainer_for(Branching, device) as trainer:
        trainer.step(share(trainer))
        assert is_alike(trainer.model.middle[1].weight.grad)


@on_both_ranks("cuda")
def batchnorm_without_running_statistics_works_in_float16(device):
    class Stateless(zoo.WithNorm):
        def make_middle(self):
            return nn.Sequential(nn.Conv1d(6, 6, 1), nn.BatchNorm1d(6, track_running_stats=False))

    def loss():
        with trainer_for(Stateless, device, precision=None) as trainer:
            assert trainer.precision == "float16"
            return trainer.step(share(trainer))["loss"].item()

    found = loss()
    with alone():
        assert found == pytest.approx(loss(), rel=1e-2)


@on_both_ranks("cuda")
def all_ranks_recompute_if_one_is_short_of_memory(device):
    class Hungry(zoo.WithNorm):
        def recomputed_layers(self):
            self.is_hungry = False
            return [self.middle]

        def mix(self, frames):
            if getattr(self, "is_hungry", current_rank().rank == 1):
                raise torch.OutOfMemoryError
            return super().mix(frames)

    with trainer_for(Hungry, device) as trainer:
        assert trainer.fit_memory(share(trainer))
        assert trainer.step(share(trainer))["loss"].isfinite()


@on_both_ranks("cpu")  # last, since it leaves the process group broken
def a_step_stops_waiting_for_a_rank_that_never_comes(device):
    class Stalling(zoo.Base):
        def mix(self, frames):
            if current_rank().rank:
                dist.recv(torch.empty(1), 0)  # until the other rank has given up
            return frames

    short = patch.object(parallel, "STEP_TIMEOUT", timedelta(seconds=1))
    fails = pytest.raises(
        RuntimeError, match=None if current_rank().rank else "Timed out .* 1000ms"
    )
    with trainer_for(Stalling, device) as trainer, short, fails:
        trainer.step(share(trainer))


@cache
def outcomes(kind):
    ranks = processes.start_ranks(2, "-m", MODULE, kind)
    try:
        return [process.communicate() for process in ranks]
    finally:
        for process in ranks:
            process.kill()


@pytest.mark.parametrize(
    ("kind", "case"),
    [
        pytest.param(kind, case, marks=[pytest.mark.cuda] * (kind == "cuda"))
        for kind in CASES
        for case in CASES[kind]
    ],
)
def test_on_both_ranks(kind, case):
    printed, errors = zip(*outcomes(kind), strict=True)
    assert all(case in lines.split() for lines in printed), "\n".join(errors)


if __name__ == "__main__":
    kind = device = sys.argv[1]
    if kind == "cuda" and torch.cuda.device_count() == 1:
        device = "cuda:0"  # gloo lets two ranks share it
    with process_group("cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"):
        for name, case in CASES[kind].items():
            case(device)
            sys.stdout.write(f"{name}\n")
