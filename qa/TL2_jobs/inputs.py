"""The jobs' data sets, made from the real files. Each function fills a folder with class folders, and returns it."""

import itertools
import json
import shutil

import av
import numpy as np
import soundfile
from PIL import Image

from qa.support import DATA


def imagenet(folder):
    return DATA / "imagenet"


def _photographs():
    return itertools.cycle(Image.open(path).convert("RGB") for path in sorted((DATA / "imagenet").glob("*/*")))


def _class_folder(folder):
    (folder / "0").mkdir(parents=True)
    return folder / "0"


def photos(folder):
    """4000x3000, tiled from real pictures: enlarging one would leave too little detail to decode."""
    target, tiles = _class_folder(folder), _photographs()
    for n in range(16):
        canvas = Image.new("RGB", (4000, 3000))
        for corner in itertools.product(range(0, 4000, 800), range(0, 3000, 600)):
            canvas.paste(next(tiles).resize((800, 600)), corner)
        canvas.save(target / f"{n}.jpg", quality=92)
    return folder


def thumbnails(folder, extension):
    target, rng = _class_folder(folder), np.random.default_rng(0)
    for n, picture in enumerate(itertools.islice(_photographs(), 200)):
        small = picture.resize((64, 64))
        small.info.clear()  # colour profiles would go into the PNGs, and peers would spend time on warnings
        for k, (x, y) in enumerate(rng.integers(0, 33, (20, 2)).tolist()):
            small.crop((x, y, x + 32, y + 32)).save(target / f"{n}-{k}.{extension}", quality=90)
    return folder


def coco(folder):
    """The real pictures and boxes, at COCO's usual width of 640."""
    source, target = DATA / "coco" / "polygons", _class_folder(folder)
    annotations = json.loads((source / "instances.json").read_text())
    scales = {image["id"]: 640 / image["width"] for image in annotations["images"]}
    for image in annotations["images"]:
        image["width"], image["height"] = size = 640, round(image["height"] * scales[image["id"]])
        Image.open(source / "images" / image["file_name"]).resize(size).save(target / image["file_name"], quality=92)
    for annotation in annotations["annotations"]:
        annotation["bbox"] = [0.999 * scales[annotation["image_id"]] * value for value in annotation["bbox"]]
    (folder / "instances.json").write_text(json.dumps(annotations))
    return folder


def speech(folder):
    """FLAC files of 8 to 16 seconds, like LibriSpeech's, joined from its shorter ones."""
    target, rng = _class_folder(folder), np.random.default_rng(0)
    parts = [soundfile.read(path, dtype="int16")[0] for path in sorted((DATA / "audio" / "flac").iterdir())]
    for n in range(64):
        chosen = rng.integers(0, len(parts), rng.integers(4, 9))
        soundfile.write(target / f"{n}.flac", np.concatenate([parts[k] for k in chosen]), 16_000)
    return folder


def video(folder):
    """H.264 at 480x270. There are more copies than any reader keeps open."""
    target = _class_folder(folder)
    # The file has two video streams, and the peers would not all choose the same.
    with av.open(DATA / "video" / "nasa_13013.mp4") as source, av.open(target / "0.mp4", "w") as single:
        stream = max(source.streams.video, key=lambda stream: stream.width)
        copy = single.add_stream_from_template(stream)
        for packet in source.demux(stream):
            if packet.size:
                packet.stream = copy
                single.mux(packet)
    for n in range(1, 200):
        shutil.copy(target / "0.mp4", target / f"{n}.mp4")
    return folder
