import io
import multiprocessing
import tracemalloc
from functools import cache

import av
import numpy as np
import pytest
from hypothesis import given, settings

from ccgr_data import DataError
from ccgr_data.modalities import MODALITIES, RGB_FITS, Fit
from ccgr_data.store.format.video import count_frames, decode_video, video_frame_shape
from tests.fuzzing import mutations
from tests.modalities.rules import strip

FRAMES = 40
KINDS = {
    "mpeg4": {},
    "mpeg4 with B frames": {"options": {"bf": "2"}},
    "mpeg4 with sound": {"sound": True},
    "mpeg4 with dropped frames": {"step": 2},
    "mpeg4 from a pipe": {"piped": True},
    "mjpeg": {"codec": "mjpeg", "pixels": "yuvj420p"},
    "ffv1": {"codec": "ffv1", "pixels": "bgr0"},
    "uncompressed": {"codec": "rawvideo", "pixels": "bgr24"},
    "uncompressed with alpha": {"codec": "rawvideo", "pixels": "bgra"},
    "png with alpha": {"codec": "png", "pixels": "rgba"},
    "h264": {"codec": "libx264"},
    "h264 without B frames": {"codec": "libx264", "options": {"bf": "0"}},
}


class Pipe:
    def __init__(self, buffer):
        self.write = buffer.write


