"""DALI's iterators, for ported scripts. A framework's plugin adds the conversion."""

import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pipeflow import Batch, Loader, Pipeline, Tensor
from pipeflow.building.structure import map_leaves
from pipeflow.pipeline import runner_of
from pipeflow.sampling.sampler import Sampler, Step


class LastBatchPolicy(enum.Enum):
    """What becomes of an epoch's incomplete last batch: a loader's "pad", "drop" or "partial"."""

    FILL = 0
    DROP = 1
    PARTIAL = 2


_LAST_BATCH: dict[LastBatchPolicy, Literal["pad", "drop", "partial"]] = {
    LastBatchPolicy.FILL: "pad",
    LastBatchPolicy.DROP: "drop",
    LastBatchPolicy.PARTIAL: "partial",
}


class GenericIterator:
    """Yields a list with a dict of tensors for each pipeline. Each `for` loop is one epoch.

    Args:
        pipelines: One pipeline, or one per device.
        output_map: A name for each output.
        size: The samples in an epoch, over all `pipelines`, to be counted off the stream of `Pipeline.run`.
        reader_name: The reader whose exact epochs to follow. With neither, an epoch lasts until a source ends.
        auto_reset: Let `next()` go on to a new epoch after `StopIteration`, without `reset()`.
        fill_last_batch: The older form of `last_batch_policy`: FILL if true, else PARTIAL.
        dynamic_shape: A hint. Shapes may always change.
        last_batch_padded: With `size`: the source pads each epoch, so a last batch borrows nothing from the next.
        last_batch_policy: What becomes of an incomplete last batch.
        prepare_first_batch: Start loading now. Pass False if `feed_input` comes later.
    """

    loader_type: ClassVar[type[Loader]]
    convert: ClassVar["staticmethod[[Pipeline, Tensor], Any]"]

    def __init__(
        self,
        pipelines: Pipeline | Sequence[Pipeline],
        output_map: Sequence[str],
        size: int = -1,
        reader_name: str | None = None,
        auto_reset: bool | str | None = False,
        fill_last_batch: bool | None = None,
        dynamic_shape: bool | None = False,
        last_batch_padded: bool = False,
        last_batch_policy: LastBatchPolicy = LastBatchPolicy.FILL,
        prepare_first_batch: bool = True,
    ) -> None:
        self._pipes = list(pipelines) if isinstance(pipelines, Sequence) else [pipelines]
        self.output_map = list(output_map)
        _check_pipelines(self._pipes, self.output_map)
        if fill_last_batch is not None:
            last_batch_policy = LastBatchPolicy.FILL if fill_last_batch else LastBatchPolicy.PARTIAL
        if last_batch_policy not in _LAST_BATCH:
            raise ValueError(f"last_batch_policy must be a LastBatchPolicy, not {last_batch_policy!r}")
        if auto_reset not in (True, False, None, "yes", "no"):
            raise ValueError(f'auto_reset must be True, False, "yes" or "no", not {auto_reset!r}')
        self._size, self._last_batch = int(size), _LAST_BATCH[last_batch_policy]
        if not self._size:
            raise ValueError("size must not be 0")
        self.batch_size = self._pipes[0].batch_size
        self._auto_reset = auto_reset in (True, "yes")
        self.loaders: list[Loader] = []  # with `reader_name`: one per pipeline, for `info` and checkpoints
        self._count: Step | None = None  # with `size`: the next step
        if reader_name is not None:
            if self._size > 0 or last_batch_padded:
                raise ValueError("reader_name takes the place of size and last_batch_padded; give one or the other")
            self._follow(reader_name)
        elif self._size > 0:
            borrows = self._last_batch == "pad" and not last_batch_padded
            sampler = Sampler(self._size, self.batch_size, 0, len(self._pipes), "wrap" if borrows else "pad", 0, ())
            self._count = sampler.step(0)
        self._loops: list[Iterator[Any]] = []
        self._taken: list[Any] = []  # this step's outputs so far, which outlast a later pipeline's `SampleError`
        self._begun = self._ended = self._counted_out = False
        # What subclasses of DALI's iterators read. No batch is taken ahead, so there is never a `_first_batch`.
        self._counter, self._first_batch, self._num_gpus = 0, None, len(self._pipes)
        self._reader_name, self._output_categories = reader_name, self.output_map
        self._last_batch_policy, self._last_batch_padded = last_batch_policy, last_batch_padded
        if saved := getattr(runner_of(self._pipes[0]), "restored", None):
            self._resume(saved)
        if prepare_first_batch:
            self._prepare()

    def checkpoints(self) -> list[bytes]:
        """For each pipeline, the `checkpoint=` with which a new iterator carries on from here."""
        counted = self._count and [self._count.epoch, self._count.position]
        at_start = not self.loaders[0].state_dict()["position"] if self.loaders else self._ended or self._counted_out
        counter = 0 if at_start else self._counter
        return [pipe._checkpointed().checkpoint(counter=counter, counted=counted) for pipe in self._pipes]

    def _resume(self, saved: dict[str, Any]) -> None:
        self._counter = saved.get("counter", 0)
        if self._count and saved.get("counted"):
            self._count = self._count.sampler.step(*saved["counted"])

    def _prepare(self) -> None:
        for loader in self.loaders:
            loader.peek()
        for pipe in () if self.loaders else self._pipes:
            pipe.schedule_run()

    def _follow(self, reader_name: str) -> None:
        meta, *_ = (pipe.reader_meta(reader_name) for pipe in self._pipes)
        for pipe in self._pipes:
            with pipe.program.like_dali(reader_name):
                self.loaders.append(self.loader_type(pipe, self._last_batch))
        self._size_no_pad, self._shards_num = meta["epoch_size"], meta["number_of_shards"]
        if len({len(loader) for loader in self.loaders}) > 1:
            raise ValueError(f"the pipelines' epochs differ in steps: {[len(loader) for loader in self.loaders]}")
        if meta["pad_last_batch"] or self._last_batch == "drop":
            self._size = meta["epoch_size" if self._last_batch == "drop" else "epoch_size_padded"]
            self._size //= meta["number_of_shards"]
        else:
            self._size = len(self.loaders[0]) * self.batch_size  # a subclass's `len` may depend on this

    @property
    def size(self) -> int:
        """The samples in an epoch, as given or of one shard. Negative if unknown."""
        return self._size

    def __len__(self) -> int:
        if self.loaders:
            return len(self.loaders[0])
        if self._count is None:
            raise TypeError("an iterator without size or reader_name has no length")
        return replace(self._count.sampler, last_batch=self._last_batch).steps

    def __iter__(self) -> Self:
        self.reset()
        return self

    def reset(self) -> None:
        """Go on to a new epoch, unless nothing has been taken from this one."""
        if self._begun and not self._counted_out and self._count:
            self._count = self._count.sampler.step(0)
        if self._begun:
            self._counter = self._count.position % self._count.sampler.length if self._count else 0
        self._loops, self._taken = [], []
        self._begun = self._ended = self._counted_out = False

    def __next__(self) -> list[dict[str, Any]]:
        try:
            if self._ended or self._counted_out:
                raise StopIteration
            outputs = self._from_loaders() if self.loaders else self._from_streams()
        except StopIteration:
            self._ended = True
            if self._auto_reset:
                self.reset()
            raise
        self._counter += self.batch_size * (1 if self.loaders else len(self._pipes))
        return [self._named(output) for output in outputs]

    def next(self) -> Any:
        """The same as `next(iterator)`."""
        return self.__next__()

    def _from_loaders(self) -> list[Any]:
        self._loops = self._loops or [iter(loader) for loader in self.loaders]
        return self._one_each(lambda n: next(self._loops[n]))

    def _from_streams(self) -> list[Any]:
        fresh = not self._begun
        runs = self._one_each(lambda n: _run(self._pipes[n], restart=fresh))
        kept: list[int | None] = [None] * len(runs)
        if step := self._count:
            rows = [replace(step, sampler=replace(step.sampler, rank=n)).samples() for n in range(len(runs))]
            self._count = step.next
            self._counted_out = bool(step.next.samples().epochs[0] != rows[0].epochs[0])
            if self._last_batch == "drop" and not rows[-1].valid.all():
                raise StopIteration
            if self._last_batch == "partial":
                kept = [int(samples.valid.sum()) for samples in rows]
        return [self._converted(pipe, run, n) for pipe, run, n in zip(self._pipes, runs, kept, strict=True) if n != 0]

    def _one_each(self, take: Callable[[int], Any]) -> list[Any]:
        self._begun = True
        while len(self._taken) < len(self._pipes):
            self._taken.append(take(len(self._taken)))
        taken, self._taken = self._taken, []
        return taken

    def _converted(self, pipe: Pipeline, outputs: Any, kept: int | None) -> Any:
        def convert(batch: Batch) -> Any:
            if batch.is_dense_tensor():
                return self.convert(pipe, batch.as_tensor())[:kept]
            return [self.convert(pipe, sample) for sample in batch][:kept]

        return map_leaves(convert, outputs)

    def _named(self, outputs: Any) -> dict[str, Any]:
        if isinstance(outputs, dict):
            if outputs.keys() == set(self.output_map):
                return outputs
            outputs = tuple(outputs.values())
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        if len(outputs) != len(self.output_map):
            raise ValueError(f"the pipeline has {len(outputs)} output(s), but they are to be named {self.output_map}")
        return dict(zip(self.output_map, outputs, strict=True))


