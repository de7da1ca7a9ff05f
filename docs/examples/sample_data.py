"""Small generated data sets, which the examples use when they are given no data. They also show each one's layout.

python sample_data.py KIND FOLDER
"""

import argparse
import atexit
import io
import json
import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

STROKES = {"columns": [(0, 1)], "crosses": [(1, 1), (1, -1)], "grids": [(0, 1), (1, 0)], "rows": [(1, 0)]}
DIRECTIONS = {"down": (1, 0), "left": (0, -1), "right": (0, 1), "up": (-1, 0)}
COLOURS = {"red": (220, 30, 30), "green": (30, 220, 30), "blue": (30, 30, 220)}


def images(root, rng):
    """{train,val}/CLASS/*.jpg: bright strokes on a dark ground, whose class is their direction."""
    for split, count in {"train": 100, "val": 25}.items():
        for name, directions in STROKES.items():
            (root / split / name).mkdir(parents=True)
            for n in range(count):
                image = Image.new("RGB", tuple(rng.integers(96, 160, 2)), tuple(rng.integers(100, size=3)))
                pen = ImageDraw.Draw(image)
                for centre in rng.uniform(0, image.size, (20, 2)):
                    for arm in 20 * np.array(directions):
                        pen.line([*centre - arm, *centre + arm], tuple(rng.integers(128, 256, 3)), width=4)
                image.save(root / split / name / f"{n:03}.jpg")


def clips(root, rng):
    """{train,val}/CLASS/*.mp4: drifting textures. They wrap around, so no single frame tells the direction."""
    import av

    for split, count in {"train": 40, "val": 25}.items():
        for name, direction in DIRECTIONS.items():
            (root / split / name).mkdir(parents=True)
            for n in range(count):
                coarse = Image.fromarray(np.tile(rng.integers(0, 256, (8, 8, 3), np.uint8), (3, 3, 1)))
                tiled = np.asarray(coarse.resize((144, 144), Image.Resampling.BICUBIC))
                texture = np.roll(tiled[48:96, 48:96], rng.integers(48, size=2), (0, 1))
                with av.open(root / split / name / f"{n:02}.mp4", "w") as file:
                    stream = file.add_stream("libx264", rate=25, width=48, height=48, thread_count=1)
                    for time in range(rng.integers(12, 20)):
                        frame = np.roll(texture, np.multiply(direction, time), (0, 1))
                        file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
                    file.mux(stream.encode())


def digits(root, rng):
    """{train,val}.tfrecord: printed digits, with the features image/encoded and image/class/label."""
    from pipeflow.tfrecord import example_record  # as TensorFlow would write it

    for split, count in {"train": 800, "val": 200}.items():
        with (root / f"{split}.tfrecord").open("wb") as file:
            for label in rng.integers(10, size=count).tolist():
                image, png = Image.new("L", (28, 28)), io.BytesIO()
                font = ImageFont.load_default(rng.uniform(18, 26))
                ImageDraw.Draw(image).text(tuple(rng.uniform(12, 16, 2)), str(label), 255, font, anchor="mm")
                image.rotate(rng.uniform(-15, 15), Image.Resampling.BILINEAR).save(png, "PNG")
                file.write(example_record({"image/encoded": png.getvalue(), "image/class/label": label}))


def speech(root, rng):
    """manifest.json and *.flac: hums of one to four seconds between silences, at 22,050 Hz."""
    import soundfile

    with (root / "manifest.json").open("w") as manifest:
        for n in range(32):
            time = np.arange(rng.integers(22050, 4 * 22050)) / 22050
            phase = 2 * np.pi * rng.uniform(100, 250) * (time + 0.02 * np.sin(5 * time))
            hum = sum(np.sin(k * phase) / k for k in range(1, 20)) + rng.normal(0, 0.05, len(time))
            audio = np.pad(0.2 * hum * (1.1 + np.sin(9 * time)) / 2, rng.integers(3000, 9000, 2))
            soundfile.write(root / f"{n:02}.flac", audio, 22050)
            line = {"audio_filepath": f"{n:02}.flac", "duration": len(audio) / 22050, "text": f"hum number {n}"}
            print(json.dumps(line), file=manifest)


def coco(root, rng):
    """instances.json and images/*.jpg: up to three rectangles, side by side, whose class is their colour."""
    (root / "images").mkdir()
    files, objects = [], []
    for n in range(32):
        width, height = rng.integers(300, 500, 2).tolist()
        image = Image.new("RGB", (width, height), "grey")
        for column in range(n % 4):
            category = int(rng.integers(3))
            x, y, w, h = (rng.uniform((0, 0, 0.15, 0.2), (0.1, 0.5, 0.22, 0.5)) * ([width, height] * 2)).astype(int)
            x += column * width // 3
            image.paste(list(COLOURS.values())[category], (x, y, x + w, y + h))
            box = [int(x), int(y), int(w), int(h)]
            objects.append({"id": len(objects), "image_id": n, "category_id": category, "bbox": box})
        image.save(root / "images" / f"{n:02}.jpg", quality=95)
        files.append({"id": n, "file_name": f"{n:02}.jpg", "width": width, "height": height})
    categories = [{"id": n, "name": name} for n, name in enumerate(COLOURS)]
    document = {"images": files, "annotations": objects, "categories": categories}
    (root / "instances.json").write_text(json.dumps(document))


