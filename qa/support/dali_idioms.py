"""Ways in which DALI's scripts are written. Each runs under either library, and gives the value that it states."""

import functools
import importlib
from operator import attrgetter
from pathlib import Path

import numpy as np

IDIOMS = {}
IMAGE = np.arange(12, dtype=np.uint8).reshape(3, 4, 1)
SETTINGS = {"batch_size": 2, "num_threads": 1, "device_id": None, "seed": 1}
MOSAIC = np.uint8([[95, 130, 194, 217], [15, 163, 33, 215], [248, 189, 16, 69], [205, 78, 169, 61]])


class Library:
    def __init__(self, name):
        self.name = name
        self.fn, self.ops, self.types = self["fn"], self["ops"], self["types"]
        self.Pipeline = self["pipeline"].Pipeline

    def __getitem__(self, module):
        return importlib.import_module(f"{self.name}.{module}")

    def pipe(self, graph, **settings):
        return self["pipeline"].pipeline_def(graph, **SETTINGS | settings)()

    def first(self, graph):
        return firsts(self.pipe(graph))

    def image(self, array=IMAGE):
        return self.types.Constant(array, layout="HWC")

    def labels(self, length=5, **options):
        return self.fn.readers.file(files=[__file__] * length, labels=list(range(length)), **options)[1]


def firsts(pipe):
    """Each output's first sample."""
    return [batch.at(0).squeeze().tolist() for batch in pipe.run()]


def stream(pipe, steps):
    return [label for _ in range(steps) for label in pipe.run()[0].as_array().ravel().tolist()]


def gives(expected):
    return lambda idiom: IDIOMS.setdefault(idiom.__name__, (idiom, expected))


@gives([np.moveaxis(IMAGE, 2, 0).shape, IMAGE[:, ::-1, 0].tolist()])
def none_is_the_default(lib):
    def graph():
        normalised = lib.fn.crop_mirror_normalize(lib.image(), output_layout=None, mean=None, dtype=None)
        return normalised, lib.fn.flip(lib.image(), horizontal=None, vertical=None, name=None, device=None)

    normalised, flipped = lib.pipe(graph).run()
    return [normalised.at(0).shape, flipped.at(0)[..., 0].tolist()]


@gives([(257, 11), (3,), (4, 3, 1)])
def whole_floats_and_constants_for_integers(lib):
    def graph():
        windows = {"window_length": 0.02 * 16000, "window_step": 0.01 * 16000, "nfft": 512.0}
        one_hot = lib.fn.one_hot(np.int32(1), num_classes=lib.types.Constant(3))
        turned = lib.fn.transpose(lib.image(), perm=[1.0, 0.0, 2.0])
        return lib.fn.spectrogram(np.ones(1600, np.float32), **windows), one_hot, turned

    return [batch.at(0).shape for batch in lib.pipe(graph).run()]


@gives([[1, 2], [2, 3], 0, 0, 3, 2])
def lists_of_inputs(lib):
    def graph():
        row = lib.types.Constant(np.float32([0, 1, 2, 3]))
        begins, lengths = lib.fn.nonsilent_region([row[1:], row[2:]], window_length=1)
        return *lib.fn.slice([row, row + 1], 1, 2, axes=[0]), *begins, *lengths

    return lib.first(graph)


@gives([True, False])
def a_list_of_inputs_shares_its_draws(lib):
    def graph():
        image = lib.image(np.arange(256, dtype=np.uint8).reshape(16, 16, 1))
        return *lib.fn.random_resized_crop([image, image], size=4), lib.fn.random_resized_crop(image, size=4)

    a, b, c = lib.first(graph)
    return [a == b, a == c]


@gives(2)
def a_random_node_made_before_the_pipeline(lib):
    lib.Pipeline(**SETTINGS).set_outputs(lib.labels())  # so that the next node is the first of its kind
    before = lib.fn.random.uniform()
    return len(set(lib.first(lambda: (before, lib.fn.random.uniform()))))


@gives([[1, 255], [1, 65535], [1, 44], [4], [700_000] * 3])
def fill_values_wrap_and_older_spellings(lib):
    def graph():
        fills = [(np.uint8, -1), (np.uint16, -1), (np.int8, 300)]
        padded = [lib.fn.pad(np.ones(1, dtype), shape=2, fill_value=value) for dtype, value in fills]
        blurred = lib.fn.gaussian_blur(np.full(3, 700_000, np.int32), sigma=1)
        return *padded, lib.fn.shapes(np.ones(4, np.uint8), type=lib.types.INT32), blurred

    return [batch.at(0).tolist() for batch in lib.pipe(graph).run()]


