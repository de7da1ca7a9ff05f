"""Enqueueing the kernels for a batch of files."""

from typing import TYPE_CHECKING, Any

import numpy as np

from pipeflow.custom import Ragged, Window, address
from pipeflow.types import Array
from pipeflow_operators.codecs.jpeg.cuda import entropy, jobs, pixels, scan
from pipeflow_operators.codecs.jpeg.cuda.layout import DECODED, JOB, MOST_TABLES, TABLE_ENTRIES

if TYPE_CHECKING:
    from pipeflow.custom import Gpu

KERNELS = (
    *(scan.count_bytes, scan.sum_bytes, scan.copy_bytes),
    *(entropy.build_tables, entropy.synchronise, entropy.walk, entropy.write_coefficients),
    *(pixels.clear_coefficients, pixels.transform_columns, pixels.transform_rows, pixels.convert_colour),
)

_MOST_IMAGES = 65_535  # CUDA's limit on blocks along z


def prepare(device: "Gpu") -> None:
    for step in (jobs.complete, jobs.measure, jobs.place):
        step.load()
    for kernel in KERNELS:
        device.load(kernel)


class Decoding:
    """Starts to decode the `wanted` files' windows into `output`, on a lane's queue. It does not wait."""

    def __init__(self, queue: Any, files: Ragged, wanted: Array, window: Window, output: Ragged, is_bgr: bool) -> None:
        table = np.zeros(len(files), JOB)
        table["file"], table["file_size"], table["target"] = (
            files.addresses,
            files.shapes[:, 0] * wanted,
            output.addresses,
        )
        table["is_bgr"] = is_bgr
        jobs.complete(table, np.zeros(len(table), jobs.SEGMENTS), window.start, output.shapes)
        self._queue, self._outcomes = queue, table["outcome"].copy()
        self.started = self._outcomes == DECODED
        groups = _groups(self.started.nonzero()[0], table["memory_size"])
        self._running = [(rows, _enqueue(queue, table.take(rows), files.data)) for rows in groups]

    def outcomes(self) -> Array:
        """What became of each file. The lane waits for the kernels."""
        for rows, table in self._running:
            self._outcomes[rows] = self._queue.download(table).view(JOB)["outcome"]
        return np.asarray(self._outcomes)


def _groups(rows: Array, sizes: Array) -> list[Array]:
    """Runs of images that fit in `MOST_MEMORY`. An ordinary batch is one."""
    groups = []
    while len(rows):
        fitting = int(sizes[rows].cumsum().searchsorted(jobs.MOST_MEMORY, "right"))
        count = min(max(fitting, 1), _MOST_IMAGES)
        groups.append(rows[:count])
        rows = rows[count:]
    return groups


def _enqueue(queue: Any, table: Array, host_files: Array) -> Any:
    """Returns the table on the GPU. The memory goes back to the lane's pool at once: its stream keeps the order."""
    (first, end, working, chunks, threads), count = jobs.measure(table), len(table)
    memory, start = queue.allocate(working + end - first, unshared=True), first - address(host_files)
    queue.upload_into(memory[working:], host_files[start : start + end - first])  # from where they were read to
    jobs.place(table, address(memory) + working - first, address(memory), threads)
    on_gpu = queue.allocate(table.nbytes, unshared=True)  # or the kernels would wait for the consumer's training step
    queue.upload_into(on_gpu, table.view(np.uint8))

    by_image, by_chunk, by_thread = (count, 1, 1), (count, 1, chunks), (count, 1, threads)
    schedule = [
        *((scan.count_bytes, by_chunk), (scan.sum_bytes, by_image), (scan.copy_bytes, by_chunk)),
        (entropy.build_tables, (count, MOST_TABLES, TABLE_ENTRIES)),
        *[(entropy.synchronise, by_chunk)] * entropy.ROUNDS,
        *((entropy.walk, by_image), (pixels.clear_coefficients, by_thread), (entropy.write_coefficients, by_chunk)),
        *((kernel, by_thread) for kernel in (pixels.transform_columns, pixels.transform_rows, pixels.convert_colour)),
    ]
    queue.launch_each(schedule, on_gpu)
    return on_gpu
