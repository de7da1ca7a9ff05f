"""Decoding windows of JPEGs into GPU memory: in batches on the hardware engines, or one by one on the workers."""

import functools
from typing import TYPE_CHECKING, Any

import numba
import numpy as np

from pipeflow import types
from pipeflow.custom import Context, Ragged, Row, Window, address, helper, record
from pipeflow.custom.kernels import Chain, Task, array_at, array_of, compiled, task
from pipeflow.errors import DeviceError
from pipeflow.native.foreign import address_of
from pipeflow.types import Array, DALIImageType
from pipeflow_operators.codecs.jpeg import nvjpeg_abi as abi
from pipeflow_operators.codecs.jpeg import nvjpeg_objects as objects
from pipeflow_operators.codecs.jpeg.header import HEADER

if TYPE_CHECKING:
    from pipeflow.custom import Gpu

_JOB = record(
    data=np.int64,
    size=np.int64,
    header=HEADER,
    top=np.int32,
    left=np.int32,
    height=np.int32,
    width=np.int32,
    format=np.int32,
    huffman_on_gpu=np.int32,
    target=abi.IMAGE,
    status=np.int32,
    answers=(np.int32, 2),  # room for what nvJPEG returns through pointers
)
_WORKER = numba.from_dtype(objects.WORKER)
_REFUSALS = [abi.STATUSES.index(name) for name in abi.REFUSALS]
_NOT_SUPPORTED, _EXECUTION_FAILED = abi.STATUSES.index("JPEG_NOT_SUPPORTED"), abi.STATUSES.index("EXECUTION_FAILED")


@functools.cache
def obstacle() -> str | None:
    """Why nvJPEG cannot be used, or None."""
    try:
        abi.load()
    except (OSError, AttributeError, ImportError) as error:
        return f"nvJPEG does not load ({error})"
    return None


def version() -> str:
    parts = np.zeros(3, np.int32)
    for n in range(3):
        abi.check(abi.invoke("GetProperty", n, address(parts[n:])), "GetProperty")
    return ".".join(map(str, parts))


_engines: dict[int, int] = {}


def hardware_engines(device: "Gpu") -> int:
    """How many JPEG engines the GPU has that nvJPEG can use."""
    if device.id not in _engines:
        counts = np.zeros(2, np.int32)
        try:
            with device.selected(), objects.shared_handle(device, abi.NVJPEG_BACKEND_HARDWARE) as handle:
                abi.invoke("GetHardwareDecoderInfo", handle, address(counts), address(counts[1:]))
                _engines[device.id] = max(1, int(counts.prod()))
        except DeviceError as error:
            if "ARCH_MISMATCH" not in str(error):
                raise
            _engines[device.id] = 0
    return _engines[device.id]


def prepare(device: "Gpu") -> None:
    abi.driver.bind(device.driver)
    _decode.load()
    _screen.load()


def describe_jobs(
    encoded: Ragged, headers: Array, window: Window, output: Ragged, output_type: DALIImageType, huffman_on_gpu: Array
) -> Array:
    """One job per sample, to decode `window` into `output`."""
    jobs = np.empty(len(headers), _JOB)
    jobs["data"], jobs["size"], jobs["header"] = encoded.addresses, encoded.shapes[:, 0], headers
    (jobs["top"], jobs["left"]), (jobs["height"], jobs["width"]) = window.start.T, window.size.T
    colour = abi.NVJPEG_OUTPUT_BGRI if output_type == types.BGR else abi.NVJPEG_OUTPUT_RGBI
    jobs["format"] = np.where(output.shapes[:, 2] == 1, abi.NVJPEG_OUTPUT_Y, colour)
    jobs["huffman_on_gpu"] = huffman_on_gpu
    jobs["target"] = np.zeros(1, abi.IMAGE)
    jobs["target"]["channel"][:, 0] = output.addresses
    jobs["target"]["pitch"][:, 0] = output.shapes[:, 1] * output.shapes[:, 2]
    return jobs


