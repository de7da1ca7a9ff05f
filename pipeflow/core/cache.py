"""The directory in which kernels, indexes and copies are kept between runs."""

import os
from pathlib import Path

import platformdirs


def cache_root() -> Path:
    """`$PIPEFLOW_CACHE_DIR`, else `pipeflow` in the user's cache directory."""
    return Path(os.environ.get("PIPEFLOW_CACHE_DIR") or platformdirs.user_cache_dir("pipeflow", appauthor=False))
