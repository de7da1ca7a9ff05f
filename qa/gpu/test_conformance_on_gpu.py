"""The GPU against the CPU, and nvJPEG against libjpeg."""

from qa.support.gpu_checks import *  # noqa: F403
