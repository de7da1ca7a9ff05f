"""Filters and effects that run on the CPU in both pipeflow and DALI, on uint8 HWC `images` of about 500x375."""

CASES = {
    "gaussian_blur 3x3": "fn.gaussian_blur(images, window_size=3)",
    "gaussian_blur sigma 2": "fn.gaussian_blur(images, sigma=2.0)",
    "laplacian 3x3": "fn.laplacian(images)",
    "laplacian 7x7 to float": "fn.laplacian(images, window_size=7, normalized_kernel=True, dtype=types.FLOAT)",
    "filter 3x3": "fn.filter(images, np.float32([[0, -1, 0], [-1, 5, -1], [0, -1, 0]]))",
    "filter 7x7": "fn.filter(images, np.arange(1, 50, dtype=np.float32).reshape(7, 7) / 1225)",
    "equalize": "fn.equalize(images)",
    "clahe": "fn.clahe(images, tiles_x=8, tiles_y=8, clip_limit=2.0)",
    "clahe by channel": "fn.clahe(images, tiles_x=8, tiles_y=8, clip_limit=2.0, luma_only=False)",
    "erase": "fn.erase(images, anchor=(0.2, 0.3), shape=(0.4, 0.4), normalized=True, fill_value=(124, 116, 104))",
    "grid_mask": "fn.grid_mask(images, tile=60, angle=0.3)",
    "jpeg_compression_distortion": "fn.jpeg_compression_distortion(images, quality=40)",
    "noise.gaussian": "fn.noise.gaussian(images, stddev=12.0)",
    "noise.salt_and_pepper": "fn.noise.salt_and_pepper(images)",
    "noise.shot": "fn.noise.shot(images, factor=12.0)",
    "paste": "fn.paste(images, ratio=1.5, fill_value=(124, 116, 104))",
    "multi_paste": "fn.multi_paste(images, images, shapes_rel=np.float32([[0.9, 0.9], [0.4, 0.4]]), "
    "out_anchors=np.int32([[0, 0], [20, 30]]), output_size=(500, 500))",
}
