"""The data module."""

import operator
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

from pipeflow import Pipeline, fn, pipeline_def
from pipeflow.custom import log
from pipeflow.pipeline import runner_of
from pipeflow.samplers import BlockShuffle
from pipeflow_operators.storage import Paths
from pipeflow_plugins.lightning import ClosingDataModule
from pipeflow_plugins.parquet.chunks import Row, Transform
from pipeflow_plugins.parquet.executor import ChunkExecutor
from pipeflow_plugins.parquet.loader import CachingLoader, StepLoader
from pipeflow_plugins.parquet.order import BlocksInTurns

_CHUNK_ROWS, _TRANSFORMED_ROWS = 1 << 14, 1 << 9


class ParquetDataModule(ClosingDataModule):
    """Parquet rows as dicts of tensors. It takes the arguments of Horovod's `PetastormDataModule`, old and new.

    Each rank has an endless stream of full batches, and an epoch is its next `steps_per_epoch_train`.

    Args:
        train_dir, val_dir: Folders, files or patterns, as paths or URLs.
        num_train_epochs: A hint. The cache replays for as long as the `Trainer` asks.
        has_val: False opens no validation data.
        shuffle_size: Above 0, each pass is a permutation of all training rows.
        num_reader_epochs: Only with `inmemory_cache_all`: it holds at most this many passes, in whole batches.
        reader_pool_type: Where the transform runs: "process", "thread", or "dummy" for the training thread.
        reader_worker_count: The threads that read and decode, and the transform's workers.
        transform_spec: A function from one row's dict to another.
        inmemory_cache_all: Read and transform one epoch's rows once, and replay those.
        cur_shard, shard_count: By default the `Trainer`'s rank and ranks.
        schema_fields: Column names, or regular expressions that match whole names.
        storage_options: For the URLs' file system, as in fsspec.
        steps_per_epoch_train, steps_per_epoch_val: The loaders' lengths. None is enough for one pass.
        verbose, debug_data_loader: Log what is opened and closed; log the pipelines' stages.
        train_async_data_loader_queue_size, val_async_data_loader_queue_size: About how many batches are made in
            advance, or as a float that share of an epoch. By default, a few chunks of at most 4 MiB.
        shuffle, transformation: Later names for `shuffle_size > 0` and `transform_spec`.
        transformation_edit_fields: A hint. Names, types and shapes are those that the transform returns.
        transformation_removed_fields: Columns to leave out, after the transform.
        seed: Keys the shuffle. It must be the same on all ranks.
        on_error: "replace" warns of a row that cannot be read, and puts another in its place.
        reader_options: More keywords for `fn.readers.parquet`. A `sampler` is for training only.
    """

    def __init__(
        self,
        train_dir: Paths,
        val_dir: Paths | None = None,
        num_train_epochs: int = 1,
        has_val: bool = True,
        train_batch_size: int = 32,
        val_batch_size: int = 32,
        shuffle_size: int = 1000,
        num_reader_epochs: int | None = None,
        reader_pool_type: Literal["process", "thread", "dummy"] = "process",
        reader_worker_count: int = 2,
        transform_spec: Callable[[Row], Row] | None = None,
        inmemory_cache_all: bool = False,
        cur_shard: int | None = None,
        shard_count: int | None = None,
        schema_fields: Sequence[Any] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        steps_per_epoch_train: int | None = 1,
        steps_per_epoch_val: int | None = 1,
        verbose: bool = True,
        debug_data_loader: bool = False,
        train_async_data_loader_queue_size: float | None = None,
        val_async_data_loader_queue_size: float | None = None,
        *,
        shuffle: bool | None = None,
        transformation: Callable[[Row], Row] | None = None,
        transformation_edit_fields: Sequence[Any] | None = None,
        transformation_removed_fields: Sequence[str] | None = None,
        seed: int | None = None,
        on_error: Literal["raise", "replace"] = "raise",
        reader_options: Mapping[str, Any] | None = None,
        **unknown: Any,
    ) -> None:
        # Scripts and subclasses use the arguments as attributes, and may change them until `setup`.
        arguments = {name: value for name, value in locals().items() if name not in ("self", "unknown", "__class__")}
        super().__init__()
        for name, value in arguments.items():
            setattr(self, name, value)
        if unknown:  # Horovod's estimator passes the same keywords to every kind of module
            warnings.warn(f"ParquetDataModule has no use for {', '.join(unknown)}", stacklevel=2)
        self._check()

    def setup(self, stage: str | None = None) -> None:
        if stage in ("fit", None):
            self.train_dataloader()
        if stage in ("fit", "validate", None):
            self.val_dataloader()

    def train_dataloader(self) -> StepLoader:
        return self._loader("train")

    def val_dataloader(self) -> StepLoader | list[StepLoader] | None:
        if self.has_val:
            return self._loader("val")
        return None if self.trainer is None else []  # Lightning 2 refuses None

    def state_dict(self) -> dict[str, Any]:
        return {stage: loader.state_dict() for stage, loader in self.loaders.items()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        # Lightning itself restores only the training loader, and not from the end of an epoch.
        if "train" in self.loaders:  # validating a checkpoint starts at the first row
            for stage in self.loaders.keys() & state_dict.keys():
                self.loaders[stage].load_state_dict(state_dict[stage])

    def teardown(self, stage: str | None = None) -> None:
        if self.verbose and self.loaders:
            log.info(f"closing {' and '.join(self.loaders)}")
        super().teardown(stage)

    def _check(self) -> None:
        for name in ("train_batch_size", "val_batch_size", "reader_worker_count"):
            _check_count(name, getattr(self, name))
        for name in ("steps_per_epoch_train", "steps_per_epoch_val", "num_reader_epochs", "shard_count"):
            _check_count(name, 1 if getattr(self, name) is None else getattr(self, name))
        for name, choices in (("reader_pool_type", ("process", "thread", "dummy")), ("on_error", ("raise", "replace"))):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}, not {getattr(self, name)!r}")
        for name in ("train_async_data_loader_queue_size", "val_async_data_loader_queue_size"):
            if not ((size := getattr(self, name)) is None or (isinstance(size, int | float) and size >= 0)):
                raise ValueError(f"{name} must be a number of batches or a share of an epoch, not {size!r}")
        if self.num_reader_epochs is not None and not self.inmemory_cache_all:
            raise ValueError("num_reader_epochs must be None without inmemory_cache_all: the stream is endless")
        if self.has_val and self.val_dir is None:
            raise ValueError("give val_dir, or has_val=False")
        if self.transform_spec and self.transformation:
            raise ValueError("give transform_spec or transformation, not both")
        if (function := self._function) and not callable(function):
            raise TypeError(f"the transform must be a function of a row, not a {type(function).__name__}")
        if self.cur_shard is None and self.shard_count not in (None, 1):
            raise ValueError("give cur_shard with shard_count")
        if not 0 <= (self.cur_shard or 0) < (self.shard_count or 1):
            raise ValueError(f"cur_shard must be from 0 to shard_count - 1, not {self.cur_shard} of {self.shard_count}")

    def _loader(self, stage: str) -> StepLoader:
        if stage not in self.loaders:
            self._check()
            pipe = self._pipeline(stage)
            try:
                self.loaders[stage] = self._open(stage, pipe)
            except BaseException:
                pipe.close()
                raise
        loader: StepLoader = self.loaders[stage]
        return loader

    def _shuffles(self, stage: str) -> bool:
        return stage == "train" and bool(self.shuffle_size if self.shuffle is None else self.shuffle)

    @property
    def _function(self) -> Callable[[Row], Row] | None:
        function: Callable[[Row], Row] | None = self.transform_spec or self.transformation
        return function

    def _pipeline(self, stage: str) -> Pipeline:
        given = {"shard_id": self.cur_shard or 0, "num_shards": self.shard_count or 1}
        shard = self._shard() if self.cur_shard is None and self.shard_count is None else given
        options = {"decode_images": True, "storage_options": self.storage_options, **(self.reader_options or {})}
        sampler = options.pop("sampler", None)
        if type(sampler) is BlockShuffle:
            sampler = BlocksInTurns(sampler.block_size, sampler.window, shard.get("num_shards", 1))
        if stage == "train":
            options |= {"sampler": sampler, "seed": self.seed, "random_shuffle": self._shuffles(stage)}
        if isinstance(fields := self.schema_fields, list | tuple):
            fields = [getattr(field, "name", field) for field in fields]  # Petastorm's UnischemaField
        global_seed = os.environ.get("PL_GLOBAL_SEED")  # from `seed_everything`
        removed = () if self._function else self.transformation_removed_fields or ()

        def define() -> dict[str, Any]:
            columns = fn.readers.parquet(files=getattr(self, f"{stage}_dir"), columns=fields, **shard, **options)
            return {name: node for name, node in columns.items() if name not in removed}

        has_pool = self._function and self.reader_pool_type != "dummy"
        return pipeline_def(
            define,
            batch_size=getattr(self, f"{stage}_batch_size"),
            num_threads=self.reader_worker_count,
            prefetch_queue_depth=2 + (self.reader_worker_count if has_pool else 0),
            seed=int(global_seed) if global_seed else None,
            on_error=self.on_error,
        )()

    def _open(self, stage: str, pipe: Pipeline) -> StepLoader:
        sampler = pipe.program.sampler(pipe.batch_size, pipe.seed, "wrap")
        if sampler.ordering.deals or sampler.ordering.rounding:
            raise ValueError(f"{type(sampler.ordering).__name__} shapes epochs, which an endless stream lacks")
        self._start_executor(pipe)
        steps = operator.index(getattr(self, f"steps_per_epoch_{stage}") or sampler.steps)
        ahead = getattr(self, f"{stage}_async_data_loader_queue_size")
        ahead = int(ahead * steps) if isinstance(ahead, float) else ahead
        batches_in_chunk = None if ahead is None else max(1, ahead // (1 + pipe.prefetch_queue_depth))
        arguments = pipe, steps, batches_in_chunk, _TRANSFORMED_ROWS if self._function else _CHUNK_ROWS
        if self.verbose:
            log.info(
                f"{stage} has {sampler.length:,} rows; an epoch of shard {sampler.rank} of {sampler.ranks} "
                f"is {steps:,} batches of {sampler.batch_size}"
            )
        if self.debug_data_loader:
            for line in pipe.explain().splitlines():
                log.info(line)
        if not self.inmemory_cache_all:
            return StepLoader(*arguments)
        readable = -(-self.num_reader_epochs * sampler.length // sampler.span) if self.num_reader_epochs else steps
        return CachingLoader(*arguments, cached=min(steps, readable), shuffle=self._shuffles(stage))

    def _start_executor(self, pipe: Pipeline) -> None:
        reader: Any = next(iter(pipe.program.sources.values()))
        function, removed = self._function, set(self.transformation_removed_fields or ())
        codecs = {column.name: column.codec for column in reader.columns if function or column.name not in removed}
        strings = {name: codec for name, codec in codecs.items() if codec in ("text", "bytes")}
        if strings and not function:
            raise TypeError(
                f"the column {next(iter(strings))!r} holds strings, which a tensor cannot. "
                "Leave it out of schema_fields, or convert it in a transform"
            )
        transform = Transform(function, strings, removed) if function else None
        runner_of(pipe).executor_type = partial(ChunkExecutor, codecs, transform, self.reader_pool_type)
        runner_of(pipe).running_executor()  # now, so that its processes are ready for the first batch


def _check_count(name: str, value: Any) -> None:
    if not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
