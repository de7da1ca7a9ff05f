"""The image decoders. Those that crop are a decoder and a crop, which fusion turns into decoding only the crop."""

from collections.abc import Sequence
from typing import Any

from pipeflow import types
from pipeflow.custom import DataNode, DeviceName, Numbers, PerSample, add_node, emit, operator, require_nodes
from pipeflow.types import DALIImageType, DataType, as_dtype
from pipeflow_operators.codecs.jpeg.routing import LARGE_IMAGE, JpegBackend, Routing
from pipeflow_operators.decoders.cache import ImageCache
from pipeflow_operators.decoders.decode import DecodeImage
from pipeflow_operators.decoders.peek import ReadHeaders
from pipeflow_operators.image.geometry.crop import crop as crop_operator
from pipeflow_operators.image.geometry.random_crop import RandomCrop
from pipeflow_operators.image.geometry.slice import slice_image

MAX_PIXELS = 250_000_000

_HINTS = (
    *("affine", "jpeg_fancy_upsampling"),
    *("device_memory_padding", "device_memory_padding_jpeg2k", "host_memory_padding", "host_memory_padding_jpeg2k"),
    *("preallocate_height_hint", "preallocate_width_hint", "memory_stats", "split_stages", "use_chunk_allocator"),
    *("cache_threshold", "cache_type", "cache_debug", "cache_batch_copy"),
)


@operator(name="decoders.image", gpu=True, hints=_HINTS)
def image(
    encoded: DataNode,
    /,
    *,
    output_type: DALIImageType = types.RGB,
    dtype: DataType = types.UINT8,
    adjust_orientation: bool = True,
    palette_indices: bool = False,
    use_fast_idct: bool = False,
    max_pixels: int = MAX_PIXELS,
    reduced_scale: bool = False,
    cache_size: float = 0,
    hw_decoder_load: float = 0.0,
    hybrid_huffman_threshold: int = LARGE_IMAGE,
    jpeg_backend: JpegBackend = "auto",
    device: DeviceName | None = None,
    name: str | None = None,
) -> DataNode:
    """Decode JPEG, PNG, WebP, AVIF, HEIC, TIFF, BMP, PNM, GIF or JPEG 2000 to HWC, whatever the file's name.

    >>> fn.decoders.image(encoded, device=device)
    >>> fn.decoders.image(encoded, output_type=types.GRAY, device=device)
    >>> fn.decoders.image(encoded, output_type=types.BGR, jpeg_backend="nvjpeg", device=device)
    >>> fn.decoders.image(encoded, jpeg_backend="cuda", device=device)
    >>> fn.decoders.image(encoded, output_type=types.ANY_DATA, dtype=types.FLOAT, device=device)
    >>> fn.decoders.image(encoded, cache_size=0.01, device=device)

    Args:
        output_type: RGB, BGR, GRAY, YCbCr, or ANY_DATA for the file's own channels: alpha, or all of a TIFF's bands.
        dtype: Values are scaled to its whole range, or to 0..1 for floats. A TIFF whose samples have this type, and
            more than 8 bits, gives them as written.
        adjust_orientation: Apply the EXIF orientation, before any crop.
        palette_indices: Give a palette or grey image's stored numbers in one channel: a mask's class ids. One that
            `dtype` cannot hold makes a bad sample. Resizing and warping then take the nearest pixel by default.
        use_fast_idct: Use libjpeg's faster, less exact transform on the CPU.
        max_pixels: An image whose header claims more is a bad sample, before anything is allocated for it.
            For WebP and GIF, Pillow's `MAX_IMAGE_PIXELS` may apply too, which refuses 179 million.
        reduced_scale: Where a resize that follows directly shrinks a JPEG, decode it at a half, a quarter or an eighth
            of its size, but never below the size needed. It is faster, and changes the pixels a little.
        cache_size: Megabytes of host memory in which to keep decoded images for later epochs. The output is the same.
            The first to arrive stay. They are known by their files' contents, so the files are still read.
        hw_decoder_load: For the GPU, the share of baseline JPEGs to give to its hardware engines, if it has any.
        hybrid_huffman_threshold: For the GPU, any value but the default gives nvJPEG the baseline JPEGs of more pixels.
        jpeg_backend: For the GPU, what decodes the other JPEGs. "cuda" is pipeflow's own decoder, which gives exactly
            the CPU's pixels. "libjpeg" decodes on the workers and uploads. "auto" takes whichever of those two a
            self-test finds faster. "nvjpeg" is NVIDIA's decoder, whose pixels differ a little.
        device: "cpu", "mixed" (or "gpu") to decode into GPU memory, or "auto" for the GPU if one is usable.
    """
    require_nodes(encoded)
    if encoded.device == "gpu":
        raise ValueError('encoded data must stay on the host; use device="mixed" instead of .gpu()')
    if max_pixels < 1:
        raise ValueError(f"max_pixels must be positive, not {max_pixels}")
    if not 0 <= cache_size < 2**40:
        raise ValueError(f"cache_size must be 0 or more megabytes, not {cache_size}")
    cache = ImageCache(max(int(cache_size * 2**20), 1)) if cache_size else None
    if cache or reduced_scale:
        if jpeg_backend in ("cuda", "nvjpeg") or hw_decoder_load:
            raise ValueError('cache_size and reduced_scale decode with libjpeg, so they rule out nvJPEG and "cuda"')
        jpeg_backend = "libjpeg" if jpeg_backend == "auto" else jpeg_backend
    routing = Routing(jpeg_backend, hw_decoder_load, hybrid_huffman_threshold, use_fast_idct)
    decoder = DecodeImage(
        DALIImageType(output_type), as_dtype(dtype), palette_indices, use_fast_idct, routing, reduced_scale, cache
    )
    headers = emit(ReadHeaders(adjust_orientation, max_pixels), encoded)
    return add_node(decoder, (encoded, headers), device or "cpu", name=name)[0]


