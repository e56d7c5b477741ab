"""Run under torchrun: one training step on each rank's share of a batch."""

import sys

import torch
from torch import nn

from ccgr_data._runtime.ranks import process_group
from ccgr_data.training.models import MODELS
from ccgr_data.training.trainer import Trainer
from tests.training.helpers import random_batch, tiny


def step(model, device, rank=0, world_size=1):
    """The losses and gradients. On the CPU, BatchNorm is not synchronised, so it is frozen."""
    torch.backends.cudnn.allow_tf32 = False
    # With three subjects on two ranks, one subject's sequences lie on both.
    recipe = tiny(model, batch=(3, 2), frames=(3, 6), augment=True)
    trainer = Trainer(recipe, 3, torch.device(device), precision="float32")
    for layer in trainer.model.modules():
        if device == "cpu" and isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.eval()
        if isinstance(layer, nn.Dropout):  # each rank draws its own
            layer.eval()
    batch = random_batch(recipe, [6, 3, 5, 4, 5, 3], device)
    losses = trainer.step({name: value.chunk(world_size)[rank] for name, value in batch.items()})
    return losses, torch.cat([weight.grad.flatten() for weight in trainer.model.parameters()])


def check(folder, device):
    """Compare what the two ranks saved in `folder` with one process."""
    first, second = (torch.load(folder / f"{rank}.pt") for rank in range(2))
    for model in MODELS:
        losses, gradient = step(model, device)
        for name, loss in losses.items():
            mean = (first[model][0][name] + second[model][0][name]) / 2
            torch.testing.assert_close(mean, loss, rtol=1e-3, atol=0)
        for saved in (first, second):
            error = (saved[model][1] - gradient).norm() / gradient.norm()
            assert error < (1e-3 if device == "cpu" else 2e-2), (model, error)


if __name__ == "__main__":
    with process_group() as place:
        results = {model: step(model, sys.argv[2], *place) for model in MODELS}
        torch.save(results, f"{sys.argv[1]}/{place.rank}.pt")
