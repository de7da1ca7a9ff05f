"""Our use of nvJPEG and CuPy, against their real headers and libraries."""

import ctypes
import subprocess
from types import SimpleNamespace

import cupy
import numpy as np
import pytest
from cuda import pathfinder

import pipeflow.cuda
from pipeflow import DeviceError, fn, pipeline_def
from pipeflow.cuda.device import Gpu
from pipeflow.cuda.kernel import gpu_kernel
from pipeflow.families.image import gpu as kernels
from pipeflow.native.foreign import INT
from pipeflow.pipeline import runner_of
from pipeflow_operators.codecs.jpeg import nvjpeg
from pipeflow_operators.codecs.jpeg import nvjpeg_abi as abi
from qa.support.conformance import one_epoch
from qa.support.emulator.nvjpeg import include_flags, require_c_tools
from qa.support.gpu_checks import assert_decoded_alike, jpegs  # noqa: F401

without_gpu = pytest.mark.skipif(pipeflow.cuda.obstacle() is None, reason="these expect CUDA to refuse every call")

SIGNATURE = """
#include <cstddef>
#include <type_traits>
#include <cuda.h>
#include <nvjpeg.h>
// The widths of a function's result and parameters, as the digits of a number. Only integers and pointers qualify.
template <class R, class... P> constexpr long long widths(R (*)(P...)) {
    long long digits = sizeof(R);
    ((digits = digits * 10 + (std::is_scalar_v<P> && !std::is_floating_point_v<P> ? sizeof(P) : 0)), ...);
    return digits;
}
"""


def compiles(claims):
    require_c_tools()
    source = SIGNATURE + "".join(f"static_assert({claim});\n" for claim in claims)
    command = ["c++", "-std=c++17", "-fsyntax-only", *include_flags(), "-x", "c++", "-"]
    return subprocess.run(command, input=source, text=True, capture_output=True)


def test_prototypes_constants_and_structures_match_the_headers():
    prototypes = abi.library.prototypes | abi.driver.prototypes
    claims = [
        f"widths({name}) == {''.join('4' if t == INT else '8' for t in kinds)}" for name, kinds in prototypes.items()
    ]
    claims += [f"({name}) == {value}" for name, value in vars(abi).items() if name.startswith("NVJPEG_")]
    claims += [f"NVJPEG_STATUS_{name} == {value}" for value, name in enumerate(abi.STATUSES)]
    claims += [f"offsetof(nvjpegImage_t, {name}) == {field[1]}" for name, field in abi.IMAGE.fields.items()]
    claims += [f"sizeof(nvjpegImage_t) == {abi.IMAGE.itemsize}"]
    assert compiles(claims).stderr == ""
    assert "static assertion failed" in compiles(["widths(nvjpegDestroy) == 44"]).stderr


def test_the_real_library_has_every_symbol():
    library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("nvjpeg").abs_path)
    assert [name for name in abi.library.prototypes if not hasattr(library, name)] == []


@pipeline_def(batch_size=6, num_threads=2, seed=0)
def decoding(files, device="mixed", jpeg_backend="nvjpeg", **options):
    return (fn.decoders.image(fn.readers.file(files=files)[0], device=device, jpeg_backend=jpeg_backend, **options),)


def decodes_correctly(files, **options):
    assert_decoded_alike(one_epoch(decoding(files, **options))[0], one_epoch(decoding(files, "cpu"))[0], files)


@pytest.mark.parametrize(
    ("names", "options", "to_nvjpeg"),
    [
        (["subsampling0", "subsampling2", "progressive"], {}, True),
        (["rgb", "cmyk", "png", "tiny"], {"hw_decoder_load": 1}, False),  # real nvJPEG gets RGB-coded files wrong
        (["subsampling0", "subsampling2"], {"jpeg_backend": "auto"}, False),
        (["subsampling0", "subsampling2"], {"jpeg_backend": "auto", "hybrid_huffman_threshold": 10_000}, True),
        (["subsampling0"], {"jpeg_backend": "libjpeg", "hybrid_huffman_threshold": 0, "hw_decoder_load": 1}, False),
    ],
)
def test_which_files_reach_nvjpeg(gpu, jpegs, names, options, to_nvjpeg):  # noqa: F811
    decodes_correctly([path for path in jpegs if path.name in names], **options)
    assert bool(gpu.nvjpeg.single_images + gpu.nvjpeg.batched_images) == to_nvjpeg


