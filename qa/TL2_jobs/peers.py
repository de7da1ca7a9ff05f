"""The jobs as users of torchvision, OpenCV and SPDL write them, and decoding alone as their floor."""

import itertools
import math
import random
from multiprocessing import get_context

import av
import cv2
import numpy as np
import soundfile
import torch
from PIL import Image
from torchvision import io
from torchvision.transforms import v2

from qa.support.contenders import MEAN, STD
from qa.TL2_jobs.scripts import CLIP_FRAMES, CLIP_SIZE, CLIP_STRIDE

GAIN, BIAS = (np.float32(values)[:, None, None] for values in (1 / np.array(STD), -np.array(MEAN) / STD))
REDUCED = {1: cv2.IMREAD_COLOR, **{n: getattr(cv2, f"IMREAD_REDUCED_COLOR_{n}") for n in (2, 4, 8)}}
VIDEO_FRAMES, VIDEO_RATE = 390, 30_000 / 1001
SPAN = (CLIP_FRAMES - 1) * CLIP_STRIDE + 1


def _endless(root):
    paths = sorted(map(str, root.glob("*/*")))
    random.Random(0).shuffle(paths)
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    return paths, itertools.cycle(range(len(paths)))


class _Files(torch.utils.data.Dataset):
    def __init__(self, paths, load):
        self.paths, self.load = paths, load

    def __getitem__(self, index):
        return self.load(self.paths[index])


def data_loader(load, root, threads, batch_size):
    """Worker processes that run the function of this module named `load`."""
    paths, order = _endless(root)
    options = {"num_workers": threads, "multiprocessing_context": "fork"}
    if load == "torch_speech":
        options["collate_fn"] = lambda features: torch.nn.utils.rnn.pad_sequence(features, batch_first=True)
    batches = iter(torch.utils.data.DataLoader(_Files(paths, globals()[load]), batch_size, sampler=order, **options))
    return lambda: len(next(batches))


def spdl_pipeline(load, root, threads, batch_size):
    from spdl.pipeline import PipelineBuilder

    paths, order = _endless(root)
    builder = PipelineBuilder().add_source(paths[n] for n in order).pipe(globals()[load], concurrency=threads)
    pipeline = builder.aggregate(batch_size).pipe(np.stack).add_sink(2).build(num_threads=threads)
    pipeline.start()
    return lambda: len(pipeline.get_item(timeout=600))


def floor(load, root, threads, batch_size):
    """Nothing is sent back from the processes."""
    paths, order = _endless(root)
    pool = get_context("fork").Pool(threads)
    tasks = (pool.apply_async(_discard, (load, [paths[n] for n in itertools.islice(order, batch_size)])) for _ in order)
    pending = list(itertools.islice(tasks, 2 * threads))

    def step():
        pending.append(next(tasks))
        return pending.pop(0).get()

    return step


def _discard(load, paths):
    for path in paths:
        globals()[load](path)
    return len(paths)


# torchvision: its own decoder, and v2 transforms on uint8

_CROP, _FINISH = (
    [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()],
    [v2.ToDtype(torch.float32), v2.Normalize(MEAN, STD, True)],
)
_POLICY = v2.RandAugment(2, 9, interpolation=v2.InterpolationMode.BILINEAR, fill=128)


def _torchvision(*transforms):
    composed = v2.Compose([*transforms, *_FINISH])
    return lambda path: composed(io.decode_image(path, mode="RGB"))


torchvision_classification, torchvision_rand_augment = _torchvision(*_CROP), _torchvision(*_CROP, _POLICY)
torchvision_thumbnails = _torchvision(v2.RandomCrop(28), v2.RandomHorizontalFlip())


def torch_speech(path, filters=torch.rand(80, 257), window=torch.hann_window(400)):  # noqa: B008
    audio = torch.from_numpy(soundfile.read(path, dtype="float32")[0])
    spectra = torch.stft(audio[1:] - 0.97 * audio[:-1], 512, 160, 400, window, return_complex=True)
    mel = (filters @ (spectra.real.square() + spectra.imag.square())).clamp_(min=1e-8).log10_().T
    deviation, mean = torch.std_mean(mel, dim=0)
    return (mel - mean) / (deviation + 1e-5)


