"""The pipeline as users run it."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar, overload

from pipeflow.building.definition import Definition
from pipeflow.building.runner import Runner
from pipeflow.building.settings import HINTS, MAX_SAMPLE_BYTES, Settings
from pipeflow.core.dtypes import DataType
from pipeflow.dali import modules
from pipeflow.dali.backend import layout_of
from pipeflow.dali.checkpoints import CheckpointedRunner
from pipeflow.dali.methods import DaliMethods
from pipeflow.errors import GraphError, SampleError, refuse_torch_arguments
from pipeflow.graph.conversion import do_not_convert as do_not_convert
from pipeflow.graph.node import DataNode, Node
from pipeflow.graph.registry import refuse_unknown
from pipeflow.graph.trace import calling
from pipeflow.inspection import reports
from pipeflow.inspection.profile import Profile
from pipeflow.runtime.delivery import OnError
from pipeflow.runtime.inputs import stream_handle
from pipeflow.runtime.program import Program
from pipeflow.tensors import Batch

if TYPE_CHECKING:
    from PIL import Image

T = TypeVar("T")


class _Setting(Generic[T]):
    """An attribute of a pipeline that is a field of its `Settings`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, pipe: Any, owner: type) -> T:
        value: T = self if pipe is None else getattr(pipe._settings, self._name)  # type: ignore[assignment]
        return value

    def __set__(self, pipe: Any, value: T) -> None:
        # A subclass may set one before it calls `Pipeline.__init__`.
        setattr(vars(pipe).setdefault("_settings", SimpleNamespace()), self._name, value)


