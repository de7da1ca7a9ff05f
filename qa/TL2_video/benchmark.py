"""Uniform frames and frames at given times, beside PyAV, OpenCV and torchcodec. Exits non-zero if the goal is missed.

Every contender gets the same shuffled requests and as many cores, and gives the same full-size RGB frames in batches.
The peers run in a DataLoader's processes, seek only where that saves decoding, and keep their files open.
"""

import argparse
import functools
import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import av
import numpy as np

from qa.support import DATA
from qa.support.race import race

GOAL, RATE, OPEN_FILES, BATCH = 1.5, 30, 16, 4
UNIFORM, WINDOW = 8, np.array([-0.2, -0.1, 0])


def encode(path, **options):
    """Ten seconds of real footage, at 480x270."""
    with av.open(DATA / "video" / "nasa_13013.mp4") as source, av.open(path, "w") as target:
        stream = target.add_stream("libx264", RATE, {"preset": "veryfast", **options}, width=480, height=270)
        for frame in itertools.islice(source.decode(max(source.streams.video, key=lambda s: s.width)), 10 * RATE):
            target.mux(stream.encode(av.VideoFrame.from_ndarray(frame.to_ndarray(), "yuv420p")))
        target.mux(stream.encode())
    return path


def short_videos(folder):
    """More than anyone keeps open, with a key frame every two seconds, as on the web."""
    first = encode(folder / "short.mp4", g="60")
    for n in range(100):
        os.link(first, folder / f"short{n}.mp4")
    return [(str(folder / f"short{n}.mp4"), None) for n in range(100)]


def long_videos(folder):
    """Four of five minutes, with a key frame at every other frame, as in data sets of robots."""
    part, rng = encode(folder / "part.mp4", g="2", crf="30"), np.random.default_rng(0)
    with av.open(folder / "long.mp4", "w") as target, av.open(part) as source:
        copy = target.add_stream_from_template(stream := source.streams.video[0])
        for n in range(30):
            source.seek(0)
            for packet in filter(lambda packet: packet.size, source.demux(stream)):
                packet.pts, packet.dts = (time + int(10 * n / stream.time_base) for time in (packet.pts, packet.dts))
                packet.stream = copy
                target.mux(packet)
    for n in range(4):
        os.link(folder / "long.mp4", folder / f"long{n}.mp4")
    return [
        (str(folder / f"long{n % 4}.mp4"), (rng.integers(RATE, 299 * RATE) + 0.5) / RATE + WINDOW) for n in range(4000)
    ]


def by_pipeflow(requests, threads):
    from pipeflow import fn, pipeline_def

    @pipeline_def(batch_size=BATCH, num_threads=threads, prefetch_queue_depth=2 * threads)  # as a DataLoader has
    def frames():
        rows = [
            (np.frombuffer(path.encode(), np.uint8), WINDOW if times is None else times) for path, times in requests
        ]
        path, times = fn.readers.dataset(rows)
        choice = {"num_frames": UNIFORM} if requests[0][1] is None else {"timestamps": times}
        return fn.decoders.video(path=path, max_open_videos=OPEN_FILES, **choice)

    pipe = frames()
    return (pipe.run()[0].as_array() for _ in itertools.count())


def numbers(times, count):
    return (np.linspace(0, count - 1, UNIFORM) + 0.5 if times is None else times * RATE).astype(int).tolist()


@functools.lru_cache(OPEN_FILES)
def opened(open_file, path):
    return open_file(path)


def open_pyav(path):
    stream = (container := av.open(path)).streams.video[0]
    stream.thread_count = 1
    return container, stream, av.video.reformatter.VideoReformatter()