def test_a_gpu_without_an_engine_decodes_without_one(gpu, jpegs):  # noqa: F811
    gpu.nvjpeg.has_engine = 0
    decodes_correctly(jpegs, hw_decoder_load=1)
    assert gpu.nvjpeg.batched_images == 0 and gpu.nvjpeg.single_images > 0
    assert "hardware" not in decoding(jpegs, hw_decoder_load=1).explain()


def test_a_refused_batch_is_tried_image_by_image(gpu, jpegs):  # noqa: F811
    gpu.nvjpeg.batch_status = abi.STATUSES.index("BAD_JPEG")
    decodes_correctly(jpegs, hw_decoder_load=1)
    assert gpu.nvjpeg.batched_images == 0 and gpu.nvjpeg.single_images > 0


def test_a_refused_image_is_decoded_on_the_cpu(gpu, jpegs):  # noqa: F811
    gpu.nvjpeg.status = abi.STATUSES.index("JPEG_NOT_SUPPORTED")
    decodes_correctly(jpegs, hw_decoder_load=0)
    assert gpu.nvjpeg.single_images == 0


@pytest.mark.parametrize(("setting", "share"), [("status", 0), ("batch_status", 1)])
@pytest.mark.parametrize("status", ["ALLOCATOR_FAILURE", "EXECUTION_FAILED"])
def test_a_failing_gpu_is_never_hidden(gpu, jpegs, status, setting, share):  # noqa: F811
    setattr(gpu.nvjpeg, setting, abi.STATUSES.index(status))
    with pytest.raises(DeviceError, match=status):
        one_epoch(decoding(jpegs[-4:], hw_decoder_load=share, on_error="skip"))


def test_close_destroys_every_object(gpu, jpegs):  # noqa: F811
    before = gpu.nvjpeg.objects
    pipe = decoding(jpegs, hw_decoder_load=0.5)
    for _ in range(4):
        pipe.run()
    assert gpu.nvjpeg.objects > before and gpu.nvjpeg.batched_images
    threads = [*runner_of(pipe).executor._workers.threads, *runner_of(pipe).executor._lanes.threads]
    pipe.close()
    for thread in threads:
        thread.join()
    assert gpu.nvjpeg.objects <= before


def test_without_nvjpeg_the_cpu_decodes_and_explain_says_so(gpu, jpegs, monkeypatch):  # noqa: F811
    monkeypatch.setattr(nvjpeg, "obstacle", lambda: "nvJPEG does not load (gone)")
    decodes_correctly(jpegs)
    assert gpu.nvjpeg.single_images == gpu.nvjpeg.batched_images == 0
    assert "nvJPEG does not load" in decoding(jpegs).explain()


@pytest.fixture
def driverless():
    device = Gpu.__new__(Gpu)
    device.id, device.capability, device._functions = 0, (8, 0), {}
    return device


@without_gpu
@pytest.mark.parametrize(
    "use",
    [
        lambda device: Gpu(0),
        lambda device: device.selected().__enter__(),
        lambda device: device.new_stream().__enter__(),
        lambda device: device.record(1),
        lambda device: device.wait(1, SimpleNamespace(ptr=8)),
        lambda device: device.allocate(64),
        lambda device: device.allocate_pinned(64),
        lambda device: device.is_pinned(64),
        lambda device: device.copy(1, 64, 128, 8),
        lambda device: device.load(kernels._tabulate),
    ],
)
def test_cupy_takes_our_calls_as_far_as_the_missing_driver(driverless, use):
    # A malformed call would raise TypeError or AttributeError instead.
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError):
        use(driverless)


def test_real_cupy_views_keep_their_owner_and_pack_correctly(driverless):
    import weakref

    owner = Gpu.__new__(Gpu)
    alive, view = weakref.ref(owner), driverless.array(4096, 256, owner)[64:].view(np.float32).reshape(4, 12)[1]
    del owner
    assert alive() is not None
    kernel = gpu_kernel(np.uint32, np.uint32, np.uint32)(lambda sample, y, x, *arrays: None)
    assert list(kernel.pack([view[:0], view, view])[7:14]) == [0, 0, 12, 4, 4096 + 64 + 48, 12, 4]
    del view
    assert alive() is None


@without_gpu
def test_asking_for_a_missing_gpu_names_what_is_missing_and_auto(jpegs):  # noqa: F811
    with pytest.raises(DeviceError, match=r'CUDA does not start.*device="auto"'):
        decoding(jpegs)
    assert "no GPU" in decoding(jpegs, "auto").explain()
