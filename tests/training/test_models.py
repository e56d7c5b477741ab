import copy
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import ccgr_data
from ccgr_data import UsageError
from ccgr_data.training.models import MODELS, layers
from ccgr_data.training.models.gaitgl import generalised_mean
from ccgr_data.training.models.gaitgraph2 import branches
from ccgr_data.training.models.layers import Banded, conv, has_fused_convolution, strip_pool
from ccgr_data.training.models.timeline import LENGTH_ROUNDING, STACK_ROUNDING, Timeline
from tests import processes
from tests.training.helpers import random_clips

PUBLISHED = {
    "gaitbase": (9_341_120, (256, 16)),
    "deepgaitv2": (15_542_976, (256, 16)),
    "gaitset": (6_313_536, (256, 62)),
    "gaitpart": (4_841_248, (256, 16)),
    "gaitgl": (20_548_961, (256, 64)),
    "geinet": (6_413_574, (1024,)),
    "cstl": (9_154_976, (256, 32)),
    "gaitgraph": (319_530, (128,)),
    "gaitgraph2": (350_822, (128,)),
}
every_model = pytest.mark.parametrize("name", PUBLISHED)  # BiggerGait has its own file


def narrow(name):
    torch.manual_seed(0)
    return MODELS[name](3, 1 / 16)


@every_model
def test_size_and_embedding_shape_are_the_published_ones(name):
    parameters, shape = PUBLISHED[name]
    model = MODELS[name](571, 1.0).eval()
    assert sum(weight.numel() for weight in model.parameters()) == parameters
    with torch.no_grad():
        output = model(random_clips(name, [3])[0])
    assert output.embeddings.shape == (1, *shape)
    assert output.logits is None or output.logits.shape == (1, 571, *shape[1:])


@pytest.mark.parametrize(("name", "parameters"), [("geinet", 28_255_494), ("cstl", 17_996_960)])
def test_models_whose_weights_fix_the_frame_can_be_built_for_128_x_88(name, parameters):
    assert sum(w.numel() for w in MODELS[name](571, height=128).parameters()) == parameters
    assert len(MODELS[name](3, 1 / 16, 128)(torch.rand(2, 2, 128, 88)).embeddings) == 2


def test_no_file_outside_their_folder_names_a_model():
    package = Path(ccgr_data.__file__).parent
    naming = {
        path.relative_to(package).as_posix()
        for path in package.rglob("*.py")
        if re.search("|".join(MODELS), path.read_text("utf-8").lower())
    }
    others = {name for name in naming if not name.startswith(("training/models/", "datasets/"))}
    assert others <= {"cli/train.py", "catalog/paper.py"}


def test_gaitgraph2s_branches_follow_their_definition():
    poses = torch.rand(1, 5, 17, 3, generator=torch.manual_seed(0))
    joints, motion, bones = branches(poses, torch.tensor([4]))[0].split(5, 2)
    x, y, confidence = poses[0, :, 9].T  # the left wrist, whose parent is the left elbow
    nose, (bx, by, _) = poses[0, 1, 0], poses[0, 1, 9] - poses[0, 1, 7]
    expected = [
        [x[1], y[1], confidence[1], x[1] - nose[0], y[1] - nose[1]],
        [x[2] - x[1], y[2] - y[1], 0, confidence[1], y[3] - y[1]],
        [bx, by, 0, confidence[1], (by / (bx.hypot(by) + 1e-4)).acos()],
    ]
    found = torch.stack([joints[1, 9], motion[1, 9], bones[1, 9]])
    torch.testing.assert_close(found, torch.tensor(expected))
    assert not motion[2:, :, [0, 1, 4]].any()


@torch.no_grad()
def test_gaitgraph2_tests_on_three_views_of_the_central_frames():
    model = narrow("gaitgraph2").eval()
    clips, lengths = random_clips("gaitgraph2", [70, 25])
    central = torch.stack([clips[0, 5:65], clips[1, :25].repeat(3, 1, 1)[:60]])
    swapped = central[:, :, [0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9, 12, 11, 14, 13, 16, 15]]
    views = [model(view).embeddings for view in (central, central.flip(1), swapped)]
    torch.testing.assert_close(model.test_embeddings(clips, lengths), torch.cat(views, 1))


