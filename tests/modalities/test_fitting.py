import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ccgr_data import UsageError
from ccgr_data.modalities import MODALITIES, RGB_FITS, Fit, make_fit
from ccgr_data.modalities.fitting import content_of, interleaved
from tests.modalities.rules import RULES, strip


def noise_on_black(canvas, boxes):
    """A frame for each (height, width), on padding that is not quite black."""
    random = np.random.default_rng(0)
    clip = random.integers(0, 16, (len(boxes), 3, *canvas), np.uint8)
    for frame, box in zip(clip, boxes, strict=True):
        top, left = (random.integers(room + 1) for room in np.subtract(canvas, box))
        frame[:, top : top + box[0], left : left + box[1]] = random.integers(16, 256, (3, *box))
    return clip


def assert_follows_the_rule(clip, fit):
    resized = MODALITIES["rgb"].resize(clip, fit)
    expected = np.array([RULES[fit.mode](frame, fit[:2]) for frame in clip], float)
    assert (resized.dtype, resized.shape) == (np.uint8, expected.shape)
    # On noise, sampling 1/64 of a pixel off the rule's positions costs up to 4 levels.
    assert np.abs(resized - expected).max() <= (5 if fit.mode in ("frame", "person") else 1)
    assert np.abs(resized - expected).mean() < 1


@pytest.mark.parametrize("mode", RGB_FITS)
@pytest.mark.parametrize("canvas", [(252, 286), (300, 101), (256, 128), (720, 1280)])
def test_each_fit_follows_its_rule(mode, canvas):
    clip = noise_on_black(canvas, [(220, 99), (60, 100), (0, 0)])
    assert_follows_the_rule(clip, Fit(256, 128, mode))


@pytest.mark.parametrize("box", [(192, 50), (128, 128), (31, 200), (200, 131), (1, 1), (0, 0)])
def test_biggaits_frames_follow_opencvs_area_mode(box):
    assert_follows_the_rule(noise_on_black((200, 210), [box]), Fit(128, 128, "area"))


@settings(max_examples=60)
@given(st.sampled_from(RGB_FITS), *[st.integers(1, 40)] * 4)
def test_any_sizes(mode, height, width, new_height, new_width):
    clip = noise_on_black((height, width), [(height, width), (1, width), (height, 1)])
    assert_follows_the_rule(clip, Fit(new_height, new_width, mode))


def test_content_is_judged_by_grey():
    random = np.random.default_rng(1)
    clip = np.zeros((300, 3, 30, 30), np.uint8)
    for frame in clip:
        rows, columns = random.integers(30, size=(2, 3))
        frame[:, rows, columns] = random.integers(0, [[40], [24], [90]], (3, 3))
    sizes = [(0, 0) if (found := strip(frame)) is None else found.shape[1:] for frame in clip]
    assert [content_of(interleaved(frame)).shape[:2] for frame in clip] == sizes


def test_a_fit_needs_a_size_and_a_known_name():
    assert (make_fit(None), make_fit((8, 4), "Frame")) == (None, Fit(8, 4, "frame"))
    with pytest.raises(UsageError, match="needs a size"):
        make_fit(None, "person")
    with pytest.raises(UsageError, match="Choose from: stretch, frame, person"):
        make_fit((8, 4), "area")