class Pipeline(DaliMethods):
    """A graph of operators and the threads that run it.

    Define the graph with `@pipeline_def`, in a with-block that calls `set_outputs`, or by overriding `define_graph`.

    Args:
        batch_size: Samples per batch on this rank.
        num_threads: Worker threads. By default, this rank's share of the cores.
        device_id: The GPU for nodes that use one. By default, the current device.
        seed: Keys all random draws. By default a random one, which `pipe.seed` shows.
        prefetch_queue_depth: Batches in flight. With 0, each is made only when it is asked for.
        enable_conditionals: Let `if`, `and`, `or` and `not` on nodes decide sample by sample.
        on_error: What a bad sample does: "raise" a `SampleError`, or warn and "skip" or "replace" it.
        error_budget: How many samples this rank may skip or replace in an epoch. By default 100, or 1% of the data
            set if that is more.
        max_sample_bytes: The most that an operator may make of one sample, by default 4 GiB. A larger one is a bad
            sample, under `on_error`. None sets no limit.
        optimize: False runs every operator by itself. A fused resize may round a value the other way, by one level,
            and a later operator such as `equalize` may magnify that.
        py_num_workers: Processes for each source with `parallel=True`. By default `num_threads`; 0 starts none.
        output_dtype: The type that the outputs must have: one for all, or a list with None for any.
        output_ndim: Likewise their rank.
        output_layout: Likewise their layout.
        enable_checkpointing: Allow `checkpoint()`. A `Loader` has `state_dict()` without it.
        checkpoint: What `checkpoint()` gave, to carry on from.
    """

    batch_size = _Setting[int]()
    num_threads = _Setting[int]()
    device_id = _Setting[int | None]()
    seed = _Setting[int]()
    seeded = _Setting[bool]()
    prefetch_queue_depth = _Setting[int]()
    enable_conditionals = _Setting[bool]()
    on_error = _Setting[OnError]()
    error_budget = _Setting[int | None]()
    max_sample_bytes = _Setting[int | None]()
    optimize = _Setting[bool]()
    py_num_workers = _Setting[int]()

    def __init__(
        self,
        batch_size: int | None = None,
        num_threads: int | None = None,
        device_id: int | None = None,
        seed: int | None = None,
        exec_pipelined: bool = True,  # a hint, named here to keep DALI's positions
        prefetch_queue_depth: int | Mapping[str, int] = 2,
        *,
        enable_conditionals: bool = False,
        on_error: OnError = "raise",
        error_budget: int | None = None,
        max_sample_bytes: int | None = MAX_SAMPLE_BYTES,
        optimize: bool = True,
        py_num_workers: int | None = None,
        output_dtype: DataType | Sequence[DataType | None] | None = None,
        output_ndim: int | Sequence[int | None] | None = None,
        output_layout: str | Sequence[str | None] | None = None,
        enable_checkpointing: bool = False,
        checkpoint: bytes | str | None = None,
        **hints: Any,
    ) -> None:
        with calling("Pipeline"):
            refuse_torch_arguments(hints)
            refuse_unknown(hints, SETTINGS)
            expected = {"dtype": output_dtype, "ndim": output_ndim, "layout": output_layout}
            self._settings = Settings(
                *(batch_size, num_threads, device_id, seed, prefetch_queue_depth, enable_conditionals),
                *(on_error, error_budget, optimize, py_num_workers, expected, max_sample_bytes),
            )
        self.max_batch_size = self.batch_size
        self._definition = Definition(self._settings, self)
        self._hints = hints | {"exec_pipelined": exec_pipelined}
        checkpointed = enable_checkpointing or checkpoint is not None
        self._runner = CheckpointedRunner(self._definition, checkpoint) if checkpointed else Runner(self._definition)

    # Defining

    @classmethod
    def current(cls) -> Any:
        """The pipeline that is being defined, or None."""
        definition = Definition.current()
        return definition and definition.owner()

    def __enter__(self) -> Self:
        self._definition.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._definition.__exit__(kind, error, traceback)

    def define_graph(self) -> Any:
        """Override this to return the outputs: a node, a tuple or a dict."""
        raise GraphError("the pipeline has no outputs: call set_outputs, or override define_graph")

    def set_outputs(self, *outputs: Any) -> None:
        """Name the outputs: nodes, which may be nested in tuples, lists and dicts."""
        self._definition.set_outputs(*outputs)

    def keep(self, effect: Node) -> None:
        """Have a node run, though no output depends on it."""
        self._definition.keep(effect)

    def build(self) -> None:
        """List the data and compile the kernels. Anything that needs this calls it.

        If the graph has a source that is fed, this waits until its first batch shows its type.
        """
        with self._runner.turn, self._definition.building:
            self._definition.begin_tracing()
            if all(feed.seen for feed in self._definition.feeds):
                self._definition.build()

    @property
    def program(self) -> Program:
        """The built graph, for plugins. It is no part of the public API."""
        return self._runner.program

    # Running

    def run(self, **inputs: Any) -> Any:
        """The next batch of an endless stream: a tuple of `Batch`, or the nesting that the outputs were given in.

        Batches are full, except where a bad sample is left out. `on_error="replace"` keeps those full too.
        An external source may give shorter ones, and when it ends this raises `StopIteration` until `reset`.
        `inputs` are first fed to the sources that they name.
        """

        def feed() -> None:
            for name, data in inputs.items():
                self.feed_input(name, data)

        scheduled, self._scheduled = self._scheduled, 0
        batches = self._runner.run(feed if inputs else None)
        self._scheduled = max(scheduled, 1)
        outputs = self._definition.structure(batches)
        return (outputs,) if isinstance(outputs, Batch) else outputs

    def schedule_run(self) -> None:
        """Start on the batch that `share_outputs` will give, without waiting for it."""
        with self._runner.turn:
            self._runner.running_executor().start(self._runner.endless.step)
            self._scheduled += 1

    def share_outputs(self) -> Any:
        """The same as `run`."""
        scheduled, outputs = self._scheduled, Pipeline.run(self)
        self._scheduled = max(scheduled - 1, 0)
        return outputs

    outputs = share_outputs

    def release_outputs(self) -> None:
        """Does nothing: a batch is released when nothing refers to it any more."""

    def reset(self) -> None:
        """Start the external sources' next epoch, if one of them has ended. Readers go on by themselves."""
        self._runner.reset()

    def close(self) -> None:
        """Stop the threads and free the buffers. Batches already taken stay valid."""
        self._runner.close()

    # Feeding

    def feed_input(
        self,
        data_node: DataNode | str,
        data: Any,
        layout: str | None = None,
        cuda_stream: Any = None,
        use_copy_kernel: bool = False,
    ) -> None:
        """Queue one batch for an `fn.external_source` that has no `source`, given by its node or its name.

        `cuda_stream` is one that may still be writing `data`. `use_copy_kernel` is a hint.
        """
        with contextlib.nullcontext() if self._definition.program else self._definition.building:
            feed = self._definition.feed_of(data_node)
            layout = layout or (None if feed.seen or feed.layout or self._definition.program else layout_of(data))
            if self._definition.program and layout and layout != feed.spec.layout:
                raise GraphError(f"the pipeline is built, so the layout {layout!r} must be given to fn.external_source")
            feed.feed(data, layout or "", stream_handle(cuda_stream), self.batch_size)

    def iter_setup(self) -> None:
        """Override this to call `feed_input` for one batch, or to raise `StopIteration` at the end of an epoch."""

    # Inspecting

    def explain(self, format: Literal["text", "dot", "mermaid"] = "text") -> str:
        """The stages that the optimised graph runs, and where: as text, or drawn for Graphviz or Mermaid."""
        return reports.explain(self._runner, format)

    def profile(self, seconds: float | None = None) -> Profile:
        """Where the time has gone so far. With `seconds`, or before any use, it runs by itself at full speed instead.

        That leaves loaders where they are, but does use up the batches of external sources.
        """
        return reports.profile(self._runner, seconds)

    def sample(self, index: int, epoch: int = 0) -> Any:
        """Make sample `index` of the data set exactly as training does in an epoch, as NumPy arrays.

        It follows the seeds of the loader that last used the pipeline. Before any loader has run, it follows the order
        of `run()`. If operators mix samples, it makes the sample's whole batch. A sample that a sampler draws several
        times is given as at its first draw.
        """
        return reports.sample(self._runner, index, epoch)

    def preview(self, samples: int = 4, epoch: int = 0) -> "Image.Image":
        """A picture of an epoch's first samples, up to a batch, after each operator. A notebook shows it inline.

        It guesses what each value is, such as an image, a mask, boxes or a spectrogram, and uses up no data. A dash
        means that the sample took another branch or had failed.
        """
        return reports.preview(self._runner, samples, epoch)

    @property
    def failures(self) -> list[SampleError]:
        """Each skipped or replaced sample's latest error, the newest last. Its `count` says how often it failed.

        Beyond 10,000 samples, or `error_budget` if that is more, those that failed longest ago are forgotten.
        """
        return self._runner.log.failures

    @functools.cached_property  # which lets a subclass set its own
    def class_names(self) -> list[str]:
        """The names of the classes that a reader found, by label: its folders, or the words in a table."""
        for dataset in self.program.datasets.values():
            if dataset.class_names:
                return list(dataset.class_names)
        raise ValueError(
            "this pipeline has no class names. They come from the class folders of a reader's file_root, or from "
            "labels that are words; labels that are numbers are given as they are"
        )

    def reader_meta(self, name: str | None = None) -> dict[str, Any]:
        """A named reader's size and shard, or a dict of all readers'."""
        readers = self.program.reader_meta()
        if name is not None and name not in readers:
            raise KeyError(f"no reader is named {name!r}; the readers are {list(readers)}")
        return readers if name is None else readers[name]

    def epoch_size(self, name: str | None = None) -> Any:
        """A named reader's number of samples over all shards, or a dict of all readers'."""
        if name is not None:
            return self.reader_meta(name)["epoch_size_padded"]
        return {reader: meta["epoch_size_padded"] for reader, meta in self.reader_meta().items()}


