import itertools

import numpy as np
import pytest

from ccgr_data import catalog
from ccgr_data.catalog.subjects import split_of
from ccgr_data.synthetic.camera import Scene, shoot
from ccgr_data.synthetic.people import SUBJECTS, make_walker
from ccgr_data.synthetic.recording import Recording


def record(walk="NM1", view="L1-090", subject=1, seed=0, **options):
    recording = Recording(make_walker(subject, seed), catalog.walk(walk), seed)
    return recording.sequence(catalog.view(view), **options)


def joints_of(sequence):
    return sequence["pose"][:, 5:].reshape(-1, 17, 3)


def where(sequence, name):
    return sequence["par"] == 13 * catalog.PARSING_CLASSES.index(name)


def energy(sequence):
    return sequence["sil"].mean(axis=0) / 255


@pytest.mark.parametrize("split", ["train", "test"])
def test_each_split_fills_a_batch_and_has_every_age_group_and_gender(split):
    walkers = [make_walker(subject, 0) for subject in SUBJECTS if split_of(subject) == split]
    assert len(walkers) >= 8
    assert {walker.gender for walker in walkers} == {"male", "female"}
    for group in catalog.AGE_GROUPS:
        assert any(group.youngest <= walker.age <= group.oldest for walker in walkers)


@pytest.mark.parametrize("seed", range(3))
def test_modalities_agree_and_are_aligned(seed):
    for walk, view in zip(catalog.WALKS, itertools.cycle(catalog.VIEWS[::-1])):
        sequence = record(walk.name, view.name, SUBJECTS[walk.number % len(SUBJECTS)], seed)
        silhouette, parsing = sequence["sil"], sequence["par"]
        assert (silhouette.dtype, silhouette.shape[1:]) == (np.uint8, (64, 64))
        assert sequence["pose"].shape == (len(silhouette), 56)
        assert np.array_equal(silhouette, (parsing > 0) * 255)
        assert not (parsing % 13).any()
        if view.layer < 4:  # from above, a stride can be wider than the frame
            assert silhouette[:, [0, -1]].any(axis=2).all()
            mass = silhouette.sum(axis=1).cumsum(axis=1)
            assert (abs((2 * mass < mass[:, -1:]).sum(axis=1) - 32) <= 1).all()
        columns, rows = np.floor(joints_of(sequence)[..., :2]).astype(int).transpose(2, 0, 1)
        frames, joints = np.nonzero((columns >= 0) & (columns < 64))
        assert silhouette[frames, rows[frames, joints], columns[frames, joints]].mean() > 0.99 * 255


def test_angle_0_shows_the_back():
    back, side, front = (record("BG", view) for view in ("L1-000", "L1-090", "L1-180"))
    assert where(front, "face").sum() > 2 * where(back, "face").sum()
    assert where(back, "scarf").sum() > 10 * where(front, "scarf").sum()
    assert where(back, "left shoe").nonzero()[2].mean() < 32
    assert where(front, "left shoe").nonzero()[2].mean() > 32
    assert (joints_of(back)[:, 5, 0] < joints_of(back)[:, 6, 0]).all()
    assert (joints_of(side)[:, 0, 0] > joints_of(side)[:, 3, 0]).all()


def test_parsing_classes_run_from_head_to_foot():
    normal = record()
    names = ("face", "upper clothes", "pants", "right shoe")
    heights = [where(normal, name).nonzero()[1].mean() for name in names]
    assert heights == sorted(heights)
    assert where(record("CL"), "coat").any() and not where(normal, "coat").any()


def test_every_factor_changes_the_walk_more_than_walking_again_does():
    normal = energy(record("NM1"))
    again = np.linalg.norm(energy(record("NM2")) - normal)
    assert again > 0
    for factor in set(catalog.FACTORS) - {"NM"}:
        assert np.linalg.norm(energy(record(factor)) - normal) > 1.2 * again, factor


def test_identity_shows_in_the_silhouettes():
    gallery, probes = (
        np.array([energy(record(walk, "L1-135", subject)).ravel() for subject in SUBJECTS])
        for walk in ("NM1", "NM2")
    )
    nearest = np.linalg.norm(probes[:, None] - gallery, axis=2).argmin(axis=1)
    assert (nearest == np.arange(len(SUBJECTS))).mean() > 0.8


def test_rgb_shows_the_silhouette_between_black_bars():
    sequence = record("BG", rgb=True)
    rgb = sequence["rgb"]
    assert (rgb.dtype, rgb.shape) == (np.uint8, (len(sequence["sil"]), 3, 96, 96))
    assert not rgb[..., :15].any() and rgb[..., 15:-15].min(axis=1).mean() > 15
    person = (rgb != rgb[:1, :, :1, 15:16]).any(axis=1) & rgb.any(axis=1)
    nearest = (np.arange(64) * 1.5 + 0.75).astype(int)
    person, mask = person[:, nearest][:, :, nearest], sequence["sil"] > 0
    assert (person & mask).sum() / (person | mask).sum() > 0.75


def test_the_nearer_sphere_hides_the_farther():
    centres = np.array([[[0, -1.0, 0]], [[0, 1.0, 0]]])
    scene = Scene(centres, np.array([0.2, 0.2]), np.array([3, 7], np.int32), centres)
    for angle, seen in ((0, 3), (180, 7)):
        classes = shoot(scene, angle, 0, 64).classes
        assert set(classes.ravel()) == {0, seen}
        assert (classes > 0).mean() == pytest.approx(np.pi / 4, abs=0.05)
