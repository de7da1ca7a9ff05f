"""The CUDA JPEG decoder against Pillow."""

from qa.support.jpeg_checks import *  # noqa: F403
