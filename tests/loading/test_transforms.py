import numpy as np
import pytest
import torch

from ccgr_data.errors import UsageError
from ccgr_data.loading.transforms import (
    IGNORE_LABEL,
    align,
    crop,
    gait_energy_image,
    normalize_pose,
    parsing_to_labels,
    parsing_to_silhouette,
)


@pytest.fixture
def pose():
    generator = torch.Generator().manual_seed(0)
    return (torch.rand(2, 5, 17, 3, generator=generator) + 0.1) * torch.tensor([300, 500, 0.9])


@pytest.mark.parametrize(("width", "cut"), [(64, 10), (128, 20), (44, 0), (100, 10)])
def test_crop_is_a_view(width, cut):
    array = np.arange(6 * width).reshape(2, 3, width)
    for cropped in (crop(array), crop(torch.from_numpy(array)).numpy()):
        assert np.array_equal(cropped, array[..., cut : width - cut])
        assert np.shares_memory(cropped, array)


@pytest.mark.parametrize("side", [64, 96, 128, 256])
def test_frames_that_are_already_cut_stay_as_they_are(side):
    once = crop(np.zeros((2, side, side)))
    assert crop(once).shape == once.shape == (2, side, side - side // 64 * 20)


@pytest.mark.parametrize("left", [0, 100, 288])
def test_align_fills_the_height_and_centres_wherever_the_person_is(left):
    mask = np.zeros((240, 320), bool)
    mask[50:178, left : left + 32] = True
    aligned = align(mask)
    assert (aligned.shape, aligned.dtype) == ((64, 64), torch.uint8)
    assert (aligned[:, 26:40] == 255).all()
    assert not aligned[:, :24].any() and not aligned[:, 42:].any()


def test_align_centres_mass_rather_than_outline():
    mask = torch.zeros(64, 100, dtype=torch.uint8)
    mask[:, 10:19] = mask[20, 19:45] = 255
    assert align(mask)[0].nonzero().flatten().tolist() == list(range(28, 37))


def test_align_keeps_empty_frames_and_treats_each_frame_alone():
    masks = torch.zeros(2, 3, 90, 70, dtype=torch.uint8)
    masks[0, 1, 10:50, 5:20] = masks[1, 2, 40, 30] = 255
    aligned = align(masks, 32)
    assert aligned.flatten(2).any(dim=2).tolist() == [[0, 1, 0], [0, 0, 1]]
    assert torch.equal(aligned[0, 1], align(masks[0, 1], 32))
    assert torch.allclose(align(masks / 255, 32), aligned / 255, atol=0.003)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64])
@pytest.mark.parametrize("nearest", [False, True])
def test_align_scales_masks_of_0_and_1(dtype, nearest):
    mask = np.tri(90, 70, dtype=np.uint8)
    wanted = align(mask * 255, nearest=nearest)
    torch.testing.assert_close(align(mask.astype(dtype), nearest=nearest), wanted, rtol=0, atol=0)


def test_align_takes_masks_of_differing_sizes():
    masks = [np.tri(90, 70, dtype=bool), np.zeros((0, 5), bool), np.tri(31, 12, dtype=bool)]
    wanted = torch.stack([align(masks[0]), torch.zeros(64, 64).byte(), align(masks[2])])
    for given in (masks, list(map(torch.from_numpy, masks)), np.array(masks, object)):
        assert torch.equal(align(given), wanted)
    faint = [np.full((9, 9), 200, np.uint8), np.ones((5, 5), np.uint8)]
    assert align(faint).amax((1, 2)).tolist() == [200, 1]  # the whole walk decides the scale


def test_align_nearest_makes_no_new_classes():
    parsing = np.zeros((100, 80), np.uint8)
    parsing[7:40, 30:50], parsing[40:90, 35:45] = 65, 117
    assert align(parsing, nearest=True).unique().tolist() == [0, 65, 117]
    assert len(align(parsing).unique()) > 3


def test_parsing_to_silhouette_keeps_the_scale():
    parsing = np.array([[0, 1, 13, 247]], np.uint8)
    assert parsing_to_silhouette(parsing).tolist() == [[0, 255, 255, 255]]
    assert parsing_to_silhouette(parsing / 255).tolist() == [[0, 1, 1, 1]]


def test_only_multiples_of_13_are_labels():
    labels = parsing_to_labels(np.arange(256, dtype=np.uint8)[None])
    assert labels[0, ::13].tolist() == list(range(20))
    assert (labels == IGNORE_LABEL).sum() == 256 - 20
    assert torch.nn.functional.cross_entropy(torch.zeros(1, 20, 256), labels).isfinite()
    assert parsing_to_labels(np.array([[-13, 260]])).tolist() == [[IGNORE_LABEL] * 2]
    with pytest.raises(UsageError, match="float dtype"):
        parsing_to_labels(torch.zeros(2, 2))


def test_gait_energy_image_is_the_mean_without_padding():
    frames = np.random.default_rng(0).integers(0, 256, (300, 8, 6), np.uint8)
    batch = np.zeros((2, 400, 8, 6), np.uint8)
    batch[0, :300] = frames
    for given in (batch, batch / 255):
        energy = gait_energy_image(given)
        assert np.allclose(energy[0], frames.mean(axis=0) / 255, atol=1e-5)
        assert (energy[1] == 0).all()


def test_normalize_pose_ignores_position_and_size(pose):
    normal = normalize_pose(pose)
    moved = pose * torch.tensor([3, 3, 1]) + torch.tensor([900, -40, 0])
    assert torch.allclose(normalize_pose(moved), normal, atol=1e-4)
    assert normal[..., :2].mean(dim=-2).abs().max() < 1e-5
    assert torch.allclose(normal[..., :2].square().sum(dim=-1).mean(dim=-1), torch.ones(2, 5))
    assert torch.equal(normal[..., 2], pose[..., 2])


def test_unseen_joints_do_not_move_the_others(pose):
    results = []
    for joint in ([torch.nan, 1, 1], [1, 1, torch.nan], [torch.inf, 1, 1], [9999, 9999, 0]):
        pose[..., 4, :] = torch.tensor(joint)
        results.append(normalize_pose(pose))
    assert all(torch.equal(result, results[0]) for result in results)
    assert (results[0][..., 4, :] == 0).all()


def test_poses_with_no_size_become_zero():
    for value in (0.0, torch.nan, 123.456):
        assert (normalize_pose(torch.full((17, 3), value))[:, :2] == 0).all()


def test_read_only_and_flipped_arrays_work():
    frames = np.frombuffer(bytes([0, 255]), np.uint8).reshape(1, 1, 2)[..., ::-1]
    assert gait_energy_image(frames).tolist() == [[1, 0]]


@pytest.mark.parametrize(
    ("transform", "shape"),
    [(align, (5,)), (gait_energy_image, (64, 64)), (normalize_pose, (30, 56))],
)
def test_a_wrong_shape_is_named(transform, shape):
    with pytest.raises(UsageError, match=f"must have shape .* got \\({shape[0]}"):
        transform(torch.zeros(shape))
