"""Small generated files, and scripts run in a process of their own."""

import io
import os
import subprocess
import sys
import textwrap

import numpy as np
from PIL import Image

from qa.support import ROOT


def jpeg(seed=0, size=(48, 64)):
    """A JPEG of noise, so that most of its bytes are pixel data."""
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)).save(file, "JPEG")
    return file.getvalue()


def write_tree(root, contents):
    """Write `{relative path: bytes or text}` under `root`, and return the paths."""
    paths = [root / name for name in contents]
    for path, content in zip(paths, contents.values(), strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return paths


def start_python(code, *, path=(), **variables):
    """A new interpreter on this checkout, with more import folders and environment variables."""
    folders = os.pathsep.join(map(str, [*path, ROOT, ROOT / "operators", ROOT / "plugins"]))
    environment = os.environ | {"PYTHONPATH": folders} | {name: str(value) for name, value in variables.items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", textwrap.dedent(code)], env=environment, **pipes)


def finish(process, timeout=180):
    """The output and the error output of a process that must succeed."""
    try:
        output, errors = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == 0, f"status {process.returncode}\n{output}\n{errors}"
    return output, errors


def run_python(code, **options):
    return finish(start_python(code, **options))
