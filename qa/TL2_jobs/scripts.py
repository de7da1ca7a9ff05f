"""The jobs as scripts that run under pipeflow and DALI alike."""

import importlib

from qa.support.boxes import ssd300_anchors
from qa.support.contenders import MEAN, STD

CLIP_FRAMES, CLIP_STRIDE, CLIP_SIZE = 16, 2, (128, 171)


def contender(library, job, root, threads, batch_size, **options):
    package = importlib.import_module(library)
    define = package.pipeline_def(
        globals()[job],
        batch_size=batch_size,
        num_threads=threads,
        device_id=None,
        seed=1,
        enable_conditionals=job == "rand_augment",
    )
    pipe = define(package, str(root), options)
    for _ in range(300 // batch_size if "cache_size" in options else 0):  # the first epoch fills the cache
        pipe.run()
    return lambda: len(pipe.run()[0])


def _crops(fn, root, options):
    jpegs, labels = fn.readers.file(file_root=root, random_shuffle=True, initial_fill=16)
    return fn.resize(fn.decoders.image_random_crop(jpegs, **options), size=(224, 224)), labels


def classification(library, root, options):
    fn = library.fn
    images, labels = _crops(fn, root, options)
    return fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip(), mean=MEAN, std=STD), labels


def rand_augment(library, root, options):
    fn, policies = library.fn, importlib.import_module(f"{library.__name__}.auto_aug.rand_augment")
    images, labels = _crops(fn, root, options)
    images = policies.rand_augment(fn.flip(images, horizontal=fn.random.coin_flip()), n=2, m=9, shape=(224, 224))
    return fn.crop_mirror_normalize(images, mean=MEAN, std=STD), labels


def ssd(library, root, options):
    fn = library.fn
    jpegs, boxes, labels = fn.readers.coco(
        file_root=f"{root}/0", annotations_file=f"{root}/instances.json", ltrb=True, ratio=True, random_shuffle=True
    )
    window = {"scaling": (0.3, 1), "aspect_ratio": (0.5, 2), "thresholds": (0, 0.1, 0.3, 0.5, 0.7, 0.9)}
    start, size, boxes, labels = fn.random_bbox_crop(boxes, labels, bbox_layout="xyXY", num_attempts=50, **window)
    images = fn.resize(fn.decoders.image_slice(jpegs, start, size), size=(300, 300))
    factors = {name: fn.random.uniform(range=(0.5, 1.5)) for name in ("saturation", "contrast", "brightness")}
    images, mirror = fn.color_twist(images, hue=fn.random.uniform(range=(-18, 18)), **factors), fn.random.coin_flip()
    boxes = fn.bb_flip(boxes, horizontal=mirror, ltrb=True)
    boxes, labels = fn.box_encoder(boxes, labels, anchors=ssd300_anchors().ravel().tolist())
    return fn.crop_mirror_normalize(images, mirror=mirror, mean=MEAN, std=STD), boxes, labels


def speech(library, root, options):
    fn = library.fn
    encoded, _ = fn.readers.file(file_root=root, random_shuffle=True, initial_fill=16)
    audio, _ = fn.decoders.audio(encoded, dtype=library.types.FLOAT, downmix=True)
    spectra = fn.spectrogram(fn.preemphasis_filter(audio), nfft=512, window_length=400, window_step=160)
    mel = fn.to_decibels(fn.mel_filter_bank(spectra, nfilter=80, sample_rate=16_000), cutoff_db=-80)
    return fn.pad(fn.normalize(mel, axes=[1], epsilon=1e-5))


def video(library, root, options):
    fn, clip = library.fn, {"sequence_length": CLIP_FRAMES, "stride": CLIP_STRIDE, "step": 1}
    clips, labels = fn.readers.video(file_root=root, random_shuffle=True, **clip)
    return fn.resize(clips, size=CLIP_SIZE), labels


def thumbnails(library, root, options):
    fn = library.fn
    encoded, labels = fn.readers.file(file_root=root, random_shuffle=True)
    place = {name: fn.random.uniform(range=(0, 1)) for name in ("crop_pos_x", "crop_pos_y")}
    images = fn.decoders.image(encoded)
    return fn.crop_mirror_normalize(
        images, crop=(28, 28), mirror=fn.random.coin_flip(), mean=MEAN, std=STD, **place
    ), labels
