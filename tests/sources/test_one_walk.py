"""One walk in each kind of file, and the order of its frames."""

import re
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ccgr_data import DataError, UsageError, transforms
from ccgr_data.interop import prepare_walk
from ccgr_data.sources.walk_files import candidates
from ccgr_data.training import embed_sequence
from ccgr_data.training.models import GaitBase
from tests import processes
from tests.fuzzing import mutations
from tests.sources.saving import KEY, READERS, put, put_pictures, put_video, raw_masks

MASKS = raw_masks(10)
CLEAN = transforms.align(MASKS).numpy()
COLOURS = MASKS[..., None] // np.array([1, 2, 4], np.uint8)


def suggestions(error):
    return re.findall(r"^    .*: '(.*)'$", str(error.value), re.M)


@pytest.mark.parametrize(
    "names",
    [
        [f"{1 + n / 20:g}.png" for n in range(1, 11)],  # 1.05, 1.1, 1.15, 1.2
        [f"t{9.5 + n / 4}s.png" for n in range(10)],
        [f"{0.95 + n / 20:.2f}.png" for n in range(10)],
        [f"cam1.{n}.png" for n in range(5, 15)],
        [f"001-nm-01-090-{n}.png" for n in range(95, 105)],
        [f"{n}_{1700000000900 + 40 * n}.png" for n in range(10)],
    ],
)
def test_frames_come_in_the_order_of_their_numbers(tmp_path, names):
    put_pictures(tmp_path / KEY, MASKS, names)
    for read in READERS:
        np.testing.assert_array_equal(read(tmp_path), CLEAN)


@pytest.mark.parametrize("name", ["{frame:04d}_{person}.png", "id{person}-f{frame}.png"])
def test_two_people_are_not_joined_into_one_walk(tmp_path, name):
    people = {1: slice(0, 6), 2: slice(6, 10)}
    for person, frames in people.items():
        names = [name.format(frame=frame, person=person) for frame in range(1, 7)]
        put_pictures(tmp_path / KEY, MASKS[frames], names)
    for read in READERS:
        with pytest.raises(UsageError, match="090 has 2 candidates") as error:
            read(tmp_path)
    for pattern, frames in zip(suggestions(error), people.values(), strict=True):
        np.testing.assert_array_equal(prepare_walk(tmp_path / KEY, files=pattern), CLEAN[frames])


@pytest.mark.parametrize("letters", ["abcdefg", "a"])
def test_frames_with_a_letter_are_not_dropped(tmp_path, letters):
    names = [f"{n:04d}{letter}.png".replace(" ", "") for n, letter in enumerate(f"{letters:>10}")]
    put(put_pictures(tmp_path, MASKS, names) / "preview.png", b"stray")
    with pytest.raises(UsageError, match=r"of one walk, the pattern is '\*\.png'"):
        prepare_walk(tmp_path)
    np.testing.assert_array_equal(prepare_walk(tmp_path, files="*.png"), CLEAN)


@pytest.mark.parametrize("ending", ["avi", "mp4", "MOV", "mkv"])
def test_videos_of_masks_and_of_colours(tmp_path, ending):
    put_video(tmp_path / KEY / f"walk.{ending}", MASKS)
    for read in READERS:
        assert np.abs(read(tmp_path).astype(int) - CLEAN).mean() < 0.5
    video = put_video(tmp_path / f"rgb.{ending}", COLOURS, "png" if ending == "MOV" else "ffv1")
    for options in ({}, {"rgb_size": (32, 16), "rgb_fit": "person"}):
        found, wanted = (prepare_walk(w, modality="rgb", **options) for w in (video, COLOURS))
        assert torch.equal(found, wanted)


def test_a_video_beside_its_masks_is_not_a_candidate(tmp_path):
    put_video(put_pictures(tmp_path, MASKS) / "walk.mp4", COLOURS)
    np.testing.assert_array_equal(prepare_walk(tmp_path), CLEAN)


