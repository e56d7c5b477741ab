"""Each network's output for fixed weights, so that no change alters a trained model's meaning."""

import zlib

import numpy as np
import pytest
import torch

from ccgr_data.training.weights import build_model
from tests.training.helpers import tiny

# Signed sums of the embeddings and the logits: in evaluation mode, then in training mode.
OUTPUTS = {
    "gaitbase": [-0.44258699, -0.084853979, 29.293112, -0.48052564],
    "deepgaitv2": [1209.84, -0.22706787, 24.10539, 1.9080918],
    "gaitset": [1.8604349, 1.8604349],
    "gaitpart": [-0.16187079, -0.16187079],
    "gaitgl": [-6.0362633, 5.7039689, -7.1533707, 1.0206509],
    "gaitgraph": [-0.33706369, 0.37691984],
    "gaitgraph2": [1.2809819, 0.5912288],
    "cstl": [-0.4538558, -1.2792208, -1.0390265, 5.275857],
    "geinet": [-4.370742, -0.17837051, -4.370742],  # its training logits depend on dropout
}


def noise(name, shape):
    return torch.from_numpy(np.random.default_rng(zlib.crc32(name.encode())).random(shape))


def with_fixed_weights(model):
    """Weights that depend on their names and shapes alone, so these are pinned too."""
    for name, weight in model.state_dict().items():
        if weight.ndim > 1:
            weight.copy_((noise(name, weight.shape) - 0.5) * (16 / weight[0].numel()) ** 0.5)
        elif weight.is_floating_point():
            weight.copy_(
                noise(name, weight.shape) + (-0.5 if name.endswith(("bias", "mean")) else 1)
            )
    return model


@torch.no_grad()
def outputs(name):
    model = with_fixed_weights(build_model(tiny(name), 3).double())
    frame = (17, 3) if "graph" in name else (64, 44)
    clips, lengths = noise("clips", (3, 11, *frame)), torch.tensor([11, 2, 7])
    return [
        float((part * (noise("signs", part.shape) - 0.5)).sum())
        for training in (False, True)
        for part in model.train(training)(clips, lengths)
        if part is not None
    ]


@pytest.mark.parametrize("name", OUTPUTS)
def test_outputs(name):
    assert outputs(name)[: len(OUTPUTS[name])] == pytest.approx(OUTPUTS[name], rel=1e-5)
