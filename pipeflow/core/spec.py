"""What is known of an output before any sample exists."""

from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any, TypeAlias

import numpy as np

# Height and width, with or without channels, frames and depth, in any order.
IMAGE_LAYOUTS = frozenset(
    "".join(order) for axes in ("", "C", "F", "D", "FC", "DC", "FD", "FDC") for order in permutations(f"HW{axes}")
)

Extents: TypeAlias = tuple[int | None, ...]  # a shape, with None for what only the data will tell


@dataclass(frozen=True)
class Spec:
    """What all samples of an output have in common."""

    dtype: np.dtype[Any]
    ndim: int
    layout: str = ""

    def __post_init__(self) -> None:
        if isinstance(self.dtype, type):  # such as np.float32
            object.__setattr__(self, "dtype", np.dtype(self.dtype))

    @property
    def is_image(self) -> bool:
        """Whether the layout is that of an image, a clip or a volume."""
        return self.layout in IMAGE_LAYOUTS

    @property
    def is_bytes(self) -> bool:
        """Whether it is uint8 with one axis, as a file's contents and text are."""
        return self.dtype == np.uint8 and self.ndim == 1

    def computed(self, dtype: np.dtype[Any] | None) -> "Spec":
        """The output of float32 arithmetic on this, in `dtype` or its own type. Integers beyond 2**24 lose digits."""
        dtype = self.dtype if dtype is None else dtype
        if dtype == np.float64:
            raise ValueError("images are computed in float32 and cannot be float64. Cast the input, or give dtype")
        return replace(self, dtype=dtype)

    def __str__(self) -> str:
        return f"{self.dtype} {self.layout or f'{self.ndim}-d'}"
