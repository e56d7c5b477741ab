"""A walk with known masks, and the ways in which people save one."""

import pickle

import av
import numpy as np
from PIL import Image

from ccgr_data.interop import SequenceFolder, prepare_walk
from ccgr_data.modalities import MODALITIES
from ccgr_data.sources.archives import open_source
from ccgr_data.sources.reader import read_walk
from ccgr_data.sources.tree import list_tree

KEY = "001/nm-01/090"


def raw_masks(count=11, shape=(120, 160)):
    """Each frame shows a figure of another width."""
    masks = np.zeros((count, *shape), np.uint8)
    for number, mask in enumerate(masks):
        mask[20:90, 30 + number : 40 + 3 * number] = mask[10:20, 33 + number : 38 + number] = 255
    return masks


def aligned(key):
    masks = np.zeros((4, 64, 64), np.uint8)
    masks[..., 24:40] = 255
    masks[..., 40] = np.random.default_rng(list(key.encode())).integers(0, 256, (4, 64))
    return masks


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else pickle.dumps(content))
    return path


def put_pictures(folder, frames, name="{}.png", mode=None, **options):
    """`name` is a format for the frames' numbers, or a list of names."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, frame in enumerate(frames, 1):
        picture = frame if isinstance(frame, Image.Image) else Image.fromarray(frame)
        file = name.format(number) if isinstance(name, str) else name[number - 1]
        (picture.convert(mode) if mode else picture).save(folder / file, **options)
    return folder


def put_video(path, frames, codec="mpeg4", rotation=0, **options):
    """`frames` are `(H, W)` or `(H, W, 3)`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=options) as video:
        stream = video.add_stream(codec, 10)
        encoder = stream.codec_context
        encoder.height, encoder.width = frames[0].shape[:2]
        encoder.pix_fmt = {"png": "rgb24", "ffv1": "bgr0"}.get(codec, "yuv420p")
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in frames:
            picture = Image.fromarray(np.ascontiguousarray(frame)).convert("RGB")
            video.mux(stream.encode(av.VideoFrame.from_image(picture)))
        video.mux(stream.encode())
    return path


def _as_ingest_reads(root):
    walk = list_tree([open_source(root)], None).walks["silhouette"][KEY]
    return read_walk(walk, MODALITIES["silhouette"], None)


#: Each takes a tree, and gives the silhouettes of `KEY`.
READERS = (
    _as_ingest_reads,
    lambda root: SequenceFolder(root)[0]["silhouette"].numpy(),
    lambda root: prepare_walk(root / KEY).numpy(),
)
