"""Worker processes for Python steps that draw from the global generators, which threads could not seed apart."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

from pipeflow.external.declared import current_definition
from pipeflow.types import Array
from pipeflow_plugins.dataloader.generators import seed_all
from pipeflow_plugins.pytorch import torch

_function: Callable[[Array], Any]  # a worker's own


def in_processes(function: Callable[[Array], Any], count: int) -> Callable[..., Any]:
    """The function, with the generators seeded for each sample. The processes end with the pipeline being traced.

    They start as torch's workers do, by default with `fork`, so that they see what the script has set up.
    """
    pool = ProcessPoolExecutor(count, initializer=_start, initargs=(function,))
    current_definition().opened.others.callback(pool.shutdown, cancel_futures=True)
    pool.submit(int).result()  # fork now, before the pipeline has threads

    def call(array: Array, rng: np.random.Generator) -> Any:
        return pool.submit(_work, array, int(rng.integers(2**53))).result()

    return call


def _start(function: Callable[[Array], Any]) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to act on
    torch.set_num_threads(1)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _work(array: Array, seed: int) -> Any:
    seed_all(seed)
    return _function(array)