# OpenCV


def _window(height, width):
    for _ in range(10):
        area, ratio = height * width * random.uniform(0.08, 1), math.exp(random.uniform(-0.2877, 0.2877))
        h, w = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < h <= height and 0 < w <= width:
            return random.randint(0, height - h), random.randint(0, width - w), h, w
    return 0, 0, height, width


def _normalised(rgb):
    planes = np.ascontiguousarray(rgb[:, :: random.choice((1, -1))].transpose(2, 0, 1), np.float32)
    planes *= GAIN
    planes += BIAS
    return planes


def _resized(bgr):
    shrinks = min(bgr.shape[:2]) > 224  # only INTER_AREA antialiases
    return cv2.resize(bgr, (224, 224), interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR)[..., ::-1]


def opencv_classification(path):
    image = cv2.imread(path)
    top, left, height, width = _window(*image.shape[:2])
    return _normalised(_resized(image[top : top + height, left : left + width]))


def opencv_reduced(path):
    window = _window(*Image.open(path).size[::-1])
    factor = max(n for n in REDUCED if n == 1 or min(window[2:]) >= 224 * n)
    top, left, height, width = (value // factor for value in window)
    return _normalised(_resized(cv2.imread(path, REDUCED[factor])[top : top + height, left : left + width]))


def opencv_thumbnails(path):
    top, left = random.randint(0, 4), random.randint(0, 4)
    return _normalised(cv2.imread(path)[top : top + 28, left : left + 28, ::-1])


def opencv_video(path):
    capture, frames = cv2.VideoCapture(path, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1]), []
    capture.set(cv2.CAP_PROP_POS_FRAMES, random.randint(0, VIDEO_FRAMES - SPAN))
    for n in range(SPAN):
        if capture.grab() and n % CLIP_STRIDE == 0:
            small = cv2.resize(capture.retrieve()[1], CLIP_SIZE[::-1], interpolation=cv2.INTER_AREA)
            frames.append(cv2.cvtColor(small, cv2.COLOR_BGR2RGB))
    return np.stack(frames)


# SPDL: FFmpeg decodes and filters, on threads


def spdl_classification(path):
    import spdl.io

    packets = spdl.io.demux_image(path)
    top, left, height, width = _window(packets.height, packets.width)
    chain = f"crop={width}:{height}:{left}:{top},scale=224:224:flags=bilinear,format=rgb24"
    return _normalised(spdl.io.to_numpy(spdl.io.convert_frames(spdl.io.decode_packets(packets, filter_desc=chain))))


def spdl_video(path):
    import spdl.io

    start = random.randint(0, VIDEO_FRAMES - SPAN - 1) / VIDEO_RATE
    packets = spdl.io.demux_video(path, timestamp=(start, start + SPAN / VIDEO_RATE))
    chain = "trim=start={},framestep={},scale={}:{}:flags=bilinear,format=rgb24".format(
        start, CLIP_STRIDE, *CLIP_SIZE[::-1]
    )
    frames = spdl.io.decode_packets(packets, filter_desc=chain, num_frames=CLIP_FRAMES)
    return np.resize(spdl.io.to_numpy(spdl.io.convert_frames(frames)), (CLIP_FRAMES, *CLIP_SIZE, 3))


# The codec libraries alone, on whole files


def decode_image(path):
    cv2.imread(path)


def decode_audio(path):
    soundfile.read(path, dtype="float32")


def decode_clip(path):
    with av.open(path) as container:
        stream, first = container.streams.video[0], random.randint(0, VIDEO_FRAMES - SPAN)
        container.seek(int(first / VIDEO_RATE / stream.time_base), stream=stream)
        stream.thread_count = 1
        for frame in container.decode(stream):
            if frame.time * VIDEO_RATE >= first + SPAN - 1:
                return