@pytest.mark.parametrize("turns", [1, -1])
def test_a_phones_video_is_turned_upright(tmp_path, turns):
    if not hasattr(pytest.importorskip("av").VideoStream, "set_display_rotation"):
        pytest.skip("this PyAV cannot write a rotation")
    video = put_video(tmp_path / "a.mov", np.rot90(MASKS, -turns, (1, 2)), "png", 90 * turns)
    np.testing.assert_array_equal(prepare_walk(video), CLEAN)


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.avi", {}), ("a.mkv", {}), ("a.mp4", {}), ("a.mp4", {"movflags": "faststart"})],
)
def test_a_video_that_is_cut_short_is_refused(tmp_path, name, options):
    video = put_video(tmp_path / name, np.tile(MASKS, (3, 1, 1)), "ffv1", **options)
    data = video.read_bytes()
    video.write_bytes(data[: len(data) * 2 // 3])
    with pytest.raises(DataError, match=rf"{name} is (cut short|not a valid)"):
        prepare_walk(video)


@pytest.mark.parametrize("ending", ["avi", "mp4", "mov", "mkv", "webm"])
def test_a_playlist_is_never_followed(tmp_path, ending):
    put_video(tmp_path / "other.mp4", MASKS)
    playlist = put(tmp_path / f"walk.{ending}", b"ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(DataError, match=rf"walk\.{ending} is (cut short|not a valid)"):
        prepare_walk(playlist)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "1.png", "1.webp"])
def test_damage_gives_frames_or_a_data_error(tmp_path, name):
    file = tmp_path / name
    put_video(file, MASKS[:3]) if name[0] == "a" else put_pictures(tmp_path, COLOURS[:1], name)

    @settings(max_examples=40)
    @given(mutations(file.read_bytes()))
    def check(data):
        with suppress(DataError):
            assert prepare_walk(put(file, data)).shape[1:] == (64, 64)

    check()


@given(
    st.sets(st.from_regex(r"[ab_.]{0,2}([0-9]{1,2}[ab_.]?){1,2}\.png", fullmatch=True), max_size=6)
)
def test_no_numbered_picture_is_lost_or_taken_twice(names):
    assert sorted(name for walk in candidates(names) for name in walk) == sorted(names)


def test_another_kind_of_file_is_told_the_kinds(tmp_path):
    with pytest.raises(DataError, match=r"a\.flv is not a valid pickle.* end in \.avi, \.mp4"):
        prepare_walk(put(tmp_path / "a.flv", b"FLV"))


def test_an_npy_file_for_each_frame(tmp_path):
    (tmp_path / KEY).mkdir(parents=True)
    for number, mask in enumerate(MASKS, 5):
        np.save(tmp_path / KEY / f"{number}.npy", mask[None] > 0)  # as SAM gives a mask
    for read in READERS:
        np.testing.assert_array_equal(read(tmp_path), CLEAN)
    np.save(tmp_path / KEY / "7.npy", MASKS[:2])
    with pytest.raises(DataError, match=r"7\.npy has a mask of shape \(2, 120, 160\)"):
        prepare_walk(tmp_path / KEY)


def test_lists_and_tensors(tmp_path):
    paths = [put_pictures(tmp_path, MASKS[::-1]) / f"{10 - n}.png" for n in range(10)]
    halves = torch.tensor(MASKS > 0).bfloat16()
    with_gaps = [None, *MASKS[:4], np.zeros((0, 120, 160), bool), None, *MASKS[4:]]
    forms = [
        paths, [None, *map(str, paths)], halves, list(halves), halves[:, None], with_gaps,
        put(tmp_path / "list.pkl", with_gaps),
    ]  # fmt: skip
    for form in forms:
        np.testing.assert_array_equal(prepare_walk(form), CLEAN)
    assert len(prepare_walk([None, *COLOURS], modality="rgb")) == len(COLOURS)
    with pytest.raises(DataError, match="zero frames"):
        prepare_walk([None, None])


def test_the_manuals_example_with_a_stand_in_for_the_segmenter(tmp_path, monkeypatch):
    import transformers
    from transformers.modeling_outputs import SemanticSegmenterOutput

    def bright_is_person(self, pixel_values, **_):
        red = pixel_values[:, :1]
        return SemanticSegmenterOutput(logits=torch.cat([-red, red], dim=1))

    network = transformers.SegformerForSemanticSegmentation
    sizes = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4}
    config = transformers.SegformerConfig(id2label={0: "wall", 1: "person"}, **sizes)
    network(config).save_pretrained(tmp_path / "segmenter")
    preprocessing = b'{"image_processor_type": "SegformerImageProcessor"}'
    put(tmp_path / "segmenter/preprocessor_config.json", preprocessing)
    monkeypatch.setattr(network, "forward", bright_is_person)
    model = GaitBase(2, width=1 / 16)
    video = put_video(tmp_path / "anna.mov", [0 * COLOURS[0], *COLOURS[:4]], "png")

    page, names = (processes.REPOSITORY / "docs/folders.md").read_text("utf-8"), {}
    exec(re.search("(def embed_video.*?)```", page, re.S)[1], names)
    found = names["embed_video"](str(video), model, str(tmp_path / "segmenter"))
    torch.testing.assert_close(found, embed_sequence(model, MASKS[:4]))
