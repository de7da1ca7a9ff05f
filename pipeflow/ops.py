"""DALI's older object API: `ops.Resize(size=224)(images)` is `fn.resize(images, size=224)`."""

import functools
import re
from typing import Any

from pipeflow import fn

# Before a capital that starts a word, as in ROIRandomCrop and Caffe2Reader. TFRecord and MXNet are one word each.
_WORD_BOUNDARY = re.compile(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z]{3})(?=[A-Z][a-z])")


class _Classes:
    def __init__(self, functions: Any) -> None:
        self._functions = functions

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._functions, _WORD_BOUNDARY.sub("_", name).lower())
        return functools.partial(functools.partial, found) if callable(found) else _Classes(found)


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(_Classes(fn), name)
