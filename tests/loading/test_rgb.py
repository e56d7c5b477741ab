import io
import re
import sys
import tarfile
from itertools import product

import av
import numpy as np
import pytest

from ccgr_data import CCGR, UsageError
from ccgr_data.ingest import ingest
from ccgr_data.interop import SequenceFolder
from ccgr_data.modalities import MODALITIES, RGB_FITS, Fit
from ccgr_data.store import Location
from ccgr_data.verify import verify
from tests import processes, trees

VIDEO_KEY, PICKLE_KEY = trees.KEYS[:2]


def person_on_black(frames=12):
    """Frame n has a block of grey 40 + 10 n, which widens."""
    clip = np.zeros((frames, 3, 48, 32), np.uint8)
    for number, frame in enumerate(clip):
        frame[:, 8:40, 4 : 12 + number] = 40 + 10 * number
    return clip


def avi(clip):
    buffer = io.BytesIO()
    with av.open(buffer, "w", "avi") as file:
        stream = file.add_stream("ffv1", 25)  # lossless
        encoder = stream.codec_context
        encoder.height, encoder.width, encoder.pix_fmt = *clip.shape[2:], "bgr0"
        for frame in clip:
            image = np.ascontiguousarray(frame.transpose(1, 2, 0))
            file.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        file.mux(stream.encode())
    return buffer.getvalue()


def put_video(folder, data):
    path = trees.put(folder, VIDEO_KEY, "rgb", data)
    path.rename(path.with_suffix(".avi"))


@pytest.fixture
def store(tmp_path):
    put_video(tmp_path / "tree", avi(person_on_black()))
    trees.put(tmp_path / "tree", PICKLE_KEY, "rgb", person_on_black()[..., :30])
    ingest([tmp_path / "tree"], Location(tmp_path / "store"))
    return tmp_path / "store"


def test_video_is_stored_as_it_is_and_decoded(store, tmp_path):
    with tarfile.open(store / "rgb/0001.tar") as tar:
        stored = tar.extractfile(f"{VIDEO_KEY}.rgb.avi").read()
    assert stored == next((tmp_path / "tree").rglob("*.avi/*.avi")).read_bytes()
    np.testing.assert_array_equal(CCGR(store, modality="rgb")[0]["rgb"], person_on_black())
    assert verify(store).ok


def test_rgb_size_strips_the_padding_of_each_frame(store):
    [batch] = CCGR(store, modality="rgb", rgb_size=(16, 8)).batches(2)
    greys = (40 + 10 * np.arange(12))[:, None, None, None]
    np.testing.assert_array_equal(batch["rgb"], np.broadcast_to(greys, (2, 12, 3, 16, 8)))


@pytest.mark.parametrize("mode", RGB_FITS)
def test_rgb_fit_reaches_videos_and_arrays(store, mode):
    ds = CCGR(store, modality=["rgb"], rgb_size=(24, 16), rgb_fit=mode)
    [batch] = ds.batches(2)
    for clip, width in zip(batch["rgb"].numpy(), (32, 30), strict=True):
        wanted = MODALITIES["rgb"].resize(person_on_black()[..., :width], Fit(24, 16, mode))
        assert np.abs(clip.astype(int) - wanted).mean() < 2
    assert ds.frame_shapes() == {"rgb": {(3, 24, 16): (2, VIDEO_KEY)}}


def test_frame_shapes_are_those_that_are_loaded(store):
    assert CCGR(store, modality=["rgb", "ratios"]).frame_shapes() == {
        "rgb": {(3, 48, 32): (1, VIDEO_KEY), (3, 48, 30): (1, PICKLE_KEY)},
        "ratios": {(2,): (2, VIDEO_KEY)},
    }


def test_a_folder_gives_a_video_as_a_store_does(store, tmp_path):
    options = {"modality": "rgb", "rgb_size": (24, 16), "rgb_fit": "frame"}
    folder = SequenceFolder(tmp_path / "tree", files="*.avi", **options)
    np.testing.assert_array_equal(folder[0]["rgb"], CCGR(store, **options)[VIDEO_KEY]["rgb"])