class ClassificationIterator(GenericIterator):
    """A `DALIGenericIterator` whose two outputs are named "data" and "label"."""

    def __init__(
        self,
        pipelines: Pipeline | Sequence[Pipeline],
        size: int = -1,
        reader_name: str | None = None,
        auto_reset: bool | str | None = False,
        fill_last_batch: bool | None = None,
        dynamic_shape: bool | None = False,
        last_batch_padded: bool = False,
        last_batch_policy: LastBatchPolicy = LastBatchPolicy.FILL,
        prepare_first_batch: bool = True,
    ) -> None:
        ending = fill_last_batch, dynamic_shape, last_batch_padded, last_batch_policy
        super().__init__(pipelines, ["data", "label"], size, reader_name, auto_reset, *ending, prepare_first_batch)


def check_target(source: Any, target: Any) -> None:
    """`feed_ndarray` neither broadcasts nor casts."""
    if (tuple(source.shape), source.dtype) != (tuple(target.shape), target.dtype):
        raise ValueError(
            f"the data is {source.dtype} {tuple(source.shape)}, but the target is {target.dtype} {tuple(target.shape)}"
        )


def _run(pipe: Pipeline, *, restart: bool) -> Any:
    """With `restart`, a source that has ended starts again."""
    try:
        return pipe.run()
    except StopIteration:
        if not restart:
            raise
    pipe.reset()
    return pipe.run()


def _check_pipelines(pipes: list[Any], names: list[Any]) -> None:
    if not pipes or not all(isinstance(pipe, Pipeline) for pipe in pipes):
        raise TypeError(f"pipelines must be a Pipeline or a list of them, not {pipes!r}")
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ValueError(f"output_map must be distinct names, not {names!r}")
    if len({pipe.batch_size for pipe in pipes}) > 1:
        raise ValueError(f"the pipelines differ in batch size: {[pipe.batch_size for pipe in pipes]}")