def pyav(path, times):
    container, stream, reformatter = opened(open_pyav, path)
    found, frames, last, entries = [], None, -1, stream.index_entries
    for number in numbers(times, stream.frames):
        time = int(number / RATE / stream.time_base)
        if frames is None or entries.search_timestamp(time + entries[0].timestamp) > last + 1:
            container.seek(time, stream=stream)
            frames = container.decode(stream)
        frame, last = next(frame for frame in frames if frame.pts >= time), number
        found.append(reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray())
    return np.stack(found)


def open_opencv(path):
    import cv2

    cv2.setNumThreads(0)
    return cv2.VideoCapture(path, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])


def opencv(path, times):
    import cv2

    capture, found = opened(open_opencv, path), []
    for number in numbers(times, capture.get(cv2.CAP_PROP_FRAME_COUNT)):
        ahead = number - int(capture.get(cv2.CAP_PROP_POS_FRAMES))
        if not 0 <= ahead < 48:  # its seek goes to the key frame before a place 16 frames earlier
            ahead = 0 * capture.set(cv2.CAP_PROP_POS_FRAMES, number)
        for _ in range(ahead):
            capture.grab()
        found.append(cv2.cvtColor(capture.read()[1], cv2.COLOR_BGR2RGB))
    return np.stack(found)


def open_torchcodec(path):
    from torchcodec.decoders import VideoDecoder

    return VideoDecoder(path, dimension_order="NHWC", num_ffmpeg_threads=1, seek_mode="approximate")


def torchcodec(path, times):
    decoder = opened(open_torchcodec, path)
    return decoder.get_frames_at(numbers(times, len(decoder))).data


class Requests:
    def __init__(self, load, requests):
        self.load, self.requests = load, requests

    def __getitem__(self, index):
        return self.load(*self.requests[index])


def by_peer(load, requests, threads):
    import torch

    order, options = itertools.cycle(range(len(requests))), {"num_workers": threads, "multiprocessing_context": "fork"}
    return iter(torch.utils.data.DataLoader(Requests(load, requests), BATCH, sampler=order, **options))


def contender(load, requests, threads):
    batches = by_peer(load, requests, threads) if load else by_pipeflow(requests, threads)
    for clip, request in zip(np.asarray(next(batches)), requests, strict=False):
        difference = abs(clip.astype(int) - pyav(*request)).mean()  # the libraries' conversions round differently
        assert difference < (1.5 if load in (opencv, torchcodec) else 1e-9), f"{load} gives other frames: {difference}"
    return lambda: len(next(batches))


def has_torchcodec():
    trial = f"from torchcodec.decoders import VideoDecoder; VideoDecoder({str(DATA / 'video' / 'cfr.mov')!r})[0]"
    if failed := subprocess.run([sys.executable, "-c", trial], capture_output=True).returncode:
        print("torchcodec is left out. It needs `pip install torchcodec`, and the system's FFmpeg libraries.")
    return not failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0)
    options, missed = parser.parse_args(), False
    peers = {"PyAV": pyav, "OpenCV": opencv} | ({"torchcodec": torchcodec} if has_torchcodec() else {})
    print(f"| Samples a second | pipeflow | {' | '.join(peers)} | Against the best | Goal |")
    print("|---|" + "--:|" * (len(peers) + 3))
    for job, make in (f"{UNIFORM} uniform frames", short_videos), (f"{len(WINDOW)} frames at given times", long_videos):
        with tempfile.TemporaryDirectory() as folder:
            common = {"requests": make(Path(folder)), "threads": options.threads}
            entrants = {
                name: (contender, {"load": load, **common}) for name, load in ({"pipeflow": None} | peers).items()
            }
            rates = [rate for rate, _ in race(entrants, options.rounds, options.seconds).values()]
        missed |= (ratio := rates[0] / max(rates[1:])) < GOAL
        cells = " | ".join(f"{rate:,.0f}" for rate in rates)
        print(f"| {job} | {cells} | {ratio:.2f}x | {GOAL}x{', missed' * (ratio < GOAL)} |", flush=True)
    return missed


if __name__ == "__main__":
    raise SystemExit(main())