@every_model
@torch.no_grad()
def test_an_embedding_depends_on_neither_batch_mates_nor_padding(name):
    model = narrow(name).double()
    clips, lengths = random_clips(name, [11, 1, 2, 7, 3, 10])
    model(clips.double(), lengths)  # so that BatchNorm no longer maps zero to zero
    together = model.eval()(clips.double(), lengths).embeddings
    for clip, length, embedding in zip(clips.double(), lengths, together, strict=True):
        alone = model(clip[None, :length]).embeddings[0]
        torch.testing.assert_close(embedding, alone, rtol=1e-5, atol=1e-6 * alone.abs().max())
    assert not torch.allclose(together[0], together[5], atol=0)


@every_model
def test_in_training_padding_reaches_no_statistic_and_no_gradient(name):
    model = narrow(name)
    twin = copy.deepcopy(model)
    clips, lengths = random_clips(name, [7, 3, 5])
    longer = torch.cat([clips, clips], 1)
    longer[torch.arange(14) >= lengths[:, None]] = torch.nan
    for network, given in ((model, clips), (twin, longer)):
        torch.manual_seed(0)  # for dropout
        sum(part.square().sum() for part in network(given, lengths) if part is not None).backward()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    for weight, other in zip(model.parameters(), twin.parameters(), strict=True):
        assert weight.grad is not None
        torch.testing.assert_close(weight.grad, other.grad)


@every_model
@pytest.mark.parametrize("mode", ["train", "eval", "eval, with BatchNorm adapting"])
def test_the_gpus_rounding_changes_no_output_statistic_or_gradient(name, mode, monkeypatch):
    clips, lengths = random_clips(name, [7, 3, 5])
    clips = torch.cat([clips, clips], 1).double()  # room for the length to be rounded up
    results = []
    for frames, length in ((1, 1), (32, 8)):
        monkeypatch.setitem(STACK_ROUNDING, "cpu", frames)
        monkeypatch.setitem(LENGTH_ROUNDING, "cpu", length)
        model = narrow(name).double().train(mode == "train")
        for layer in model.modules():
            if "adapting" in mode and hasattr(layer, "running_mean"):
                layer.train()
        embeddings = model(clips, lengths).embeddings
        gradient = torch.autograd.grad(embeddings.sin().sum(), next(model.parameters()))
        results.append([embeddings, gradient, model.state_dict()])
    torch.testing.assert_close(*results)


@torch.no_grad()
def test_a_gpus_stack_is_rounded_up_only_in_evaluation_mode(monkeypatch):
    monkeypatch.setitem(STACK_ROUNDING, "cpu", 32)
    model, counts = narrow("gaitbase"), []
    model.stem[0].register_forward_pre_hook(lambda _, inputs: counts.append(len(inputs[0])))
    for training in (True, False):
        model.train(training)(*random_clips("gaitbase", [7, 3, 5]))
    assert counts == [15, 32]


@every_model
def test_float32_gradients_are_those_of_float64(name, monkeypatch):
    """Flat backgrounds and large batches are what a careless float32 sum gets wrong."""
    # At a ReLU's kink, the least rounding switches a gradient on or off. A smooth one stands in.
    for owner, relu in (
        (torch.Tensor, "relu"),
        (torch.Tensor, "relu_"),
        (torch.nn.functional, "relu"),
    ):
        monkeypatch.setattr(owner, relu, lambda values, **_: torch.nn.functional.silu(values))
    if "graph" in name:
        clips = (random_clips(name, [60] * 64)[0] > 0.8) / 3
    else:
        blobs = torch.rand(6, 9, 16, 11, generator=torch.manual_seed(0)) > 0.8
        clips = blobs.repeat_interleave(4, 2).repeat_interleave(4, 3).float()
        clips *= torch.rand(clips.shape) + 1  # no ties for the maximum over time
    gradients = []
    for dtype in (torch.float32, torch.float64):
        model = narrow(name).to(dtype)
        embeddings = model(clips.to(dtype)).embeddings
        (
            embeddings * torch.randn(embeddings.shape, generator=torch.manual_seed(0))
        ).sum().backward()
        found = [weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]
        gradients.append(torch.cat(found))
    assert (gradients[0] - gradients[1]).norm() < 1e-4 * gradients[1].norm()