def decode_on_hardware(ctx: Context, jobs: Array) -> Array:
    """Enqueue what the engines can take, of jobs with one format, on the lane's stream. Returns which those are."""
    device, taken = ctx.gpu.device, np.zeros(len(jobs), bool)
    engine = ctx.per_thread("nvjpeg engine", lambda: objects.engine(device))
    if engine.idle:  # only a second decoding within one batch has to wait
        engine.idle.synchronize()
    params = engine.params(len(jobs))
    _screen(jobs, params, engine.handle, engine.bitstream)
    chosen = _succeeded(jobs["status"]).nonzero()[0]
    if len(chosen):
        arrays = [array[chosen] for array in (jobs["data"], jobs["size"], jobs["target"], params)]
        ctx.gpu.hold(arrays)
        start = engine.handle, engine.state
        abi.check(abi.invoke("DecodeBatchedInitialize", *start, len(chosen), 1, int(jobs["format"][0])), "a batch")
        # A batch has one status, so after a refusal each of its images is tried again by itself.
        taken[chosen] = _succeeded(
            np.array([abi.invoke("DecodeBatchedEx", *start, *map(address, arrays), ctx.gpu.stream)])
        )
        engine.idle = device.record(ctx.gpu.stream)
    return taken


def decode_on_workers(ctx: Context, jobs: Array) -> Array:
    """Each worker enqueues on a stream of its own, which the lane's then waits for. Returns which jobs succeeded."""
    queue, device = ctx.gpu, ctx.gpu.device
    chain, target_free = Chain([Task(_decode, jobs)], ctx.cancelled), device.record(queue.stream)

    def work() -> None:
        worker = ctx.per_thread("nvjpeg worker", lambda: objects.worker(device))
        device.wait(worker.stream, target_free)
        chain.run(address(worker.table))
        device.wait(queue.stream, worker.event)

    queue.hold(jobs)
    ctx.share(work, len(jobs))
    return _succeeded(jobs["status"])


def _succeeded(statuses: Array) -> Array:
    for status in set(statuses.tolist()).difference(_REFUSALS):
        abi.check(status, "decoding")
    return np.asarray(statuses == 0)


@helper
def _configure(job: Row, params: int, bitstream: int) -> Any:
    """Set a parsed image's format and window. Its memory was sized from our reading of the header, so check that."""
    status = abi.frame_dimensions(bitstream, address_of(job.answers), address_of(job.answers[1:]))
    if status or job.answers[0] != job.header.width or job.answers[1] != job.header.height:
        return status or _NOT_SUPPORTED
    status = abi.set_format(params, job.format)
    if job.width == job.header.width and job.height == job.header.height:
        return status or abi.set_roi(params, 0, 0, -1, -1)
    return status or abi.set_roi(params, job.left, job.top, job.width, job.height)


@compiled(array_of(_JOB, writable=True), array_of(np.int64), numba.int64, numba.int64, nogil=True)
def _screen(jobs: Array, params: Array, handle: int, bitstream: int) -> None:
    for n in range(len(jobs)):
        job = jobs[n]
        status = abi.parse_header(handle, job.data, job.size, bitstream) or _configure(job, params[n], bitstream)
        status = status or abi.hardware_supports(handle, bitstream, params[n], address_of(job.answers))
        job.status = status or (_NOT_SUPPORTED if job.answers[0] else 0)  # here 0 means "supported"


@task(_JOB)
def _decode(job: Row, worker_address: int) -> bool:
    worker = array_at(worker_address, 1, _WORKER)[0]
    handle, params, bitstream, turn = worker.handle, worker.params, worker.bitstreams[worker.turn], worker.turn
    status = abi.parse(handle, job.data, job.size, 0, 0, bitstream) or _configure(job, params, bitstream)
    if status == 0 and job.huffman_on_gpu:
        status = abi.decoder_supports(worker.decoders[turn + 2], bitstream, params, address_of(job.answers))
        turn += 2 if job.answers[0] == 0 else 0
    decoder, state = worker.decoders[turn], worker.states[turn]
    status = status or abi.attach_pinned(state, worker.pinned_buffers[worker.turn])
    status = status or abi.decode_host(handle, decoder, state, params, bitstream)
    # The previous image has had all this time to finish with the device buffer, and with the other set of objects.
    if status == 0 and abi.await_event(worker.event):
        status = _EXECUTION_FAILED
    if status == 0:
        status = abi.attach_device(state, worker.device_buffer)
        status = status or abi.transfer(handle, decoder, state, bitstream, worker.stream)
        status = status or abi.decode_device(handle, decoder, state, address_of(job.target), worker.stream)
        status = _EXECUTION_FAILED if abi.record_event(worker.event, worker.stream) else status
        worker.turn ^= 1
    job.status = status
    return True
