"""Decoding a batch into GPU memory. Each decoder in turn takes what it can of what is left."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeflow import types
from pipeflow.custom import Context, HostPixels, Ragged, Window
from pipeflow.types import Array, DALIImageType
from pipeflow_operators.codecs import pillow
from pipeflow_operators.codecs.jpeg import nvjpeg
from pipeflow_operators.codecs.jpeg.cuda.batch import Decoding
from pipeflow_operators.codecs.jpeg.cuda.layout import DAMAGED, DECODED, SLOW
from pipeflow_operators.codecs.jpeg.routing import Routing


@dataclass(frozen=True)
class Images:
    """A batch of files, and what is wanted of them."""

    encoded: Ragged
    headers: Array
    shapes: Array  # of the whole images, as they are decoded
    output_type: DALIImageType
    dtype: np.dtype[Any]
    plain: bool  # whether a JPEG library gives that output directly
    widened: Callable[[], Window]  # the regions, from a block's start and with a margin
    on_host: Callable[[Window, Array], HostPixels]  # decodes the windows of some of them


def decode(ctx: Context, routing: Routing, images: Images, region: Window) -> tuple[Ragged, Array]:
    """Images on the GPU that contain the regions, and where each region starts in its image."""
    on_engines, on_workers, on_kernels = routing.choose(ctx, images.headers) & images.plain
    on_engines &= images.shapes[:, 2] == pillow.output_channels(images.output_type, 3)  # they take one format a batch
    uses_nvjpeg = (on_engines | on_workers).any()
    window = _nvjpeg_window(images, region, on_engines, on_workers) if uses_nvjpeg else region
    shapes = images.shapes.copy()
    shapes[:, :2] = window.size
    # In a block that the consumer has just dropped, decoding would have to wait for its training step.
    memory = ctx.gpu.allocate(int(shapes.prod(axis=1).sum()) * images.dtype.itemsize, unshared=True)
    output, left, routes = Ragged.packed(memory.view(images.dtype), shapes), np.ones(ctx.size, bool), {}

    def on_host(route: str, wanted: Array) -> None:
        if wanted.any():
            images.on_host(window, wanted).upload(ctx, output, wanted)
        routes[route] = wanted

    if uses_nvjpeg:
        ctx.gpu.hold(images.encoded.data)
        large = routing.large(images.headers)
        jobs = nvjpeg.describe_jobs(images.encoded, images.headers, window, output, images.output_type, large)
        for run, eligible in ((nvjpeg.decode_on_hardware, on_engines), (nvjpeg.decode_on_workers, on_workers)):
            if (chosen := eligible & left).any():
                left[chosen] = ~run(ctx, jobs[chosen])
        routes["decoded by nvJPEG"] = ~left
    if (chosen := on_kernels & left).any():
        decoding = Decoding(ctx.gpu, images.encoded, chosen, window, output, images.output_type == types.BGR)
        on_host("decoded on the host", left & ~decoding.started)  # while the kernels run
        outcomes = decoding.outcomes()
        routes["decoded on the GPU"] = outcomes == DECODED
        on_host("decoded on the host, as damaged", outcomes == DAMAGED)
        on_host("decoded on the host, as slow to synchronise", outcomes == SLOW)
    else:
        on_host("decoded on the host", left)
    for route, taken in routes.items():
        if count := np.count_nonzero(taken):
            ctx.tally(f"images {route}", int(count))
    return output, region.start - window.start


def _nvjpeg_window(images: Images, region: Window, on_engines: Array, on_workers: Array) -> Window:
    window, others = images.widened(), ~(on_engines | on_workers)
    window.start[others], window.size[others] = region.start[others], region.size[others]
    # The engines can get chroma wrong inside a window of a subsampled image, but not in the whole of it.
    whole = on_engines & (images.headers["block_width"] > 8)
    window.start[whole], window.size[whole] = 0, images.shapes[whole, :2]
    return window
