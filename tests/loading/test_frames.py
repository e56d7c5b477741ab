import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ccgr_data import Frames, UsageError
from ccgr_data._runtime.hashing import mix
from ccgr_data.loading.order import draw

lengths = st.lists(st.integers(1, 60), min_size=1, max_size=6).map(np.array)


def pick(frames, lengths, seed=0):
    picks, counts = frames.pick(mix(seed, np.arange(len(lengths))), np.array(lengths))
    assert not any(row[count:].any() for row, count in zip(picks, counts, strict=True))
    return [row[:count] for row, count in zip(picks, counts, strict=True)]


@given(lengths, st.integers(1, 40), st.integers(0, 99))
def test_unordered_clips_repeat_frames_only_when_they_must(lengths, count, seed):
    for picks, length in zip(pick(Frames(count), lengths, seed), lengths, strict=True):
        assert len(picks) == count
        assert 0 <= picks.min() <= picks.max() < length
        assert length < count or len(set(picks)) == count


@given(lengths, st.integers(1, 40), st.integers(0, 10), st.integers(0, 99))
def test_ordered_clips_stay_in_one_window(lengths, count, slack, seed):
    clips = pick(Frames(count, ordered=True, slack=slack), lengths, seed)
    for picks, length in zip(clips, lengths, strict=True):
        assert len(picks) == count
        assert 0 <= picks.min() <= picks.max() < length
        steps = np.diff(picks)
        assert length < count + slack or (steps > 0).all()
        assert (steps % length).sum() < count + slack


@given(lengths, st.booleans())
def test_a_clip_does_not_depend_on_its_batch_mates(lengths, ordered):
    frames = Frames((5, 30), ordered=ordered, slack=3 * ordered)
    np.testing.assert_array_equal(pick(frames, lengths)[0], pick(frames, lengths[:1])[0])


def test_choices_are_uniform():
    many = [20] * 4000
    frames = np.bincount(np.concatenate(pick(Frames(5), many)))
    starts = np.bincount([picks[0] for picks in pick(Frames(5, ordered=True), many)])
    counts = np.bincount([len(picks) for picks in pick(Frames((2, 6)), many)])[2:]
    for tally, choices in ((frames, 20), (starts, 16), (counts, 5)):
        assert len(tally) == choices
        assert np.abs(tally - tally.mean()).max() < 4 * tally.mean() ** 0.5


def test_slack_needs_order():
    with pytest.raises(UsageError, match="ordered=True"):
        Frames(30, slack=4)


def test_a_draw_reaches_all_of_a_very_large_population():
    [drawn] = draw(mix(0), np.array([70_000]), np.array([70_000]))
    assert np.array_equal(np.sort(drawn), np.arange(70_000))