def encode(
    codec="mpeg4",
    pixels="yuv420p",
    options=None,
    *,
    piped=False,
    sound=False,
    step=1,
    frames=FRAMES,
):
    """A textured block that moves and widens on black, with a key frame every 12 frames."""
    texture = (
        np.random.default_rng(0).integers(60, 256, (10, 12, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    )
    buffer = io.BytesIO()
    with av.open(Pipe(buffer) if piped else buffer, "w", "avi") as file:
        stream = file.add_stream(codec, 25, {"g": "12", **(options or {})})
        encoder = stream.codec_context
        encoder.height, encoder.width, encoder.pix_fmt = 48, 72, pixels
        audio = file.add_stream("pcm_s16le", 8000, layout="mono") if sound else None
        for number in range(frames):
            image, left, width = np.zeros((48, 72, 3), np.uint8), number % 40, 12 + number % 40 // 2
            image[4:44, left : left + width] = texture[:, :width]
            frame = av.VideoFrame.from_ndarray(image, "rgb24")
            frame.pts = number * step
            file.mux(stream.encode(frame))
            if audio:
                samples = av.AudioFrame.from_ndarray(np.zeros((1, 320), np.int16), layout="mono")
                samples.sample_rate, samples.pts = 8000, 320 * number
                file.mux(audio.encode(samples))
        file.mux(stream.encode())
    return buffer.getvalue()


@cache
def video(kind="mpeg4"):
    return encode(**KINDS[kind])


def plainly_decoded(member):
    with av.open(io.BytesIO(member)) as file:
        frames = [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
    return np.array(frames).transpose(0, 3, 1, 2)


def with_index_flags(member, flags):
    data = np.frombuffer(member, np.uint8).copy()
    data[member.rindex(b"idx1") + 12 :: 16] = flags
    return data.tobytes()


@pytest.mark.parametrize("kind", KINDS)
def test_picked_frames_are_those_of_a_plain_decoding(kind):
    member, random = video(kind), np.random.default_rng(0)
    whole = plainly_decoded(member)
    assert (count_frames(member), video_frame_shape(member)) == (FRAMES, (3, 48, 72))
    for picks in (range(FRAMES), range(26, 31), [39], [12, 0, 12], random.integers(FRAMES, size=9)):
        clip = decode_video(memoryview(member), picks, frames=FRAMES)
        np.testing.assert_array_equal(clip, whole[list(picks)], strict=True)


@pytest.mark.parametrize("kind", ["mpeg4", "ffv1", "h264 without B frames"])
@pytest.mark.parametrize("flags", [0, 0x10], ids=["no key frames", "all key frames"])
def test_an_index_that_is_wrong_about_key_frames_changes_nothing(kind, flags):
    clip = decode_video(with_index_flags(video(kind), flags), [0, 17, 30], frames=FRAMES)
    np.testing.assert_array_equal(clip, plainly_decoded(video(kind))[[0, 17, 30]])


@pytest.mark.parametrize("kind", ["mpeg4", "mpeg4 with sound", "mpeg4 with dropped frames"])
def test_only_frames_from_the_key_frame_to_the_pick_are_decoded(kind):
    """All other frames are overwritten with bytes that stop the decoder."""
    member = video(kind)
    data = bytearray(member)
    with av.open(io.BytesIO(member)) as file:
        for number, packet in enumerate(packet for packet in file.demux(video=0) if packet.size):
            if number not in (0, 1, 24, 25, 26, 27):
                data[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    clip = decode_video(bytes(data), [26, 1, 27], frames=FRAMES)
    np.testing.assert_array_equal(clip, plainly_decoded(member)[[26, 1, 27]])
    with pytest.raises(DataError):
        decode_video(bytes(data), [26, 1, 27])


@pytest.mark.parametrize("mode", [*RGB_FITS, "area"])
def test_a_video_is_fitted_and_measured_as_its_frames_are(mode):
    picks, fit = [30, 2, 30, 17], Fit(32, 16, mode)
    whole = plainly_decoded(video())[picks]
    out, ratios = np.full((4, 3, 32, 16), 99, np.uint8), np.zeros((4, 2), np.int64)
    assert decode_video(video(), picks, fit, frames=FRAMES, out=out, ratios=ratios) is out
    np.testing.assert_array_equal(out, MODALITIES["rgb"].resize(whole, fit))
    np.testing.assert_array_equal(ratios, [strip(frame).shape[1:] for frame in whole])


def test_memory_does_not_grow_with_a_videos_length():
    def peak(frames):
        member = memoryview(encode(frames=frames))
        tracemalloc.start()
        decode_video(member, range(frames), Fit(2, 2, "person"), frames=frames)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    decode_video(video(), [0], Fit(2, 2))  # imports
    assert peak(1300) - peak(700) < 600 * 72 * 48 * 3 / 10


@pytest.mark.parametrize("frames", [None, FRAMES])
def test_a_frame_past_the_end(frames):
    with pytest.raises(DataError, match="ends before frame 40"):
        decode_video(video(), [3, 40], frames=frames)


@pytest.mark.parametrize("kind", ["mpeg4", "mpeg4 from a pipe"])
@pytest.mark.parametrize("share", [0.3, 0.6, 0.9])
def test_an_unfinished_download_is_refused(kind, share):
    member = video(kind)
    start = member.index(b"movi")
    end = start + int(share * (len(member) - start))
    with pytest.raises(DataError, match="NUL bytes"):
        count_frames(member[:end].ljust(len(member), b"\0"))
    with pytest.raises(DataError, match="NUL bytes"):
        count_frames(member[: start + 50].ljust(end, b"\0") + member[end:])
    with pytest.raises(DataError, match="cut short"):
        count_frames(member[:end])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"#EXTM3U\n", "not an AVI"),
        (lambda data: data[:-100] + bytes(100), "NUL bytes"),
        (lambda data: data[:12] + b"\xff" * len(data), "not a valid AVI"),
    ],
)
def test_a_bad_video_is_named(damage, cause):
    with pytest.raises(DataError, match=cause):
        count_frames(damage(video()))


@pytest.mark.parametrize("tail", [bytes(512), b"a signature of some program"])
def test_bytes_after_a_whole_video_are_harmless(tail):
    assert count_frames(video() + tail) == FRAMES


def test_metadata_in_another_encoding_than_utf8_is_harmless():
    before, software, after = video().partition(b"Lavf")
    assert software and b"ISFT" in before
    assert count_frames(before + "步态".encode("gbk") + after) == FRAMES


@settings(max_examples=150)
@given(mutations(encode(frames=14)))
def test_a_damaged_video_gives_frames_or_our_own_error(member):
    try:
        frames = count_frames(member)
        assert len(decode_video(member, [frames - 1], frames=frames)) == 1
    except DataError as error:
        assert len(str(error)) < 400


def test_a_forked_child_decodes_after_its_parent_has():
    arguments = (video(), [0], Fit(256, 128, "frame"))
    clip = decode_video(*arguments)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply_async(decode_video, arguments).get(30), clip)