def volumes(root, rng):
    """*_x.npy and *_y.npy, as (channel, depth, height, width): noise with a small bright ball of class 1 or 2."""
    for n in range(16):
        shape = rng.integers(72, 96, 3)
        z, y, x = (np.arange(size) - rng.uniform(6, size - 6) for size in shape)
        ball = z[:, None, None] ** 2 + y[:, None] ** 2 + x**2 < rng.uniform(3, 6) ** 2
        mask = ball[None].astype(np.uint8) * (1 + n % 2)
        np.save(root / f"case_{n:02}_x.npy", (2 * mask + rng.uniform(-0.2, 0.2, mask.shape)).astype(np.float32))
        np.save(root / f"case_{n:02}_y.npy", mask)


def robot(root, rng):
    """steps.parquet and CAMERA/*.mp4: an arm's tip wanders, seen from above and from the side, 10 times a second.

    Each video holds two episodes. A row has its time in its episode, that episode's start, and the videos' paths.
    """
    import av
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = []
    for number in range(2):
        places = 0.5 + 0.35 * np.sin(np.arange(60)[:, None] * rng.uniform(0.2, 0.5, 3) + rng.uniform(0, 6, 3))
        videos = {camera: root.resolve() / camera / f"{number}.mp4" for camera in ("top", "side")}
        for path, axes in zip(videos.values(), ([0, 1], [0, 2]), strict=True):
            path.parent.mkdir(exist_ok=True)
            with av.open(path, "w") as file:
                stream = file.add_stream("libx264", rate=10, width=96, height=96, options={"g": "2"}, thread_count=1)
                for place in places:
                    image, tip = Image.new("RGB", (96, 96)), 96 * place[axes]
                    ImageDraw.Draw(image).ellipse([*tip - 5, *tip + 5], "white")
                    file.mux(stream.encode(av.VideoFrame.from_image(image)))
                file.mux(stream.encode())
        for n, place in enumerate(places):
            action = places[min(n + 1, 59)] - place
            row = {"timestamp": n % 30 / 10, "episode_start": n // 30 * 3.0, "state": place, "action": action}
            rows.append(row | {camera: str(path) for camera, path in videos.items()})
    pq.write_table(pa.Table.from_pylist(rows), root / "steps.parquet")


def captions(root, rng):
    """{web,curated}/*.tar and sizes.json: pictures of one colour, captions that mostly name it, and a score."""
    for name, shards in {"web": 14, "curated": 6}.items():
        (root / name).mkdir()
        for shard in range(shards):
            with tarfile.open(root / name / f"{shard:05}.tar", "w") as archive:
                for n in range(50):
                    colour, named = rng.choice(list(COLOURS), 2)
                    named = colour if name == "curated" or rng.random() < 0.7 else named
                    Image.new("RGB", (48, 48), COLOURS[colour]).save(picture := io.BytesIO(), "JPEG")
                    caption = f"a {'very ' * int(rng.geometric(0.1))}{named} picture"
                    meta = {"similarity": rng.uniform(0.3, 0.4) if named == colour else rng.uniform(0.1, 0.2)}
                    parts = {"jpg": picture.getvalue(), "txt": caption.encode(), "json": json.dumps(meta).encode()}
                    for ending, data in parts.items():
                        member = tarfile.TarInfo(f"{shard:05}{n:04}.{ending}")
                        member.size = len(data)
                        archive.addfile(member, io.BytesIO(data))
        (root / name / "sizes.json").write_text(json.dumps({f"{shard:05}.tar": 50 for shard in range(shards)}))


KINDS = {kind.__name__: kind for kind in (images, clips, digits, speech, coco, volumes, robot, captions)}


def make(kind, root=None):
    """Write a data set, by default to a folder that goes when the program ends. Every call gives the same data."""
    if root is None:
        root = Path(tempfile.mkdtemp(prefix="pipeflow-example-"))
        atexit.register(shutil.rmtree, root)
    root.mkdir(parents=True, exist_ok=True)
    KINDS[kind](root, np.random.default_rng(0))
    return root


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("root", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    if options.root.is_dir() and any(options.root.iterdir()):
        parser.error(f"{options.root} is not empty")
    make(options.kind, options.root)
