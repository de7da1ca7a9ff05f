"""JPEGs through `jpeg_backend="cuda"`, with what became of each."""

import io
import warnings
from contextlib import closing
from dataclasses import dataclass
from unittest import mock

import numpy as np
from PIL import Image, ImageOps

from pipeflow import Loader, SampleWarning, fn, pipeline_def, types
from pipeflow.custom import HostPixels


@dataclass
class Decoded:
    pixels: np.ndarray | None = None
    start: tuple = (0, 0)  # of the crop
    on_host: bool = True
    error: str | None = None


def pillow_pixels(data, output_type=types.RGB):
    image = Image.open(io.BytesIO(data))
    if output_type == types.GRAY:
        image.draft("L", None)  # the luma, as every JPEG library gives it
    pixels = np.atleast_3d(ImageOps.exif_transpose(image).convert("L" if output_type == types.GRAY else "RGB"))
    return pixels[..., ::-1] if output_type == types.BGR else pixels


@pipeline_def(num_threads=2, prefetch_queue_depth=0, on_error="skip", error_budget=10**6)
def _decoding(files, crop_seed, device, options):
    encoded, number = fn.readers.dataset([(file, n) for n, file in enumerate(files)])
    options = {"device": device, "jpeg_backend": "cuda", **options}
    if crop_seed is None:
        return fn.decoders.image(encoded, **options), number, types.Constant([0, 0])
    start, size = fn.random_crop_generator(fn.peek_image_shape(encoded)[:2], random_area=(0.001, 1), seed=crop_seed)
    return fn.decoders.image_slice(encoded, start=start, shape=size, axes=(0, 1), **options), number, start


def decode_each(files, crop_seed=None, device="mixed", **options):
    """One batch of files, whole or in random crops."""
    results, uploaded, upload = [Decoded() for _ in files], set(), HostPixels.upload

    def noting_upload(pixels, ctx, target, wanted):
        uploaded.update(ctx.samples.picks[wanted].tolist())
        upload(pixels, ctx, target, wanted)

    # The last file is sound, so that a batch of nothing but damaged ones has an output too.
    Image.new("L", (1, 1)).save(sound := io.BytesIO(), "JPEG")
    pipe = _decoding([*files, sound.getvalue()], crop_seed, device, options, batch_size=len(files) + 1)
    with closing(pipe), mock.patch.object(HostPixels, "upload", noting_upload), warnings.catch_warnings():
        warnings.simplefilter("ignore", SampleWarning)
        for pixels, n, start in list(zip(*next(iter(Loader(pipe))), strict=True))[:-1]:
            results[n] = Decoded(pixels, tuple(start), n in uploaded)
    for failure in pipe.failures:
        results[failure.index].error = failure.reason
    return results