@gives([IMAGE[:, ::-1, 0].tolist(), (IMAGE[:, ::-1, 0] + 1).tolist()])
def a_source_outside_any_pipeline(lib):
    pipe = lib.Pipeline(**SETTINGS)
    pair = lib.fn.external_source(lambda: [[IMAGE] * 2, [IMAGE + 1] * 2], 2, layout="HWC")
    pipe.set_outputs(*lib.fn.flip(pair))
    return firsts(pipe)


@gives([[0, 1, 2, 3]] * 3)
def sources_outside_any_pipeline_lose_nothing(lib):
    def through(source, **options):
        data = lib.fn.external_source(source, **options)
        begins, _ = lib.fn.nonsilent_region([data, data], window_length=1)  # pipeflow must know its type for this
        pipe = lib.Pipeline(**SETTINGS)
        pipe.set_outputs(data, *begins)
        return stream(pipe, 2)

    values = np.arange(40, dtype=np.float32).reshape(20, 2, 1)
    declared = {"dtype": lib.types.FLOAT, "ndim": 1}
    return [through(iter(values)), through(iter(values.reshape(40, 1)), batch=False), through(values, **declared)]


@gives([[[1.5, 1.0]]] * 2)
def a_fed_source_outside_any_pipeline(lib):
    def fed(by_name):
        pipe = lib.Pipeline(**SETTINGS, prefetch_queue_depth=1)
        data = lib.fn.external_source(name="data")
        pipe.set_outputs(lib["math"].max(lib.fn.flip(data), 1.0))
        pipe.build()
        pipe.feed_input("data" if by_name else data, np.float32([0.5, 1.5] * 2).reshape(2, 1, 2, 1), layout="HWC")
        return firsts(pipe)

    return [fed(True), fed(False)]


@gives([[14, 14]])
def a_source_is_not_called_at_definition(lib):
    state = {}

    def graph():
        images = lib.fn.external_source(lambda: [np.full((2, 4, 1), state["value"], np.uint8)] * 2, layout="HWC")
        return lib.fn.resize(lib.fn.flip(images, horizontal=lib.fn.random.coin_flip()), size=(1, 2)).cpu() * 2

    pipe = lib.pipe(graph)
    state["value"] = 7
    pipe.start_py_workers()
    pipe.build()
    return firsts(pipe)


@gives([True, [0, 1], [2, 3], False])
def an_iterator_of_ones_own(lib):
    pipe = lib.pipe(lambda: lib.labels())
    pipe.build()
    seen = [pipe.empty()]
    for _ in range(2):
        pipe._prefetch()
        seen.append(pipe.share_outputs()[0].as_array().ravel().tolist())
        pipe.release_outputs()
        pipe.schedule_run()
    return [*seen, pipe.empty()]


@gives([["cat"], 2, 1, False, 1, "cpu", [(IMAGE[:, ::-1, 0] + 1).tolist()]])
def subclasses_of_the_pipeline_and_of_operators(lib):
    class Brighter(lib.ops.Flip):
        def __init__(self, amount):
            self.amount = amount
            super().__init__(horizontal=1)

        def __call__(self, images):
            return super().__call__(images) + self.amount

    class Own(lib.Pipeline):
        def __init__(self):
            super().__init__(**SETTINGS, exec_async=False)
            self.class_names, self.flip = ["cat"], Brighter(1)

        def define_graph(self):
            return self.flip(lib.image())

    pipe = Own()
    pipe.build()
    settings = attrgetter("class_names", "_max_batch_size", "_seed", "exec_async", "num_outputs", "flip.device")
    return [*settings(pipe), firsts(pipe)]


@gives([(-IMAGE[::-1, ::-1, 0].astype(int)).tolist()])
def compose(lib):
    steps = [lib.ops.Flip(vertical=1), lib.ops.Cast(dtype=lib.types.INT32), lib.ops.PythonFunction(np.negative)]
    return lib.first(lambda: lib.ops.Compose(steps)(lib.image()))


@gives([True] * 7)
def modules(lib):
    pipe = lib["pipeline.experimental"].pipeline_def(lambda: lib.labels())(**SETTINGS, debug=False)
    (batch,), backend = pipe.run(), lib["backend"]
    return [
        isinstance(batch, backend.TensorListCPU) and not isinstance(batch, lib["backend_impl"].TensorListGPU),
        isinstance(batch[0], lib["tensors"].TensorCPU) and not isinstance(batch, backend.TensorCPU),
        isinstance(lib.fn.random.uniform(), lib["data_node"].DataNode),
        callable(lib["fn.experimental"].resize) and callable(lib["fn.experimental.decoders"].image),
        lib["ops.readers"].File is lib.ops.readers.File,
        isinstance(lib.ops.random.Uniform(), lib["ops.random"].Uniform),
        issubclass(lib["plugin.pytorch"].DALIGenericIterator, lib["plugin.base_iterator"]._DaliBaseIterator),
    ]


