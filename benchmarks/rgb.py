"""Time RGB clips straight from AVI files, beside OpenCV doing the same work.

    python -m benchmarks.rgb VIDEOS [SECTION...] [--keep FOLDER] [--small]

VIDEOS is a folder with AVIs of person crops on black, as CCGR-Mini's are. It runs on Linux.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import cycle
from pathlib import Path

import av
import cv2
import numpy as np

from benchmarks.gil import share_under_the_gil
from benchmarks.harness import drain, judge, judge_speed, per_item, show, take_turns
from ccgr_data import CCGR, Frames, catalog
from ccgr_data.ingest import ingest
from ccgr_data.modalities import RGB_FITS, Fit
from ccgr_data.store.format.video import count_frames, decode_video

HEIGHT, WIDTH, CLIP, CORES = 256, 128, 30, 2
TARGET = 1.15  # times as fast as OpenCV

# Loads a few small batches in a process of its own, and prints its peak memory in kB.
_PEAK_MEMORY = """
import re, sys
from itertools import islice
from ccgr_data import CCGR
ds = CCGR(sys.argv[1], modality="rgb", frames=30, rgb_size=(256, 128), rgb_fit="person")
for _ in islice(ds.identity_batches(2, 1, threads=1), 8):
    pass
print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""


class Inputs:
    """Videos of three kinds, and a store of each, made when they are first needed."""

    def __init__(self, videos: Path, folder: Path, small: bool) -> None:
        self._given = sorted(videos.resolve().rglob("*.avi"))[:128]
        self._given = [path for path in self._given if path.is_file()]
        self._folder = folder.resolve() / ("small" if small else "usual")
        self.batch, self.batches, self.rounds = (2, 2, 1) if small else (32, 6, 5)

    def videos(self, kind: str) -> list[Path]:
        """`given`; `720p`, the first on a 1280 x 720 canvas; `long`, the first 20 times over."""
        if kind == "given":
            return self._given
        if not (path := self._folder / f"{kind}.avi").exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            frames = list(_read_all(self._given[0]))
            if kind == "720p":
                frames = [_fitted(frame, 720, 1280) for frame in frames]
            _write_video(path.with_suffix(".partial"), frames * (20 if kind == "long" else 1))
            path.with_suffix(".partial").rename(path)
        return [path]

    def store(self, kind: str) -> Path:
        """Enough sequences for a batch of different subjects, with the videos taken in turn."""
        root, tree = self._folder / f"{kind}-store", self._folder / f"{kind}-tree"
        if not (root / "manifest.json").exists():
            count = 2 if kind == "long" else max(self.batch, len(self.videos(kind)))
            for subject, video in zip(range(1, count + 1), cycle(self.videos(kind))):
                place = tree / str(subject) / catalog.WALKS[0].folder / catalog.VIEWS[0].folder
                place.mkdir(parents=True, exist_ok=True)
                (place / "rgb.avi").unlink(missing_ok=True)
                (place / "rgb.avi").symlink_to(video)
            ingest(tree, root)
        return root


def _write_video(path: Path, frames: list[np.ndarray]) -> None:
    with av.open(str(path), "w", "avi") as file:
        stream = file.add_stream("mpeg4", 25, {"g": "12", "qmin": "3", "qmax": "3"})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "bgr24")))
        file.mux(stream.encode())


def _capture(path: Path) -> cv2.VideoCapture:
    return cv2.VideoCapture(str(path), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])


def _read_all(path: Path) -> Iterator[np.ndarray]:
    capture = _capture(path)
    while (result := capture.read())[0]:
        yield result[1]


def _stripped(frame: np.ndarray) -> np.ndarray:
    _, mask = cv2.threshold(cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY), 15, 255, cv2.THRESH_BINARY)
    left, top, width, height = cv2.boundingRect(mask)
    return frame[top : top + height, left : left + width] if width else frame


