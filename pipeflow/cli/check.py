"""`pipeflow check`: what is in a folder of images, and what is wrong with it."""

import argparse
import contextlib
import json
import os
import sys
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from PIL import Image

from pipeflow import DatasetError, ErrorBudgetExceeded, Pipeline, fn
from pipeflow.errors import printable
from pipeflow.pipeline import runner_of
from pipeflow_operators.codecs import pillow
from pipeflow_operators.decoders.image import MAX_PIXELS
from pipeflow_operators.readers.file import DEFAULT_FILTERS, IMAGE_FILTERS
from pipeflow_operators.storage.paths import files_under, matcher

_LISTED = 20
_SMALL_SIDE, _LARGE_PIXELS = 16, 25_000_000
_OTHER_ENDINGS = {".jif": "JPEG", ".pjpeg": "JPEG", ".mpo": "JPEG", ".btf": "TIFF"}
_OTHER_ENDINGS |= dict.fromkeys([".heic", ".heif", ".hif"], "HEIF")
_MODES = {"L": "grey", "1": "black and white", "P": "with a palette", "LA": "with alpha", "RGBA": "with alpha"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="images, at any depth. Its sub-folders are the classes")
    parser.add_argument("--json", action="store_true", help="print everything as JSON, with no list cut short")
    limit = f"a larger image is bad (default: {MAX_PIXELS:,}, as in the decoders)"
    parser.add_argument("--max-pixels", type=int, default=MAX_PIXELS, metavar="N", help=limit)
    parser.epilog = "The exit status is 1 if there are bad files."


def run(options: argparse.Namespace) -> int:
    report = _check(options.folder, options.max_pixels)
    print(json.dumps(report, indent=2) if options.json else "\n".join(_lines(report)))
    return int(bool(report["bad"]))


def _check(folder: str, max_pixels: int) -> dict[str, Any]:
    if not os.path.isdir(folder):
        raise DatasetError(f"{folder} is not a folder")
    endings = Image.registered_extensions() | _OTHER_ENDINGS
    patterns = [pattern for pattern in IMAGE_FILTERS if pattern[1:] in endings]
    is_image = matcher(patterns, False)
    found = list(files_under(folder, "", frozenset()))
    if not (names := [name for name in found if is_image(name)]):
        raise DatasetError(f"there are no images in {folder}: no name matches {', '.join(patterns)}")
    with Pipeline(64, on_error="skip", error_budget=len(names)) as pipe:
        encoded, numbers = fn.readers.file(file_root=folder, files=names)
        # Every pixel has a part in the thumbnail, so all are decoded.
        pipe.set_outputs(numbers, encoded, fn.resize(fn.decoders.image(encoded, max_pixels=max_pixels), size=4))
    is_default = matcher(DEFAULT_FILTERS)
    unlisted = {name for name in names if not is_default(name)} if any(map(is_default, names)) else set()
    classes = Counter(dict.fromkeys((name.partition("/")[0] for name in found if "/" in name), 0))
    formats, odd, start = Counter[str](), defaultdict(list), time.perf_counter()
    for number, image in _good_files(pipe, len(names)):
        name, kind = names[number], (image.format or "").replace("MPO", "JPEG")
        formats[kind] += 1
        classes[name.partition("/")[0] if "/" in name else ""] += 1
        for oddity in _oddities(image, kind, endings[os.path.splitext(name)[1].lower()]):
            odd[oddity].append(name)
        if name in unlisted:
            odd["left out by readers.file unless file_filters names their endings"].append(name)
    return {
        "files": len(names),
        "seconds": time.perf_counter() - start,
        "formats": dict(formats.most_common()),
        "classes": classes,
        "odd": odd,
        "ignored": [name for name in found if not is_image(name)],
        "bad": {names[error.index]: error.reason for error in pipe.failures},
    }


def _good_files(pipe: Pipeline, total: int) -> Iterator[tuple[int, Image.Image]]:
    """Each one's number and header. Unlike a loader, this goes on however many fail in a row."""
    step = pipe.program.sampler(pipe.batch_size, pipe.seed, "partial").step(0)
    with contextlib.closing(pipe), warnings.catch_warnings(action="ignore"):
        while step.epoch == 0:
            with contextlib.suppress(ErrorBudgetExceeded):
                (numbers, encoded, _), info = runner_of(pipe).fetch(step)
                for n in range(info.valid):
                    yield numbers.at(n).item(), pillow.open_image(encoded.at(n).tobytes())
            _show_progress(step.end, total)
            step = step.next


def _oddities(image: Image.Image, kind: str, named: str) -> Iterator[str]:
    if kind != named:
        yield f"{kind} under another format's name"
    if image.mode != "RGB":
        yield _MODES.get(image.mode, "of more than 8 bits" if image.mode[0] in "IF" else image.mode)
    if image.info.get("progressive"):
        yield "progressive, which is slow to decode"
    if pillow.orientation(image) != 1:
        yield "turned by EXIF, which boxes and masks may not follow"
    if min(image.size) < _SMALL_SIDE:
        yield f"with a side under {_SMALL_SIDE} pixels"
    if image.width * image.height > _LARGE_PIXELS:
        yield f"over {_LARGE_PIXELS // 10**6} megapixels"


def _show_progress(done: int, total: int) -> None:
    if sys.stderr.isatty():
        bar = f"[{'#' * (30 * done // total):30}] {done:,} of {total:,}"
        print(f"\r{bar}" if done < total else "\r\033[K", end="", file=sys.stderr, flush=True)


def _lines(report: dict[str, Any]) -> Iterator[str]:
    def listed(title: str, items: list[str]) -> Iterator[str]:
        yield f"\n{title}"
        yield from (f"  {printable(item)}" for item in items[:_LISTED])
        if len(items) > _LISTED:
            yield f"  and {len(items) - _LISTED:,} more; --json lists all"

    bad, rate = report["bad"], report["files"] / report["seconds"]
    yield f"{report['files']:,} images checked at {rate:,.0f} a second: {len(bad):,} bad"
    yield "Formats: " + (", ".join(f"{count:,} {kind}" for kind, count in report["formats"].items()) or "none")
    counts = sorted(report["classes"].items(), key=lambda item: item[1])
    loose = "(in no class folder, so readers.file leaves them out)" if len(counts) > 1 else "(all with the label 0)"
    rows = [f"{count:7,}  {name or loose}" for name, count in counts]
    yield from listed(f"Good images in {sum(bool(name) for name, _ in counts):,} classes, the smallest first:", rows)
    for oddity, names in report["odd"].items():
        yield from listed(f"Readable, but {oddity} ({len(names):,}):", names)
    if report["ignored"]:
        yield from listed(f"Not images by their names ({len(report['ignored']):,}):", report["ignored"])
    if bad:
        yield from listed(f"Bad ({len(bad):,}):", [f"{name}: {reason}" for name, reason in bad.items()])
