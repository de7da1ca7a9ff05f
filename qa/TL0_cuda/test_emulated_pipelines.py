"""Whole pipelines through the production executor, on the test device."""

from qa.support.gpu_checks import *  # noqa: F403