def _fitted(frame: np.ndarray, height: int = HEIGHT, width: int = WIDTH) -> np.ndarray:
    scaled = max(1, height * frame.shape[1] // frame.shape[0])
    resized = cv2.resize(frame, (scaled, height))
    if scaled >= width:
        return resized[:, (scaled - width + 1) // 2 :][:, :width]
    left = (width - scaled) // 2
    return cv2.copyMakeBorder(resized, 0, 0, left, width - scaled - left, cv2.BORDER_CONSTANT)


IN_OPENCV = {
    "frame": _fitted,
    "person": lambda frame: _fitted(_stripped(frame)),
    "stretch": lambda frame: cv2.resize(_stripped(frame), (WIDTH, HEIGHT)),
    "area": lambda frame: cv2.resize(_stripped(frame), (128, 128), interpolation=cv2.INTER_AREA),
}


def _read_clip(
    path: Path, fit: str, ordered: bool, seek: bool, seed: int, clip: np.ndarray
) -> None:
    """It converts only the picked frames, stops at the last, and with `seek` jumps to the first."""
    capture, rng = _capture(path), np.random.default_rng(seed)
    length = int(capture.get(cv2.CAP_PROP_FRAME_COUNT))
    if ordered:
        picks = rng.integers(length - CLIP + 1) + np.arange(CLIP)
    else:
        picks = rng.choice(length, CLIP, replace=False)
    slots, frame = dict(zip(picks.tolist(), clip, strict=True)), None
    if start := min(slots) if seek else 0:
        capture.set(cv2.CAP_PROP_POS_FRAMES, start)
    for number in range(start, max(slots) + 1):
        capture.grab()
        if number in slots:
            _, frame = capture.retrieve(frame)
            cv2.split(IN_OPENCV[fit](frame), list(slots[number][::-1]))


def _opencv_batches(
    videos: list[Path], size: int, fit: str, ordered: bool, seek: bool = False
) -> Iterator[np.ndarray]:
    """The least that a loader could do: threads that never wait write into one array."""
    batch = np.empty((size, CLIP, 3, HEIGHT, WIDTH), np.uint8)

    def read(number: int) -> None:
        _read_clip(videos[number % len(videos)], fit, ordered, seek, number, batch[number % size])

    with ThreadPoolExecutor(CORES) as pool, closing(pool.map(read, range(16 * size))) as clips:
        while drain(clips, size):
            yield batch


def _race(inputs: Inputs, kind: str, fit: str, ordered: bool = False) -> None:
    ds = CCGR(
        inputs.store(kind),
        modality="rgb",
        frames=Frames(CLIP, ordered=ordered),
        rgb_size=(HEIGHT, WIDTH),
        rgb_fit=fit,
    )
    size = inputs.batch if kind == "given" else max(2, inputs.batch // 8)
    peer = partial(_opencv_batches, inputs.videos(kind), size, fit, ordered)
    streams = {"ours": lambda: ds.identity_batches(size, 1), "OpenCV": peer}
    if ordered:
        streams["OpenCV, seeking"] = partial(peer, seek=True)
    # As many untimed batches come first, since our loader is still allocating its buffers then.
    trials = {
        name: per_item(make, inputs.batches, inputs.batches) for name, make in streams.items()
    }
    rounds = take_turns(trials, inputs.rounds)
    print(f"  {kind} videos, rgb_fit={fit!r}, {size} {'ordered' if ordered else 'unordered'} clips")
    show(times := {name: statistics.median(taken) for name, taken in rounds.items()})
    ratios = [min(peers) / ours for ours, *peers in zip(*rounds.values(), strict=True)]
    print(f"    ours / OpenCV in single rounds: {min(ratios):.2f} to {max(ratios):.2f}")
    judge_speed(times, "ours", "OpenCV", TARGET)


def speed(inputs: Inputs) -> None:
    for fit in RGB_FITS:
        _race(inputs, "given", fit)
    _race(inputs, "given", "frame", ordered=True)


def large(inputs: Inputs) -> None:
    for fit in RGB_FITS:
        _race(inputs, "720p", fit)


def values(inputs: Inputs) -> None:
    """Grey levels between our frames and OpenCV's. "area" is the adapter's, for BigGait."""
    for kind in ("given", "720p"):
        data, frames = (path := inputs.videos(kind)[0]).read_bytes(), list(_read_all(path))
        for mode, resize in IN_OPENCV.items():
            theirs = np.array(list(map(resize, frames))).transpose(0, 3, 1, 2)[:, ::-1]
            ours = decode_video(data, range(count_frames(data)), Fit(*theirs.shape[2:], mode))
            error = np.abs(ours.astype(np.int16) - theirs)
            print(f"    {kind:<6}{mode:<8} mean {error.mean():.2f}, most {error.max()}")
            if mode == "frame":
                judge(f"{kind} videos, mean difference from OpenCV", error.mean(), at_most=2)


def gil(inputs: Inputs) -> None:
    """With one decoding thread."""
    for fit in RGB_FITS:
        ds = CCGR(
            inputs.store("given"),
            modality="rgb",
            frames=CLIP,
            rgb_size=(HEIGHT, WIDTH),
            rgb_fit=fit,
        )
        drain(batches := iter(ds.identity_batches(inputs.batch, 1, threads=1)), 2)
        share = share_under_the_gil(partial(drain, batches, inputs.batches))
        judge(f"% of time under the GIL, {fit}", 100 * share, at_most=10)


def memory(inputs: Inputs) -> None:
    for kind in ("given", "long"):
        peak = int(
            subprocess.check_output([sys.executable, "-c", _PEAK_MEMORY, inputs.store(kind)])
        )
        data = inputs.videos(kind)[0].read_bytes()
        about = f"{count_frames(data):,} frames in {len(data) / 1e6:.1f} MB"
        show({f"clips from videos of {about}": peak}, "MB at most", 1e-3)


SECTIONS = {section.__name__: section for section in (values, speed, large, gil, memory)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", type=Path)
    parser.add_argument("sections", nargs="*", help=f"Default: all of {', '.join(SECTIONS)}.")
    parser.add_argument("--keep", type=Path, help="Keep the stores here, for later runs.")
    parser.add_argument("--small", action="store_true", help="Only check that the sections run.")
    given = parser.parse_args()
    if unknown := set(given.sections) - SECTIONS.keys():
        parser.error(f"no section {min(unknown)!r}; choose from {', '.join(SECTIONS)}")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    cv2.setNumThreads(0)  # for the peer. Ours never uses OpenCV's threads.
    with tempfile.TemporaryDirectory() as scratch:
        inputs = Inputs(given.videos, given.keep or Path(scratch), given.small)
        for name in given.sections or SECTIONS:
            print(f"\n== {name}", flush=True)
            SECTIONS[name](inputs)


if __name__ == "__main__":
    main()