def test_cstls_classifier_starts_as_small_as_the_authors():
    assert MODELS["cstl"](571).classifier[1].weight.std().item() == pytest.approx(0.0052, rel=0.02)


@pytest.mark.parametrize("name", ["gaitbase", "deepgaitv2", "gaitgraph"])
@torch.no_grad()
def test_folding_removes_batchnorms_and_keeps_the_embeddings(name):
    model = narrow(name).double()
    clips, lengths = random_clips(name, [7, 3, 5])
    model(clips.double(), lengths)  # so that the statistics are not the initial ones
    expected, weights = model.eval()(clips.double(), lengths), len(model.state_dict())
    assert model.declaration.fold_norms
    for _ in range(2):
        model.fold_norms()
        torch.testing.assert_close(model(clips.double(), lengths), expected)
    assert len(model.state_dict()) < 0.7 * weights
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in model.modules())


@torch.no_grad()
def test_the_fused_convolutions_get_the_folded_layers(monkeypatch):
    """cuDNN's two calls are replaced by what they compute, so that a CPU can check their use."""
    calls = []

    def add_relu(maps, weight, plus, scale, bias, *geometry):
        calls.append(geometry)
        maps = torch.conv2d(maps.float(), weight.float(), bias.float(), *geometry)
        return (maps + scale * plus).relu()

    model, (clips, lengths) = narrow("gaitbase"), random_clips("gaitbase", [3, 2])
    model(clips, lengths)
    expected = model.eval()(clips, lengths).embeddings
    monkeypatch.setattr(layers, "has_fused_convolution", lambda maps: True)
    monkeypatch.setattr(torch, "cudnn_convolution_add_relu", add_relu)
    monkeypatch.setattr(
        torch, "cudnn_convolution_relu", lambda x, w, *rest: add_relu(x, w, 0, 0, *rest)
    )
    model.fold_norms()
    assert (model(clips, lengths).embeddings - expected).norm() < 2e-3 * expected.norm()
    assert len(calls) == 9


@torch.no_grad()
def test_cudnns_fused_convolution_is_not_called_on_amd_cards(monkeypatch):
    on_gpu = SimpleNamespace(is_cuda=True)
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda: True)
    for hip, fused in ((None, True), ("6.2", False)):
        monkeypatch.setattr(torch.version, "hip", hip)
        assert has_fused_convolution(on_gpu) is fused


@every_model
@torch.no_grad()
def test_an_export_gives_the_models_embeddings(name):
    model = narrow(name).eval()
    clips, lengths = random_clips(name, [7, 1, 4])
    other, other_lengths = random_clips(name, [2, 7, 6], seed=1)
    for traced, given in (((clips,), (other,)), ((clips, lengths), (other, other_lengths))):
        exported = torch.export.export(model, traced, strict=False).module()
        torch.testing.assert_close(exported(*given).embeddings, model(*given).embeddings)