SETTINGS = {*inspect.signature(Pipeline).parameters, *HINTS} - {"hints"}


def runner_of(pipe: Pipeline) -> Runner:
    """The engine behind a pipeline, for loaders and plugins. It is no part of the public API."""
    return pipe._runner


@overload
def pipeline_def(function: Callable[..., Any], /, **settings: Any) -> Callable[..., Pipeline]: ...
@overload
def pipeline_def(**settings: Any) -> Callable[[Callable[..., Any]], Callable[..., Pipeline]]: ...
def pipeline_def(function: Callable[..., Any] | None = None, /, **settings: Any) -> Any:
    """Turn a function that returns nodes into one that returns a `Pipeline`.

    Settings of `Pipeline` may be given here or in the call. One in the call that the function declares reaches both.
    """
    if function is None:
        return functools.partial(pipeline_def, **settings)
    parameters = inspect.signature(function).parameters
    open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    @functools.wraps(function)
    def create(*arguments: Any, **keywords: Any) -> Pipeline:
        own = {k: v for k, v in keywords.items() if k in parameters or (open_ended and k not in SETTINGS)}
        given = {k: v for k, v in keywords.items() if k in SETTINGS or k not in own}
        pipe = Pipeline(**(settings | given))
        pipe._definition.define(functools.partial(function, *arguments, **own))
        return pipe

    return create


def _experimental_pipeline_def(function: Any = None, /, *, debug: bool = False, **settings: Any) -> Any:
    if function is None:
        return functools.partial(_experimental_pipeline_def, debug=debug, **settings)
    create = pipeline_def(function, **settings)

    @functools.wraps(function)
    def create_unless_debugging(*arguments: Any, debug: bool = debug, **keywords: Any) -> Pipeline:
        if debug:
            raise GraphError("pipeflow has no debug mode. Look at the data with pipe.preview(), sample() or eager")
        return create(*arguments, **keywords)

    return create_unless_debugging


experimental = modules.add(f"{__name__}.experimental", pipeline_def=_experimental_pipeline_def)
modules.install()
