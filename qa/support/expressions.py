"""Expressions, copies, reductions and branches, to be run on either device."""

import numpy as np

from pipeflow import fn, math, types
from qa.support.conformance import picture, run_on

IMAGES = [picture(19, 23), picture(2, 4), picture(9, 41), picture(5, 5)]
GRAPHS = {
    "integers": lambda x, k: (x // k + x % (k - 1) + (x >> k) + k**k) * (x[:, :, :1] > 99) - fn.reductions.max(x),
    "floats": lambda x, k: math.clamp(math.sqrt(x) * [1, 2, 3] + math.floor(math.log(x + 1)), k, 30) / math.exp(k),
    "halves": lambda x, k: fn.cast(fn.cast(x / 3, dtype=types.FLOAT16) * k, dtype=types.INT8),
    "branches": lambda x, k: fn.switch(k, [lambda: x[::-1], lambda: ~x, lambda: x.cpu(), lambda: fn.cat(x, x)]),
    "borders": lambda x, k: fn.slice(x, start=[-3, 1], shape=[9, 7], axes=[0, 1], out_of_bounds_policy="reflect"),
    "statistics": lambda x, k: fn.normalize(x, axes=[0, 1], batch=True),
}


def run(graph, images, device):
    choices = [np.array(n % 4, np.int32) for n in range(len(images))]
    return run_on(lambda x, k: graph(x, k.cpu()), images, choices, device=device, prefetch_queue_depth=1)