@every_model
@torch.no_grad()
def test_onnx_runtime_gives_the_models_embeddings(name, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, path = narrow(name).eval(), tmp_path / "model.onnx"
    traced, given = (random_clips(name, [6, 6], seed)[0] for seed in (0, 1))
    torch.onnx.export(model, (traced,), path, dynamo=True, verbose=False)
    found = onnxruntime.InferenceSession(path).run(None, {"clips": given.numpy()})[0]
    expected = model(given).embeddings.numpy()
    assert np.linalg.norm(found - expected) < 1e-4 * np.linalg.norm(expected)


def test_lengths_are_not_exported_in_training_mode():
    with pytest.raises(UsageError, match=r"model\.eval\(\)"):
        torch.export.export(narrow("gaitbase"), random_clips("gaitbase", [3, 2]), strict=False)


@pytest.mark.parametrize("name", ["gaitbase", "gaitset", "gaitgl", "cstl"])
@pytest.mark.filterwarnings("error")
@torch.no_grad()
def test_frames_unlike_those_of_training_are_not_taken_in_silence(name):
    model, uncut = narrow(name).eval(), torch.zeros(1, 3, 64, 64)
    with pytest.warns(UserWarning, match="got square frames"):
        model(uncut)
    model.expect_frames([64, 44])
    with pytest.raises(UsageError, match=r"trained on frames of shape \(64, 44\); got .* 64, 64"):
        model(uncut)
    model(uncut[..., 10:-10])
    model.expect_frames([64, 64])
    model(uncut)


def test_batchnorm_sees_each_real_frame_once():
    model = narrow("gaitbase")
    convolution, norm = model.stem
    clips, lengths = random_clips("gaitbase", [6, 2])
    model(clips, lengths)
    real = torch.cat([clips[0], clips[1, :2]])[:, None]
    torch.testing.assert_close(norm.running_mean, norm.momentum * convolution(real).mean((0, 2, 3)))


@every_model
@torch.no_grad()
def test_only_the_temporal_models_notice_the_order_of_frames(name):
    model = narrow(name).eval()
    clips, _ = random_clips(name, [9])
    forwards, backwards = model(clips).embeddings, model(clips.flip(1)).embeddings
    same = (forwards - backwards).norm() < 1e-6 * forwards.norm()
    assert same == (name in ("gaitbase", "gaitset", "geinet"))


def test_pooling_over_time_has_the_values_and_gradients_of_pooling_each_clip():
    lengths = [4, 1, 3]
    timeline = Timeline(torch.tensor(lengths), 3, 4, torch.device("cpu"))
    frames = torch.randn(8, 5, 2, generator=torch.manual_seed(0), requires_grad=True)
    for ours, plain in ((timeline.max, torch.amax), (timeline.mean, torch.mean)):
        results = ours(frames), torch.stack([plain(clip, 0) for clip in frames.split(lengths)])
        torch.testing.assert_close(*results)
        torch.testing.assert_close(
            *(torch.autograd.grad(r.square().sum(), frames) for r in results)
        )


def test_strips_are_horizontal_and_add_mean_to_max():
    maps = torch.arange(8.0).view(1, 1, 4, 2)
    assert strip_pool(maps, 2, 1).flatten().tolist() == [1.5 + 3, 5.5 + 7, 3.5 + 7]


def test_the_generalised_mean_is_exact_even_for_a_blank_row():
    rows = torch.tensor([[0.5, 2.0, 1.0], [-1.0, -1.0, -1.0]], requires_grad=True)
    exponent = torch.tensor([9.0], requires_grad=True)
    ours = generalised_mean(rows, exponent)
    plain = rows.double().clamp(min=1e-6).pow(exponent).mean(1).pow(1 / exponent).float()
    torch.testing.assert_close(ours, plain)
    gradients = (torch.autograd.grad(mean.sum(), (rows, exponent)) for mean in (ours, plain))
    torch.testing.assert_close(*gradients)


def test_bands_do_not_see_each_other():
    maps = torch.zeros(1, 1, 4, 3)
    maps[:, :, 1] = 1
    result = Banded(conv(1, 1, 3, 3), 2)(maps)
    assert result[:, :, :2].any() and not result[:, :, 2:].any()


@pytest.mark.parametrize("name", ["gaitbase", "geinet", "cstl", "gaitgraph", "gaitgraph2"])
def test_frames_of_the_wrong_shape_are_refused(name):
    with pytest.raises(UsageError, match=r"got \(1, 4, 50, 30\)"):
        narrow(name)(torch.zeros(1, 4, 50, 30))


def test_a_narrow_strided_pointwise_convolution_is_right_on_several_threads():
    script = """
import torch
from ccgr_data.training.models.layers import conv
torch.set_num_threads(2)
layer = conv(4, 8, 1, 1, stride=2)
for count in range(4, 18):
    maps = torch.rand(count, 4, 64, 44).to(memory_format=torch.channels_last).requires_grad_()
    result = layer(maps)
    result.square().sum().backward()
    torch.testing.assert_close(result, torch.conv2d(maps, layer.weight, stride=2))
print(tuple(result.shape))
"""
    assert processes.python("-c", script, env={"OMP_NUM_THREADS": "2"}) == "(17, 8, 32, 22)\n"
