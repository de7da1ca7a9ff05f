"""The small, ragged data that the examples in operators' docstrings run on."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pipeflow.custom import Context, DataNode, Operator, Ragged, Spec, emit
from pipeflow.types import Array

# Height, width and format. The largest JPEG is big enough for pipeflow's own Huffman stage.
FILES = [
    *((37, 53, "jpg"), (1, 1, "png"), (120, 97, "jpg"), (2, 61, "png")),
    *((1, 1, "jpg"), (45, 3, "jpg"), (24, 24, "bmp")),
]


def picture(height: int, width: int, channels: int = 3, seed: int = 0, noise: float = 40) -> Array:
    """Waves with noise on top: no two pixels' surroundings are alike, and the values reach both 0 and 255."""
    rng = np.random.default_rng([seed, height, width])
    y, x, c = np.ogrid[:height, :width, :channels]
    waves = 128 + 110 * np.sin(y / 5 + c + seed) * np.cos(x / 7 - 2 * c)
    return np.asarray((waves + rng.normal(0, noise, waves.shape)).clip(0, 255), np.uint8)


def make_folder(path: str | os.PathLike[str]) -> Any:
    """Fill `path` with three class folders of small images that differ in size, and return it."""
    for n, (height, width, extension) in enumerate(FILES):
        folder = Path(path) / f"class{n // 3}"
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture(height, width, seed=n)).save(folder / f"{n}.{extension}", quality=95)
    return path


def _boxes(n: int) -> Array:
    corners = np.random.default_rng(n).uniform(0.05, 0.45, (n % 3 + 1, 4))
    return np.asarray(corners + np.array([0, 0, 0.5, 0.5]), np.float32)


def _audio(n: int) -> Array:
    t = np.arange(1500 + 311 * n)
    return np.asarray(0.5 * np.sin(t * (0.05 + t * 1e-4 * n)) + np.random.default_rng(n).normal(0, 0.02, len(t)), "f4")


# What examples may name beside `encoded`, `labels` and `images`: the layout, and sample n. Boxes are relative ltrb.
MADE_UP: dict[str, tuple[str, Callable[[int], Array]]] = {
    "squares": ("HWC", lambda n: picture(16, 16, seed=n)),
    "masks": ("HW", lambda n: picture(*FILES[n][:2], 1, n, noise=0)[..., 0] // 100),
    "clips": ("FHWC", lambda n: np.stack([picture(9 + n, 14 - n, seed=9 * n + f) for f in range(2 + n % 3)])),
    "volumes": ("DHWC", lambda n: np.stack([picture(8 + n, 12 - n, 2, seed=9 * n + d) for d in range(4 + n % 3)])),
    "audio": ("", _audio),
    "boxes": ("", _boxes),
    "box_labels": ("", lambda n: np.arange(1, n % 3 + 2, dtype=np.int32)),
    "points": ("", lambda n: _boxes(n).reshape(-1, 2)),
}


@dataclass(frozen=True)
class Given(Operator):
    """Sample n of an epoch is `make(n)`."""

    layout: str
    make: Callable[[int], Array]

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(self.make(0).dtype, self.make(0).ndim, self.layout)

    def run_cpu(self, ctx: Context, *inputs: Ragged) -> Ragged:
        return ctx.stack([self.make(n) for n in ctx.samples.picks.tolist()])


def made_up(labels: DataNode) -> dict[str, DataNode]:
    return {name: emit(Given(*recipe), labels) for name, recipe in MADE_UP.items()}
