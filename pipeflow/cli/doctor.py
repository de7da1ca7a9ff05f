"""`pipeflow doctor`: what is installed and usable, and whether it gives the right pixels."""

import argparse
import importlib.metadata
import platform
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import pipeflow
from pipeflow import cuda, fn
from pipeflow.core.cache import cache_root
from pipeflow.graph.node import DeviceName
from pipeflow.graph.registry import load_plugins
from pipeflow.runtime.workers import usable_cores
from pipeflow_operators.codecs.jpeg import libjpeg, nvjpeg
from pipeflow_operators.codecs.jpeg.routing import LARGE_IMAGE, Routing

_PACKAGES = (
    *("numpy", "numba", "pillow", "torch"),
    *("numba-cuda", "cupy-cuda12x", "cupy-cuda13x", "nvidia-nvjpeg-cu12", "nvidia-nvjpeg"),
)
_BATCH_SIZE = 256  # at which the JPEG routes are compared
_TOLERANCE = 1.0  # mean uint8 levels from Pillow


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(options: argparse.Namespace) -> int:
    """Print the report. Returns 1 if a usable back end fails its self-test."""
    _say("pipeflow", f"{pipeflow.__version__} on Python {platform.python_version()}, {platform.platform()}")
    for package in _PACKAGES:
        _say(package, _version(package))
    for plugin, reason in load_plugins().items():
        _say(f"plugin {plugin}", f"failed to load: {reason}")
    _say("kernel cache", cache_root())
    _say("CPU", f"{usable_cores()} usable cores")
    _say("JPEG on the CPU", libjpeg.description())
    backends: dict[str, tuple[DeviceName, dict[str, Any]]] = {"CPU": ("cpu", {})}
    if obstacle := cuda.obstacle():
        _say("GPU", f"not usable: {obstacle}")
    else:
        backends |= _report_gpu()
    with tempfile.TemporaryDirectory() as folder:
        results = [_self_test(name, Path(folder, "test.jpg"), *settings) for name, settings in backends.items()]
    return 0 if all(results) else 1


def _report_gpu() -> dict[str, tuple[DeviceName, dict[str, Any]]]:
    device = cuda.open_device(None)
    _say("GPU", "{} (device {}, compute capability {}.{})".format(device.name, device.id, *device.capability))
    _say("nvJPEG", nvjpeg.obstacle() or nvjpeg.version())
    device.threads, device.batch_size = usable_cores(), _BATCH_SIZE
    _say("JPEG on the GPU", Routing("auto", 0, LARGE_IMAGE, False).describe_cuda(device))
    backends: dict[str, tuple[DeviceName, dict[str, Any]]] = {"GPU": ("mixed", {"jpeg_backend": "libjpeg"})}
    backends["CUDA decoder"] = "mixed", {"jpeg_backend": "cuda"}
    if not nvjpeg.obstacle():
        backends["nvJPEG"] = "mixed", {"jpeg_backend": "nvjpeg"}
        engines = nvjpeg.hardware_engines(device)
        _say("JPEG engines", engines or "none on this GPU")
        if engines:
            backends["JPEG engines"] = "mixed", {"hw_decoder_load": 1}
    return backends


def _self_test(name: str, path: Path, device: DeviceName, options: dict[str, Any]) -> bool:
    """Decode, resize, crop, mirror and normalise one picture, and compare with Pillow."""
    y, x, channel = np.ogrid[:300, :400, :3]
    Image.fromarray((128 + 120 * np.sin(y / 9 + channel) * np.cos(x / 13)).astype(np.uint8)).save(path, quality=95)
    expected = np.asarray(Image.open(path).resize((160, 120), Image.Resampling.BILINEAR))[10:110, 30:130][:, ::-1]

    @pipeflow.pipeline_def(batch_size=2, num_threads=2)
    def recipe() -> pipeflow.DataNode:
        images = fn.decoders.image(fn.readers.file(files=[path])[0], device=device, **options)
        return fn.crop_mirror_normalize(fn.resize(images, size=(120, 160)), crop=100, mirror=1, mean=128, std=64)

    try:
        with pipeflow.Loader(recipe()) as loader:
            error = abs(next(iter(loader))[0].transpose(1, 2, 0) * 64 + 128 - expected).mean()
    except Exception as failure:
        _say(f"self-test, {name}", f"FAILED: {type(failure).__name__}: {failure}")
        return False
    passed = bool(error <= _TOLERANCE)
    _say(f"self-test, {name}", f"{'ok' if passed else 'FAILED'}: {error:.2f} levels from Pillow on average")
    return passed


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _say(label: str, value: object) -> None:
    print(f"{label:<25}{value}", flush=True)