def test_frames_of_different_sizes_cannot_share_a_batch(store):
    with pytest.raises(UsageError, match=f"{PICKLE_KEY} has rgb frames of .* Set rgb_size"):
        list(CCGR(store, modality="rgb").batches(2))


def test_without_pyav_the_error_gives_the_install_command(store, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    assert CCGR(store, modality="rgb")[PICKLE_KEY]["rgb"].shape == (12, 3, 48, 30)
    with pytest.raises(UsageError, match=r"pip install .*\[rgb\]"):
        CCGR(store, modality="rgb")[VIDEO_KEY]


def test_opencv_is_needed_to_resize_but_not_to_ingest(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    put_video(tmp_path / "tree", avi(person_on_black()))
    trees.put(tmp_path / "tree", PICKLE_KEY, "rgb", person_on_black())
    ingest(tmp_path / "tree", store := tmp_path / "store")
    assert verify(store).ok
    np.testing.assert_array_equal(CCGR(store, modality="rgb")[PICKLE_KEY]["rgb"], person_on_black())
    for key in (VIDEO_KEY, PICKLE_KEY):
        with pytest.raises(UsageError, match=r"needs cv2.*pip install .*\[rgb\]"):
            CCGR(store, modality="rgb", rgb_size=8)[key]


FORKING = """
import sys
import numpy as np, psutil, torch
from ccgr_data import CCGR
from ccgr_data.modalities import MODALITIES, RGB_FITS, Fit

CCGR(sys.argv[1], modality="silhouette")[0]
assert "cv2" not in sys.modules
import cv2

cv2.setNumThreads(4)
torch.set_num_threads(1)
threads = psutil.Process().num_threads()
for size in [(256, 128), (256, 256), (448, 224), (1024, 1024)]:
    for mode in RGB_FITS:
        MODALITIES["rgb"].resize(np.full((1, 3, 720, 1280), 99, np.uint8), Fit(*size, mode))
assert psutil.Process().num_threads() <= threads, "OpenCV's pool has started"

ds = CCGR(sys.argv[2], modality="rgb", rgb_size=(256, 128))
wanted = [sample["rgb"] for sample in (ds[0], ds[1])]
loader = torch.utils.data.DataLoader(
    ds.indexed(), None, num_workers=2, multiprocessing_context="fork", timeout=60,
    worker_init_fn=lambda _: cv2.setNumThreads(1),
)
assert all(sample["rgb"].equal(clip) for sample, clip in zip(loader, wanted, strict=True))
print(cv2.getNumThreads())
"""


def test_opencvs_threads_are_left_alone_so_forked_workers_run(root, store):
    assert processes.python("-c", FORKING, root, store).split() == ["4"]


def test_the_manuals_model_trains_and_scores_with_a_tiny_backbone(tmp_path, ccgr):
    from transformers import Dinov2Config, Dinov2Model

    config = Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    Dinov2Model(config).save_pretrained(tmp_path / "backbone")
    page = (processes.REPOSITORY / "docs/rgb.md").read_text("utf-8")
    (tmp_path / "strips.py").write_text(re.search("(# strips.py\n.*?)```", page, re.S)[1])
    for subject, walk in product((1, 2, 601, 602), ("NM1", "NM2", "BG")):
        for view in ("L1-000", "L1-090"):
            trees.put(tmp_path / "tree", f"{subject}/{walk}/{view}", "rgb", person_on_black(3))
    ingest(tmp_path / "tree", tmp_path / "store")
    result = ccgr(
        *("train", tmp_path / "store", "--model", f"{tmp_path}/strips.py:Strips"),
        *("--model-arg", f"backbone={tmp_path}/backbone", "--out", tmp_path / "run"),
        *("--batch", "2x2", "--frames", "2", "--steps", "2", "--device", "cpu"),
    )
    assert result.code == 0, result.err
    assert np.load(tmp_path / "run/embeddings.npz")["embeddings"].shape == (12, 128, 16)
