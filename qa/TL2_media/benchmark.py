"""Speech beside DALI, and shuffled video clips beside PyAV, OpenCV and DALI. Exits non-zero if a goal is missed."""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path

import av
import numpy as np
import soundfile

from qa.support import DATA
from qa.support.datasets.media import write_video
from qa.support.race import race

LENGTH, STRIDE, SIZE = 16, 2, 112
CODECS = {"H.264": {"codec": "libx264"}, "VP9": {"codec": "libvpx-vp9", "cpu-used": "5", "crf": "32", "b": "0"}}


def library_named(name):
    if name == "dali":
        from nvidia.dali import fn, pipeline_def
    else:
        from pipeflow import fn, pipeline_def
    return fn, pipeline_def


def speech(library, paths, threads):
    fn, pipeline_def = library_named(library)

    @pipeline_def(batch_size=32, num_threads=threads, device_id=None, seed=1)
    def define():
        audio, _ = fn.decoders.audio(fn.readers.file(files=paths, random_shuffle=True)[0], downmix=True)
        begin, length = fn.nonsilent_region(audio)
        audio = fn.preemphasis_filter(fn.slice(audio, start=begin, shape=length, axes=[0]))
        spectra = fn.spectrogram(audio, nfft=512, window_length=400, window_step=160)
        mel = fn.to_decibels(fn.mel_filter_bank(spectra, nfilter=80, sample_rate=16000), cutoff_db=-80.0)
        return fn.pad(mel, fill_value=-80.0)

    pipe = define()
    return lambda: len(pipe.run()[0])


def clips(library, paths, threads):
    fn, pipeline_def = library_named(library)

    @pipeline_def(batch_size=8, num_threads=threads, device_id=None, seed=1)
    def define():
        options = {"sequence_length": LENGTH, "stride": STRIDE, "random_shuffle": True, "initial_fill": 16}
        return fn.resize(fn.experimental.readers.video(filenames=paths, **options), size=(SIZE, SIZE))

    pipe = define()
    return lambda: len(pipe.run()[0])


def by_pyav(path, first):
    """Seeks by time, which is exact at these files' constant rate, and resizes while converting."""
    with av.open(path) as container:
        stream = container.streams.video[0]
        stream.thread_count, ticks = 1, int(1 / stream.average_rate / stream.time_base)
        container.seek(first * ticks, stream=stream)
        later = (frame for frame in container.decode(stream) if frame.pts >= first * ticks)
        convert = av.video.reformatter.VideoReformatter().reformat
        wanted = itertools.islice(later, 0, (LENGTH - 1) * STRIDE + 1, STRIDE)
        return np.stack([convert(frame, SIZE, SIZE, "rgb24", threads=1).to_ndarray() for frame in wanted])


def by_opencv(path, first):
    import cv2

    cv2.setNumThreads(1)
    capture = cv2.VideoCapture(path, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
    capture.set(cv2.CAP_PROP_POS_FRAMES, first)
    antialiased = {"interpolation": cv2.INTER_AREA}  # as the others are
    frames = (capture.retrieve()[1] for n in range((LENGTH - 1) * STRIDE + 1) if capture.grab() and n % STRIDE == 0)
    return np.stack(
        [cv2.cvtColor(cv2.resize(frame, (SIZE, SIZE), **antialiased), cv2.COLOR_BGR2RGB) for frame in frames]
    )


def data_loader(read, paths, frames, threads):
    import torch

    starts = list(itertools.product(paths, range(0, frames - (LENGTH - 1) * STRIDE, LENGTH * STRIDE)))
    endless = itertools.cycle(torch.randperm(len(starts)).tolist())

    def collate(chosen):
        return torch.from_numpy(np.stack([read(*start) for start in chosen]))

    options = {"num_workers": threads, "multiprocessing_context": "fork", "collate_fn": collate}
    batches = iter(torch.utils.data.DataLoader(starts, 8, sampler=endless, **options))
    return lambda: len(next(batches))


def copies(path, count):
    """More files than a reader keeps open, as in any real data set."""
    paths = [path.with_stem(f"{path.stem}-{n}") for n in range(count)]
    for copy in paths:
        copy.write_bytes(path.read_bytes())
    return list(map(str, paths))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--files", type=int, default=200)
    parser.add_argument("--frames", type=int, default=300, help="in each video")
    options = parser.parse_args()
    goals = []

    def compare(title, goal, entrants):
        rates = {name: rate for name, (rate, _) in race(entrants, options.rounds).items()}
        listed = "; ".join(f"{name} {rate:.1f}" for name, rate in rates.items())
        ratio = rates.pop("pipeflow") / max(rates.values())
        goals.append(ratio >= goal)
        print(
            "ok  " if goals[-1] else "MISS", f"{title}: {ratio:.2f}x the best peer (goal {goal}x). Per second: {listed}"
        )

    with tempfile.TemporaryDirectory() as folder:
        words = np.concatenate([soundfile.read(path)[0] for path in sorted(DATA.glob("audio/wav/*.wav"))] * 2)
        for kind in ("wav", "flac"):
            soundfile.write(path := Path(folder, f"speech.{kind}"), words[:160_000], 16000)
            job = {"paths": copies(path, options.files), "threads": options.threads}
            entrants = {name: (speech, job | {"library": name}) for name in ("pipeflow", "dali")}
            compare(f"log-mel of 10 s of {kind.upper()}", 1.5, entrants)

        with av.open(str(DATA / "video" / "nasa_13013.mp4")) as container:
            frames = [frame.to_ndarray(format="rgb24", width=456, height=256) for frame in container.decode(video=0)]
        for title, settings in CODECS.items():
            path = write_video(Path(folder, f"{settings['codec']}.mp4"), frames[: options.frames], g="60", **settings)
            job = {"paths": copies(path, options.files), "threads": options.threads}
            libraries = ["pipeflow"] + ["dali"] * (title == "VP9")  # DALI's CPU decoder has no H.264
            entrants = {name: (clips, job | {"library": name}) for name in libraries}
            for name, read in (("PyAV", by_pyav), ("OpenCV", by_opencv)):
                entrants[name] = data_loader, job | {"read": read, "frames": options.frames}
            compare(f"clips of {title}", 1.2, entrants)
    return 0 if all(goals) else 1


if __name__ == "__main__":
    sys.exit(main())
