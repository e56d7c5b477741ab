import io
import multiprocessing

import av
import numpy as np

from ccgr_data.store.format.video import decode_video, video_frame_shape


def test_a_forked_child_decodes_after_its_parent_has():
    with av.open(buffer := io.BytesIO(), "w", "avi") as video:
        stream = video.add_stream("mpeg4", 25, width=128, height=256)
        planes = np.full((384, 128), 128, np.uint8)
        video.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")) + stream.encode())
    member = buffer.getvalue()
    clip = decode_video(member, [0])
    assert video_frame_shape(member) == clip.shape[1:] == (3, 256, 128)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply_async(decode_video, (member, [0])).get(30), clip)