@operator(name="decoders.image_crop", gpu=True, hints=_HINTS, forwards=[image])
def image_crop(
    encoded: DataNode,
    /,
    *,
    crop: PerSample[Numbers] | None = None,
    crop_h: PerSample[float] | None = None,
    crop_w: PerSample[float] | None = None,
    crop_pos_y: PerSample[float] = 0.5,
    crop_pos_x: PerSample[float] = 0.5,
    rounding: str = "round",
    name: str | None = None,
    **options: Any,
) -> DataNode:
    """Decode a window of a fixed size. See `crop` for its place.

    >>> fn.decoders.image_crop(encoded, crop=(1, 1), crop_pos_x=0.9, device=device)
    """
    images = image(encoded, **options)
    window = {"crop": crop, "crop_h": crop_h, "crop_w": crop_w, "crop_pos_y": crop_pos_y, "crop_pos_x": crop_pos_x}
    return crop_operator(images, **window, rounding=rounding, name=name)  # type: ignore[arg-type]


@operator(name="decoders.image_random_crop", gpu=True, hints=_HINTS, forwards=[image])
def image_random_crop(
    encoded: DataNode,
    /,
    *,
    random_area: Numbers = (0.08, 1.0),
    random_aspect_ratio: Numbers = (3 / 4, 4 / 3),
    num_attempts: int = 10,
    seed: int | None = None,
    name: str | None = None,
    **options: Any,
) -> DataNode:
    """Decode a window of random size and place. See `random_resized_crop` for how it is drawn.

    >>> fn.decoders.image_random_crop(encoded, random_area=(0.2, 0.9), device=device)
    """
    images = image(encoded, **options)
    return emit(RandomCrop.of(random_area, random_aspect_ratio, num_attempts), images, name=name, seed=seed)


@operator(name="decoders.image_slice", gpu=True, hints=_HINTS, forwards=[image])
def image_slice(
    encoded: DataNode,
    anchor: PerSample[Numbers] | None = None,
    extent: PerSample[Numbers] | None = None,
    /,
    *,
    start: PerSample[Numbers] | None = None,
    rel_start: PerSample[Numbers] | None = None,
    end: PerSample[Numbers] | None = None,
    rel_end: PerSample[Numbers] | None = None,
    shape: PerSample[Numbers] | None = None,
    rel_shape: PerSample[Numbers] | None = None,
    axes: int | Sequence[int] | None = None,
    axis_names: str | None = None,
    normalized_anchor: bool = True,
    normalized_shape: bool = True,
    name: str | None = None,
    **options: Any,
) -> DataNode:
    """Decode a window given by its corners, or by a corner and a size.

    >>> fn.decoders.image_slice(encoded, rel_start=(0.1, 0.2), rel_shape=(0.8, 0.7), device=device)

    Args:
        anchor: The start, as a positional input. Floats are fractions of the image if `normalized_anchor`.
        extent: The size, likewise with `normalized_shape`.
        start: The start in pixels; `rel_start` is the same in fractions of the image. By default 0.
        end: The end in pixels, or `rel_end` in fractions. By default the image's end.
        shape: The size in pixels, or `rel_shape` in fractions, instead of the end.
        axes: The axes that the values are for. By default (1, 0): x, then y.
        axis_names: The same by name, such as "HW".
    """
    images = image(encoded, **options)
    bounds = {"start": start, "rel_start": rel_start, "end": end, "rel_end": rel_end}
    bounds |= {"shape": shape, "rel_shape": rel_shape}
    positional = {"start": (anchor, normalized_anchor), "shape": (extent, normalized_shape)}
    return slice_image(images, bounds, positional, axes, axis_names, name)
