import numpy as np
import pytest
import torch

from ccgr_data import transforms
from ccgr_data._runtime.ranks import Rank
from ccgr_data.training.augment import Draws, augment_images, jitter_joints, perspectives

ALONE = Rank(0, 1)


def augmented(clips, seed, rank=ALONE):
    return augment_images(clips, Draws(seed, rank, len(clips), 1, clips.device), transforms.crop)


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
    assert 46 / 64 - 0.01 < step_right.norm(dim=1).min() < 0.85
    untouched = ~(flipped | rotated | warped)
    torch.testing.assert_close(result[untouched], clips[untouched][..., 10:54], atol=1e-2, rtol=0)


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
    draws = Draws(0, ALONE, 3, 8, poses.device)
    first, second = (jitter_joints(poses, draws) for _ in range(2))
    assert 0 < (first - poses).abs().max() < 0.2
    assert not torch.equal(first, second)
    assert torch.equal(first[..., 2], poses[..., 2])
    assert not second[:, :, 4].any()
