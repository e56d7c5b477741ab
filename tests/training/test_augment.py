import numpy as np
import pytest
import torch

from ccgr_data import UsageError
from ccgr_data._runtime.ranks import Rank
from ccgr_data.modalities import MODALITIES
from ccgr_data.training import Declaration, Recipe, Trainer
from ccgr_data.training.augment import Draws, augment_clips, jitter_joints, perspectives

ALONE = Rank(0, 1)


def augmented(clips, seed, rank=ALONE):
    draws = Draws(seed, rank, [len(clips)] * rank.world_size, 1, clips.device)
    return augment_clips({"silhouette": clips}, MODALITIES, draws)["silhouette"]


def test_a_perspective_takes_each_corner_from_its_inset():
    insets = np.array([[0.1, 0.0, 0.05, 0.125]])
    corners = np.array([[-1, -1, 1], [1, -1, 1], [1, 1, 1], [-1, 1, 1]])
    sources = corners @ perspectives(insets)[0].T
    expected = [[-0.8, -1], [1, -1], [0.9, 1], [-0.75, 1]]
    np.testing.assert_allclose(sources[:, :2] / sources[:, 2:], expected, atol=1e-12)


def test_each_change_has_its_chance_and_its_limit():
    # Frames that hold their own coordinates show where each pixel came from.
    rows, columns = torch.meshgrid(torch.arange(64.0), torch.arange(64.0), indexing="ij")
    clips = torch.stack([columns, rows]).expand(1000, -1, -1, -1)
    result = augmented(clips, 0)
    assert result.shape == (1000, 2, 64, 44)
    step_right = result[:, :, 32, 23] - result[:, :, 32, 22]
    step_down = result[:, :, 33, 22] - result[:, :, 32, 22]
    flipped = step_right[:, 0] < 0
    rotated = step_right[:, 1].abs() > 1e-4
    warped = (step_right.norm(dim=1) - 1).abs() > 1e-3
    for changed in (flipped, rotated, warped):
        assert changed.float().mean() == pytest.approx(0.2, abs=0.04)
    assert 9.5 < step_right[~warped, 1].asin().rad2deg().abs().max() <= 10
    assert (step_right * step_down).sum(1)[~warped].abs().max() < 1e-3  # turned, not sheared
    assert 45 / 64 - 0.01 < step_right.norm(dim=1).min() < 0.85
    untouched = ~(flipped | rotated | warped)
    torch.testing.assert_close(result[untouched], clips[untouched][..., 10:54], atol=1e-2, rtol=0)


def test_erasing_has_its_chances_and_its_limits():
    clips = torch.arange(1.0, 65).expand(1000, 2, 64, 64)
    draws = Draws(0, ALONE, [1000], 1, clips.device)
    result = augment_clips({"silhouette": clips}, MODALITIES, draws, "erase")["silhouette"]
    assert torch.equal(result[:, 0], result[:, 1])
    frames = result[:, 0]
    upright = ((frames == clips[:, 0, :, 10:54]) | (frames == 0)).flatten(1).all(1)
    black = frames[upright] == 0
    erased = black[black.flatten(1).any(1)]
    assert 1 - upright.float().mean() == pytest.approx(0.3, abs=0.04)
    assert len(erased) / len(black) == pytest.approx(0.3, abs=0.05)
    heights, widths = erased.any(2).sum(1), erased.any(1).sum(1)
    assert torch.equal(erased.sum((1, 2)), heights * widths)
    areas, aspects = heights * widths / (64 * 44), heights / widths
    assert 0.045 < areas.min() < 0.06 and 0.19 < areas.max() < 0.21
    assert 0.27 < aspects.min() < 0.5 and 3 < aspects.max() < 3.6
    assert erased[:, [0, -1]].any(2).any(0).all() and erased[..., [0, -1]].any(1).any(0).all()


def test_all_frames_of_a_clip_change_alike_and_the_batch_is_left_as_it_was():
    clips = torch.rand(40, 1, 64, 64, generator=torch.manual_seed(0)).repeat(1, 3, 1, 1)
    before = clips.clone()
    result = augmented(clips, 1)
    assert torch.equal(result[:, 0], result[:, 2])
    assert torch.equal(clips, before)
    assert not torch.equal(result, augmented(clips, 2))


def test_ranks_together_draw_what_one_process_draws():
    clips = torch.rand(40, 2, 64, 64, generator=torch.manual_seed(0))
    shares = [augmented(share, 3, Rank(r, 2)) for r, share in enumerate(clips.chunk(2))]
    torch.testing.assert_close(torch.cat(shares), augmented(clips, 3))


def test_two_views_move_only_the_joints_that_were_seen():
    poses = torch.rand(3, 5, 17, 3, generator=torch.manual_seed(0))
    poses[:, :, 4] = 0
    draws = Draws(0, ALONE, [3], 8, poses.device)
    first, second = (jitter_joints(poses, draws) for _ in range(2))
    assert 0 < (first - poses).abs().max() < 0.2
    assert not torch.equal(first, second)
    assert torch.equal(first[..., 2], poses[..., 2])
    assert not second[:, :, 4].any()


def test_left_corners_move_in_by_0_to_9_columns_and_right_ones_by_1_to_10(monkeypatch):
    found = []
    monkeypatch.setattr(
        "ccgr_data.training.augment.perspectives",
        lambda insets: found.append(insets) or perspectives(insets),
    )
    augmented(torch.zeros(1000, 1, 64, 64), 0)
    columns = [set((corner * 64).round().tolist()) for corner in found[0].T]
    assert columns == [set(range(10)), set(range(1, 11)), set(range(1, 11)), set(range(10))]


def test_a_pose_is_flipped_and_rotated_with_its_image():
    # The left wrist is a dot in the image, 15.5 pixels right of the centre and 9.5 above it.
    images, poses = torch.zeros(200, 1, 64, 64), torch.zeros(200, 1, 17, 3)
    images[..., 22, 47], poses[:, :, 9] = 1, torch.tensor([15.5, -9.5, 1])
    draws = Draws(0, ALONE, [200], 1, images.device)
    changed = augment_clips({"silhouette": images, "pose": poses}, MODALITIES, draws)
    image, pose = changed["silhouette"][:, 0], changed["pose"][:, 0]
    across, down = (image.sum(axis) / image.sum((1, 2))[:, None] for axis in (1, 2))
    dots = torch.stack([across @ (torch.arange(44) - 21.5), down @ (torch.arange(64) - 31.5)], 1)
    torch.testing.assert_close(pose[..., :2].sum(1), dots, atol=0.25, rtol=0)
    assert torch.equal(pose[..., 2].argmax(1), torch.where(dots[:, 0] < 0, 10, 9))
    assert (dots[:, 0] < 0).sum() > 20 and ((dots[:, 1] + 9.5).abs() > 1).sum() > 10


def test_raw_poses_beside_images_are_refused():
    class Raw(torch.nn.Linear):
        declaration = Declaration(raw_pose=True)

    arguments = {"model_args": {"in_features": 1, "out_features": 1}, "mini": False}
    recipe = Recipe.paper(Raw, modality="silhouette,pose", augment=True, **arguments)
    with pytest.raises(UsageError, match="cannot flip and rotate pose in step with silhouette"):
        Trainer(recipe, 2, "cpu")
