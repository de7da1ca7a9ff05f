"""Colour and geometry, as expressions that run under both libraries."""

NN = "interp_type=types.INTERP_NN"
TILT = "np.float32([[1, 0.2, -20], [0, 1, 0], [0, 4e-4, 1]])"
CASES = {
    "brightness": "fn.brightness(images, brightness=1.2)",
    "contrast": "fn.contrast(images, contrast=1.2)",
    "brightness_contrast": "fn.brightness_contrast(images, brightness=1.2, contrast=0.8)",
    "hue": "fn.hue(images, hue=30)",
    "saturation": "fn.saturation(images, saturation=1.3)",
    "hsv": "fn.hsv(images, hue=30, value=0.9)",
    "color_twist": "fn.color_twist(images, hue=30, saturation=1.2, contrast=0.9)",
    "color_space_conversion": "fn.color_space_conversion(images, image_type=types.RGB, output_type=types.YCbCr)",
    "color_space_conversion: grey": "fn.color_space_conversion(images, image_type=types.RGB, output_type=types.GRAY)",
    "lookup_table": "fn.lookup_table(images, keys=list(range(256)), values=list(range(256))[::-1], dtype=types.UINT8)",
    "cast": "fn.cast(images, dtype=types.FLOAT)",
    "flip": "fn.flip(images)",
    "crop": "fn.crop(images, crop=(224, 224))",
    "crop_mirror_normalize": "fn.crop_mirror_normalize(images, crop=(224, 224), mirror=1, mean=[120], std=[60])",
    "resize": "fn.resize(images, size=(224, 224))",
    "resize, cubic": "fn.resize(images, size=(600, 800), interp_type=types.INTERP_CUBIC)",
    "random_resized_crop": "fn.random_resized_crop(images, size=(224, 224))",
    "resize_crop_mirror": "fn.resize_crop_mirror(images, resize_shorter=256, crop=(224, 224), mirror=1)",
    "tensor_resize": "fn.tensor_resize(images, scales=[0.6, 0.6], axes=[0, 1])",
    "rotate": "fn.rotate(images, angle=25, fill_value=0)",
    "warp_affine": "fn.warp_affine(images, matrix=(1, 0.2, -20, 0.1, 1, -10))",
    "warp_affine, nearest": f"fn.warp_affine(images, matrix=(1, 0.2, -20, 0.1, 1, -10), fill_value=0, {NN})",
    "warp_perspective": f"fn.experimental.warp_perspective(images, matrix={TILT})",
    "sphere": "fn.sphere(images)",
    "water": "fn.water(images)",
}