@gives(["HWC", [(3, 4, 1), (1, 4, 1)]])
def feeding_a_tensor_list(lib):
    tensors = [lib["tensors"].TensorCPU(array, "HWC") for array in (IMAGE, IMAGE[:1])]
    pipe = lib.pipe(lambda: lib.fn.external_source(name="x"), prefetch_queue_depth=1)
    pipe.feed_input("x", lib["tensors"].TensorListCPU(tensors))
    (batch,) = pipe.run()
    return [batch.layout(), batch.shape()]


@gives([0])
def pushing_the_current_pipeline(lib):
    lib.Pipeline.push_current(pipe := lib.Pipeline(**SETTINGS))
    lib.Pipeline.current().set_outputs(lib.labels())
    lib.Pipeline.pop_current()
    return firsts(pipe)


@gives([True, True, True])
def a_pipelines_checkpoint(lib):
    def graph():
        counted = lib.fn.external_source(lambda info: np.int32(info.idx_in_epoch), batch=False)
        return lib.labels(random_shuffle=True, shard_id=1, num_shards=2) + lib.fn.random.uniform() + 10 * counted

    pipe, same = lib.pipe(graph, enable_checkpointing=True), []
    for _ in range(2):
        again = lib.pipe(graph, enable_checkpointing=True, checkpoint=pipe.checkpoint())
        same.append(stream(again, 4) == stream(pipe, 4))
    return [*same, again.is_restored_from_checkpoint]


@gives([[([2, 3], 4), ([4, 4], 6)], [([0, 1], 2), ([2, 3], 4), ([4, 4], 6)]] * 2)
def an_iterators_checkpoints_and_counter(lib):
    def epochs(**length):
        def make(**saved):
            pipe = lib.pipe(lambda: lib.labels(name="r", pad_last_batch=True), enable_checkpointing=True, **saved)
            return lib["plugin.pytorch"].DALIGenericIterator(pipe, ["x"], auto_reset=True, **length)

        next(first := make())
        again = make(checkpoint=first.checkpoints()[0])
        return [[(step[0]["x"].ravel().tolist(), again._counter) for step in again] for _ in range(2)]

    return epochs(reader_name="r") + epochs(size=5, last_batch_padded=True)


@gives([[0, 1, 2, 0, 1, 2], [0, 1, 0, 1, 0, 1]])
def readers_of_different_lengths(lib):
    return [stream(lib.pipe(lambda n=n: (lib.labels(3), lib.labels(2))[::n]), 3) for n in (1, -1)]


@gives([[1, 2, 3]] * 2)
def functions_of_capsules(lib):
    import torch

    def add_one(capsule):
        return torch.utils.dlpack.to_dlpack(torch.utils.dlpack.from_dlpack(capsule) + 1)

    def graph():
        batched = lib.ops.DLTensorPythonFunction(lambda batch: [*map(add_one, batch)])
        data = lib.types.Constant(np.int32([0, 1, 2]))
        return lib.fn.dl_tensor_python_function(data, function=add_one, batch_processing=False), batched(data)

    return lib.first(graph)


@gives([[2, 4], [1, 2, 1, 2]])
def numba_functions(lib):
    def double(out, values):
        out[:] = 2 * values

    def twice_as_long(outs, ins):
        for sample in range(len(ins[0])):
            outs[0][sample][0] = 2 * ins[0][sample][0]

    def repeat(outs, batch):
        for sample in range(len(batch)):
            for n in range(len(outs[sample])):
                outs[sample][n] = batch[sample][n % 2]

    def graph():
        kinds = {"in_types": [lib.types.INT32], "out_types": [lib.types.INT32], "ins_ndim": [1], "outs_ndim": [1]}
        call = functools.partial(lib["plugin.numba.fn.experimental"].numba_function, np.int32([1, 2]), **kinds)
        return call(run_fn=double), call(run_fn=repeat, setup_fn=twice_as_long, batch_processing=True)

    return lib.first(graph)


@gives([IMAGE[..., 0].tolist()] * 2)
def dump_image(lib):
    from PIL import Image

    passed = lib.first(lambda: lib.fn.dump_image(lib.image(), suffix="seen"))
    return [*passed, np.asarray(Image.open(Path("1-seen-0.ppm"))).tolist()]


@gives(
    [[[138, 92, 163], [105, 33, 189]], [[138, 24, 163], [105, 33, 189]], [114, 72], [[160, 163, 24], [151, 147, 33]]]
)
def debayer(lib):
    def graph():
        mosaic, kinds = lib.types.Constant(MOSAIC, layout="HW"), ("bilinear_ocv", "edgeaware_ocv", "gray_ocv")
        each = [lib.fn.debayer(mosaic, blue_position=[0, 0], algorithm=kind) for kind in kinds]
        return *each, lib.fn.experimental.debayer(mosaic, blue_position=[0, 1])

    return [rows[1][1:3] for rows in lib.first(graph)]
