"""One sample of any kind as a small picture."""

import textwrap

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from pipeflow.core.dtypes import Array
from pipeflow.core.spec import IMAGE_LAYOUTS, Spec
from pipeflow.errors import printable

SIZE = 168
PAPER, INK, FAINT = (250, 250, 248), (30, 30, 30), (110, 110, 110)
FONT = ImageFont.load_default(11)

_CLASSES = np.array(
    [
        (20, 20, 20),
        (230, 60, 60),
        (60, 180, 75),
        (70, 130, 240),
        (250, 200, 40),
        (170, 80, 200),
        (60, 210, 210),
        (245, 130, 50),
    ],
    np.uint8,
)
_HEAT = np.array([(10, 5, 40), (110, 25, 110), (220, 80, 70), (250, 180, 60), (255, 255, 200)])
_MOST_CLASSES = 64


def is_boxes(spec: Spec, samples: list[Array]) -> bool:
    return spec.dtype.kind == "f" and spec.ndim == 2 and not spec.layout and all(s.shape[1] == 4 for s in samples)


def picture(sample: Array, layout: str) -> Image.Image | None:
    """None for what is better shown as text."""
    if _is_signal(sample, layout):
        return _waveform(sample)
    layout = layout or {2: "HW", 3: "HWC", 4: "DHWC"}.get(sample.ndim, "")
    if not sample.size or sample.ndim < 2 or (sorted(sample.shape)[-2] < 5 and "C" not in layout):
        return None
    if layout in IMAGE_LAYOUTS and (sample.ndim > 2 or sample.dtype.kind != "f"):
        return _image(_flattened(sample, layout))
    return _heat_map(sample.T if layout == "tf" else sample) if sample.ndim == 2 else None


def box_format(samples: list[Array]) -> tuple[bool, bool]:
    """Whether boxes are corners, and whether they are fractions of the image: yes, if all of them can be."""
    boxes = np.nan_to_num(np.concatenate(samples))
    return bool((boxes[:, 2:] >= boxes[:, :2]).all()), bool(boxes.max(initial=0) <= 2)


def with_boxes(panel: Image.Image, boxes: Array, corners: bool, extent: tuple[int, int]) -> Image.Image:
    """`extent` is the image's height and width in the boxes' units."""
    boxes = np.nan_to_num(boxes[:100].astype(float))
    if not corners:
        boxes[:, 2:] = boxes[:, :2] + abs(boxes[:, 2:])
    boxes *= np.tile(np.divide(panel.size, extent[::-1]), 2)
    draw = ImageDraw.Draw(panel := panel.copy())
    for n, box in enumerate(boxes.clip(-1e4, 1e4).tolist()):
        draw.rectangle(box, outline=tuple(_CLASSES[1 + n % (len(_CLASSES) - 1)].tolist()), width=2)
    return panel


def as_text(sample: Array) -> str:
    if sample.dtype == np.uint8 and sample.ndim == 1 and sample.size > 32:
        return f"{sample.size:,} bytes"
    first = sample.ravel()[:8].tolist()
    values = [f"{x:.{'0f' if 100 <= abs(x) < 1e6 else '3g'}}" if isinstance(x, float) else str(x) for x in first]
    return ", ".join(values) + ("..." if sample.size > 8 else "") if values else "empty"


def wrapped(text: str, lines: int = 3) -> list[str]:
    """The font has little but ASCII, so all else is shown as escapes."""
    return textwrap.wrap(
        printable(text).encode("ascii", "backslashreplace").decode(), SIZE // 6, max_lines=lines, placeholder="..."
    )


def _is_signal(sample: Array, layout: str) -> bool:
    """Of the shape (time,), or (time, channels) for mono or stereo. Vertices have that shape too, but are fewer."""
    if sample.ndim == 2 and layout in ("", "tC") and sample.shape[1] in (1, 2):
        return sample.dtype.kind in "fi" and len(sample) >= 2000
    return sample.ndim == 1 and sample.dtype.kind in "fi" and sample.size >= 256


def _flattened(sample: Array, layout: str) -> Array:
    """HWC: a volume's middle slice, or four of a clip's frames."""
    full = layout + "".join(axis for axis in "FDC" if axis not in layout)
    stack: Array = sample.reshape(sample.shape + (1,) * (5 - sample.ndim)).transpose(
        [full.index(axis) for axis in "FDHWC"]
    )
    frames = stack[:, stack.shape[1] // 2]
    if len(frames) == 1:
        return np.asarray(frames[0])
    shown = frames[np.linspace(0, len(frames) - 1, 4).round().astype(int)]
    return np.vstack([np.hstack(list(shown[:2])), np.hstack(list(shown[2:]))])


def _image(pixels: Array) -> Image.Image:
    pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1]
    mask = pixels.dtype.kind in "biu" and pixels.shape[2] == 1 and len(np.unique(pixels)) <= _MOST_CLASSES
    if mask and np.median(pixels) < _MOST_CLASSES:
        ids = pixels[..., 0].astype(np.int64)
        pixels = _CLASSES[np.where(ids == 0, 0, 1 + (ids - 1) % (len(_CLASSES) - 1))]
    elif pixels.dtype != np.uint8:
        pixels = (_stretched(pixels) * 255).astype(np.uint8)
    image = Image.fromarray(np.ascontiguousarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3))))
    scale = SIZE / max(image.size)
    size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    return image.resize(size, Image.Resampling.NEAREST if mask or scale > 1 else Image.Resampling.BILINEAR)


def _heat_map(values: Array) -> Image.Image:
    values = np.nan_to_num(values.astype(float))
    if values.min() >= 0 and values.max() > 100 * np.median(values):  # power, which only a logarithm shows
        values = np.log(values + values.max() * 1e-8)
    levels = _stretched(values[::-1]) * (len(_HEAT) - 1)
    pixels = np.stack([np.interp(levels, np.arange(len(_HEAT)), channel) for channel in _HEAT.T], axis=2)
    return Image.fromarray(pixels.astype(np.uint8)).resize((SIZE, SIZE * 5 // 8), Image.Resampling.BOX)


def _waveform(signal: Array) -> Image.Image:
    panel, signal = Image.new("RGB", (SIZE, 61), "white"), np.nan_to_num(signal.astype(float))
    draw, scale = ImageDraw.Draw(panel), 30 / (abs(signal).max() or 1)
    for x, part in enumerate(np.array_split(signal, SIZE)):
        draw.line([(x, 30 - part.max() * scale), (x, 30 - part.min() * scale)], fill=(70, 130, 240))
    return panel


def _stretched(values: Array) -> Array:
    values = np.nan_to_num(values.astype(float), posinf=0, neginf=0)
    return np.asarray((values - values.min()) / (np.ptp(values) or 1))
