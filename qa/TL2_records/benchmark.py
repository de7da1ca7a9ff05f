"""The ImageNet training job from record files and over HTTP, beside DALI. Exits non-zero if a goal is missed."""

import argparse
import contextlib
import importlib
import subprocess
import sys
import tempfile
from pathlib import Path

from qa.support import DATA, ROOT
from qa.support.contenders import MEAN, STD
from qa.support.race import race
from qa.support.records import write_formats, write_recordio_index

INDEXERS = {"tfrecord": "tfrecord2idx", "tar": "wds2idx"}
TITLES = {"files": "files", "tfrecord": "TFRecord", "rec": "RecordIO", "tar": "WebDataset"}


def job(library, kind, root, threads, batch_size, names=None):
    """One script for both libraries. Only DALI is given index files."""
    package = importlib.import_module(library)
    fn, features = (importlib.import_module(f"{library}.{module}") for module in ("fn", "tfrecord"))
    path = f"{root}/train-0.{kind}"
    options = {"random_shuffle": True}
    if library != "pipeflow" and kind != "files":
        options["index_paths" if kind == "tar" else "index_path"] = f"{path}.idx"

    def read():
        if kind == "files":
            return fn.readers.file(file_root=root, files=names, **options)
        if kind == "rec":
            return fn.readers.mxnet(path=path, **options)
        if kind == "tar":
            return fn.readers.webdataset(paths=path, ext=["jpg", "cls"], **options)
        wanted = {
            "image/encoded": features.FixedLenFeature((), features.string, ""),
            "image/class/label": features.FixedLenFeature([1], features.int64, -1),
        }
        found = fn.readers.tfrecord(path=path, features=wanted, **options)
        return [found[name] for name in wanted]

    @package.pipeline_def(batch_size=batch_size, num_threads=threads, device_id=None, seed=1)
    def define():
        jpegs, labels = read()
        images = fn.resize(fn.decoders.image_random_crop(jpegs), size=(224, 224))
        return fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip(), mean=MEAN, std=STD), labels

    pipe = define()

    def step():
        return len(pipe.run()[0])

    step.prefetched = 6 + 256 // batch_size  # what was read ahead during the others' turns does not count either
    return step


def prepare(source, folder, limit):
    """Write the same images in every format, and return the files' names."""
    paths = sorted(path for path in source.glob("*/*") if path.suffix.lower() in (".jpg", ".jpeg"))[:limit]
    classes = {name: label for label, name in enumerate(sorted({path.parent for path in paths}))}
    write_formats(folder, [path.read_bytes() for path in paths], [classes[path.parent] for path in paths])
    write_recordio_index(folder / "train-0.rec")
    for suffix, tool in INDEXERS.items():
        shard, program = folder / f"train-0.{suffix}", Path(sys.executable).with_name(tool)
        subprocess.run([sys.executable, program, shard, f"{shard}.idx"], check=True, capture_output=True)
    (folder / "images").symlink_to(source.resolve())
    return [f"images/{path.relative_to(source)}" for path in paths]


@contextlib.contextmanager
def served(folder, latency):
    command = [sys.executable, "-m", "qa.support.server", folder, str(latency)]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        yield server.stdout.readline().strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", nargs="?", type=Path, default=DATA / "imagenet", help="class folders of JPEGs")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=2.0, help="the length of one turn")
    parser.add_argument("--images", type=int, default=4000, help="the most to use")
    parser.add_argument("--latency", type=float, default=0.03, help="the server's, in seconds")
    options = parser.parse_args()
    if not options.root.is_dir():
        sys.exit(f"{options.root} does not exist; name a folder of class folders")
    goals = []

    with tempfile.TemporaryDirectory() as folder, served(folder, options.latency) as url:
        names = prepare(options.root, Path(folder), options.images)
        common = {"library": "pipeflow", "root": folder, "threads": options.threads, "batch_size": options.batch_size}
        for kind, title in TITLES.items():
            local = common | {"kind": kind, "names": names}
            entrants = {"local": local, "http": local | {"root": url}}
            if kind != "files":
                entrants |= {"files": local | {"kind": "files"}, "dali": local | {"library": "nvidia.dali"}}
            results = race({name: (job, given) for name, given in entrants.items()}, options.rounds, options.seconds)
            ours, http, *others = (rate for rate, _ in results.values())
            if others:
                files, dali = others
                rates = f"{ours:.0f} images/s; files {files:.0f}; DALI {dali:.0f}"
                goals.append((ours >= 0.9 * files, f"{title}: {ours / files:.0%} of files (goal 90%). {rates}"))
                goals.append((ours >= 2 * dali, f"{title}: {ours / dali:.2f}x DALI (goal 2.0x)"))
            kept = f"{http / ours:.0%} of local (goal 80%). {http:.0f} of {ours:.0f} images/s"
            goals.append((http >= 0.8 * ours, f"{title} over HTTP, {options.latency * 1000:.0f} ms a request: {kept}"))

    for met, line in goals:
        print("ok  " if met else "MISS", line)
    return 0 if all(met for met, _ in goals) else 1


if __name__ == "__main__":
    sys.exit(main())
