"""Draw docs/operators.jpg: `python -m qa.contact_sheet [OUTPUT]`. A PNG is twice the size, for a close look."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from pipeflow import auto_aug, fn, pipeline_def, types
from qa.support import ROOT

HEIGHT, WIDTH, COLUMNS = 168, 224, 9
_ROWS, _PLACES = np.indices((HEIGHT, WIDTH), np.float32)
_TO_BYTES = {"dtype": types.UINT8, "output_layout": "HWC"}


def _with(operator, **arguments):
    return operator.__name__, lambda x: operator(x, **arguments)


def _as_sensed(images):
    """One colour for each pixel: red and green in the even rows, and green and blue in the odd ones."""
    passed = np.eye(3, dtype=np.uint8)[(_ROWS % 2 + _PLACES % 2).astype(int)]
    return fn.reductions.max(images * types.Constant(passed, layout="HWC"), axes=2)


TILES = dict(
    [
        ("the scene", lambda x: x),
        _with(fn.brightness, brightness=1.4),
        _with(fn.contrast, contrast=1.8),
        _with(fn.brightness_contrast, brightness=0.8, contrast=0.5),
        _with(fn.brightness_fixed, brightness_shift=50),
        _with(fn.exposure, exposure=-1),
        _with(fn.color_temp),
        _with(fn.hue, hue=120),
        _with(fn.saturation, saturation=0.3),
        _with(fn.hsv, hue=-40, saturation=1.6),
        _with(fn.color_twist, hue=40, contrast=1.3),
        _with(fn.color_jitter, brightness=0.4, contrast=0.4, saturation=0.4, hue=0.3),
        _with(fn.color_space_conversion, image_type=types.RGB, output_type=types.GRAY),
        _with(fn.gamma_correction, gamma=2.2),
        _with(fn.solarize, threshold=150),
        _with(fn.posterize, bits=2),
        _with(fn.lookup_table, keys=range(256), values=range(255, -1, -1), dtype=types.UINT8),
        _with(fn.equalize),
        _with(fn.autocontrast, cutoff=5),
        _with(fn.clahe, tiles_x=4, tiles_y=3, clip_limit=4),
        ("blend", lambda x: fn.blend(x, fn.flip(x), ratio=0.6)),
        _with(fn.vignette, vignette=5),
        _with(fn.crop, crop=(110, 130), crop_pos_x=0, crop_pos_y=1),
        _with(fn.center_crop, crop=(120, 120)),
        _with(fn.random_crop, crop_area_factor=(0.3, 0.6)),
        _with(fn.flip),
        _with(fn.resize, size=(90, 200)),
        _with(fn.tensor_resize, scales=(1, 0.5), axis_names="HW"),
        _with(fn.random_resized_crop, size=(HEIGHT, WIDTH), random_area=(0.2, 0.4)),
        _with(fn.resize_crop, resize_width=WIDTH, resize_height=HEIGHT, crop_area_factor=(0.3, 0.6)),
        _with(fn.resize_crop_mirror, resize_shorter=220, crop=(HEIGHT, HEIGHT), mirror=1),
        _with(fn.resize_mirror_normalize, resize_width=160, resize_height=120, mean=30, std=0.8, **_TO_BYTES),
        _with(fn.crop_mirror_normalize, crop=(140, 140), mirror=1, mean=30, std=0.8, **_TO_BYTES),
        _with(fn.pixelate, pixelate_percent=87.5),
        _with(fn.paste, ratio=1.5, fill_value=(60, 60, 90), paste_x=0.2, paste_y=0.8),
        _with(fn.multi_paste, in_ids=(0, 1), shapes=[[150, 130], [80, 224]], out_anchors=[[0, 0], [88, 0]]),
        _with(fn.rotate, angle=20, fill_value=0),
        _with(fn.warp_affine, matrix=(1, 0.3, -25, 0, 1, 0), fill_value=0),
        _with(fn.warp_perspective, matrix=(1, -0.45, 0, 0, 0.6, 0, 0, -0.003, 1), inverse_map=False),
        ("remap", lambda x: fn.remap(x, _PLACES + 12 * np.sign(np.sin(_ROWS / 9)), _ROWS)),
        _with(fn.lens_correction, camera_matrix=(150, 112, 150, 84), distortion_coeffs=(0.35, 0, 0, 0, 0)),
        _with(fn.fish_eye),
        _with(fn.sphere),
        _with(fn.water),
        _with(fn.jitter, nDegree=7),
        _with(fn.blur, window_size=9),
        _with(fn.gaussian_blur, sigma=2),
        _with(fn.median_blur, window_size=9),
        _with(fn.dilate, mask_size=5),
        _with(fn.erode, mask_size=5),
        ("debayer", lambda x: fn.debayer(_as_sensed(x), blue_position=(0, 0))),
        ("laplacian", lambda x: fn.cast(128 + fn.laplacian(x) / 4, dtype=types.UINT8)),
        _with(fn.sharpness, factor=8),
        ("filter", lambda x: fn.filter(x, np.float32([[-2, -1, 0], [-1, 1, 1], [0, 1, 2]]))),
        _with(fn.erase, anchor=(20, 30, 90, 140), shape=(50, 70, 60, 40), fill_value=128),
        _with(fn.random_erasing, probability=1, value=128),
        _with(fn.grid_mask, tile=40, ratio=0.45, angle=0.3),
        _with(fn.jpeg_compression_distortion, quality=4),
        _with(fn.fog),
        _with(fn.rain, rain_slant_angle=15),
        _with(fn.snow),
        _with(fn.snp_noise),
        ("noise.gaussian", lambda x: fn.noise.gaussian(x, stddev=30)),
        ("noise.shot", fn.noise.shot),
        ("noise.salt_and_pepper", lambda x: fn.noise.salt_and_pepper(x, prob=0.1, per_channel=True)),
        _with(fn.mixup, alpha=30),
        _with(fn.cutmix, alpha=30),
        _with(fn.mosaic, size=(300, 400), fill_value=114),
        ("warp_together", lambda x: fn.warp_together(x, angle=-15.0, horizontal=1, size=(HEIGHT, WIDTH))["images"]),
        ("auto_augment", lambda x: auto_aug.auto_augment.auto_augment(x, shape=(HEIGHT, WIDTH))),
        ("rand_augment", lambda x: auto_aug.rand_augment.rand_augment(x, n=2, m=20, shape=(HEIGHT, WIDTH))),
        ("trivial_augment", auto_aug.trivial_augment.trivial_augment_wide),
    ]
)


def scene():
    """A house in a field. It has gradients, flat colours, straight lines and lettering, and no symmetry."""
    sky = np.linspace((60, 115, 200), (205, 220, 230), 480).astype(np.uint8)
    image = Image.fromarray(sky[:, None].repeat(896, axis=1)).crop((0, 0, 896, 672))
    draw = ImageDraw.Draw(image)
    draw.ellipse((690, 50, 820, 180), (240, 205, 70))
    draw.polygon([(300, 480), (560, 230), (700, 380), (770, 320), (896, 440), (896, 480)], (105, 110, 135))
    for y in range(470, 672):
        draw.line((0, y, 896, y), (110 - (y - 470) // 3, 165 - (y - 470) // 4, 70))
    draw.rectangle((90, 330, 370, 560), (220, 200, 165))
    draw.polygon([(55, 335), (230, 190), (405, 335)], (185, 55, 45))
    draw.rectangle((275, 430, 340, 560), (95, 60, 40))
    for x, y in np.ndindex(2, 2):
        draw.rectangle((125 + 52 * x, 380 + 52 * y, 169 + 52 * x, 424 + 52 * y), (50, 85, 140))
    for x in range(440, 896, 44):
        draw.rectangle((x, 510, x + 16, 620), (235, 235, 225))
    draw.rectangle((425, 545, 896, 559), (235, 235, 225))
    draw.text((50, 35), "pipeflow", (235, 235, 235), ImageFont.load_default(104))
    return np.array(image.reduce(4))


def tiles():
    @pipeline_def(batch_size=2, seed=5, prefetch_queue_depth=0)
    def define():
        partner = scene()[::-1, :, ::-1].copy()  # for the operators that mix
        images = fn.external_source(lambda: [scene(), partner], layout="HWC")
        return {name: graph(images) for name, graph in TILES.items()}

    return {name: Image.fromarray(np.squeeze(batch.at(0))) for name, batch in define().run().items()}


def sheet(pictures, shrink):
    width, height, gap, caption = (length // shrink for length in (WIDTH, HEIGHT, 16, 30))
    rows = -(-len(pictures) // COLUMNS)
    result = Image.new("RGB", (COLUMNS * (width + gap) + gap, rows * (height + caption + gap) + gap), "white")
    draw, font = ImageDraw.Draw(result), ImageFont.load_default(20 // shrink)
    for n, (name, picture) in enumerate(pictures.items()):
        x, y = gap + n % COLUMNS * (width + gap), gap + n // COLUMNS * (height + caption + gap)
        picture.thumbnail((WIDTH, HEIGHT))
        picture = picture.reduce(shrink)
        result.paste(picture, (x + (width - picture.width) // 2, y + (height - picture.height) // 2))
        draw.text((x + width // 2, y + height + caption // 2), name, "black", font, anchor="mm")
    return result


if __name__ == "__main__":
    path = Path(sys.argv[1]) if sys.argv[1:] else ROOT / "docs" / "operators.jpg"
    sheet(tiles(), shrink=1 if path.suffix == ".png" else 2).save(path, quality=75, optimize=True)
