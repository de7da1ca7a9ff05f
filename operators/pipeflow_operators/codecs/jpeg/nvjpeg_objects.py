"""Creating and destroying nvJPEG's objects. All but the library handle belong to one thread."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeflow.custom import address, record
from pipeflow.types import Array
from pipeflow_operators.codecs.jpeg import nvjpeg_abi as abi

if TYPE_CHECKING:
    from pipeflow.custom import Gpu

# Successive images alternate between two sets of objects, so the host works on one while the GPU has the other.
WORKER = record(
    handle=np.int64,
    stream=np.int64,
    event=np.int64,  # after the last image's work
    params=np.int64,
    device_buffer=np.int64,
    turn=np.int64,
    pinned_buffers=(np.int64, 2),
    bitstreams=(np.int64, 2),
    decoders=(np.int64, 4),  # by turn, with Huffman decoding on the host; then the same with it on the GPU
    states=(np.int64, 4),
)


class Objects(contextlib.ExitStack):
    """Destroys what it created, last first."""

    def create(self, kind: str, *arguments: int) -> int:
        created = np.zeros(1, np.int64)
        function = f"{kind}Create" if kind else "CreateEx"
        abi.check(abi.invoke(function, *arguments, address(created)), function)
        self.callback(abi.invoke, f"{kind.replace('DecoderState', 'JpegState')}Destroy", int(created[0]))
        return int(created[0])

    def create_handle(self, backend: int) -> int:
        # Without the flag, chroma is repeated instead of interpolated, which is far from libjpeg's result.
        return self.create("", backend, 0, 0, abi.NVJPEG_FLAGS_UPSAMPLING_WITH_INTERPOLATION)


@dataclass
class _Shared:
    objects: Objects = field(default_factory=Objects)
    handle: int = 0
    users: int = 0


_lock = threading.Lock()
_handles: dict[tuple[int, int], _Shared] = {}


@contextlib.contextmanager
def shared_handle(device: "Gpu", backend: int) -> Iterator[int]:
    """The device's library handle, which lives while any thread uses it."""
    with _lock:
        shared = _handles.setdefault((device.id, backend), _Shared())
        if not shared.users:
            shared.handle = shared.objects.create_handle(backend)
        shared.users += 1
    try:
        yield shared.handle
    finally:
        with _lock:
            shared.users -= 1
            if not shared.users:
                shared.objects.close()


@dataclass(frozen=True)
class Worker:
    """What one worker thread decodes with."""

    table: Array  # one `WORKER`, for compiled code
    stream: int
    event: Any


@contextlib.contextmanager
def worker(device: "Gpu") -> Iterator[Worker]:
    with Objects() as objects:
        stream = objects.enter_context(device.new_stream())
        handle = objects.enter_context(shared_handle(device, abi.NVJPEG_BACKEND_DEFAULT))
        event = device.record(stream)
        params, device_buffer = objects.create("DecodeParams", handle), objects.create("BufferDevice", handle, 0)
        pinned = [objects.create("BufferPinned", handle, 0) for _ in range(2)]
        bitstreams = [objects.create("JpegStream", handle) for _ in range(2)]
        backends = [abi.NVJPEG_BACKEND_HYBRID] * 2 + [abi.NVJPEG_BACKEND_GPU_HYBRID] * 2
        decoders = [objects.create("Decoder", handle, backend) for backend in backends]
        states = [objects.create("DecoderState", handle, decoder) for decoder in decoders]
        row = handle, stream, event.ptr, params, device_buffer, 0, pinned, bitstreams, decoders, states
        yield Worker(np.array([row], WORKER), stream, event)


class Engine:
    """One lane's use of the hardware decoder."""

    def __init__(self, objects: Objects, handle: int) -> None:
        self.handle = handle
        self.state = objects.create("JpegState", handle)
        self.bitstream = objects.create("JpegStream", handle)
        self.idle: Any = None  # the event after its last batch
        self._objects = objects
        self._params: list[int] = []

    def params(self, count: int) -> Array:
        self._params += [self._objects.create("DecodeParams", self.handle) for _ in range(count - len(self._params))]
        return np.array(self._params[:count], np.int64)


@contextlib.contextmanager
def engine(device: "Gpu") -> Iterator[Engine]:
    with Objects() as objects:
        yield Engine(objects, objects.enter_context(shared_handle(device, abi.NVJPEG_BACKEND_HARDWARE)))
