"""A Lightning data module that builds each rank's pipelines."""

from collections.abc import Callable
from typing import Any, Literal

from pipeflow import GraphError, Pipeline
from pipeflow.errors import import_extra
from pipeflow_plugins.pytorch import Loader

lightning = import_extra("lightning.pytorch", extra="lightning")

Define = Callable[..., Pipeline]


class ClosingDataModule(lightning.LightningDataModule):  # type: ignore[name-defined, misc]
    """Knows its rank's shard, and closes its loaders however a stage ends."""

    def __init__(self) -> None:
        super().__init__()
        self.loaders: dict[str, Any] = {}  # the open ones, by stage

    def teardown(self, stage: str | None = None) -> None:
        while self.loaders:
            self.loaders.popitem()[1].close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown()

    def _shard(self) -> dict[str, int]:
        """A reader's keywords, if there are several ranks."""
        # Not the global rank: with model parallelism, several ranks read the same shard.
        shard = self.trainer and getattr(self.trainer.strategy, "distributed_sampler_kwargs", None)
        if not shard or shard["num_replicas"] == 1:
            return {}
        return {"shard_id": shard["rank"], "num_shards": shard["num_replicas"]}


class DataModule(ClosingDataModule):
    """Builds a pipeline for each stage in each rank's own process, and closes it when the stage ends.

    A stage's function returns a `Pipeline`, as `functools.partial(recipes.training, root, batch_size=64)` does. With
    several ranks it is given `shard_id` and `num_shards`, and on a GPU `device_id`.

    Args:
        train, val, test, predict: The stages' functions.
        last_batch: For training. The other stages see every sample once.
        pin_memory: As in the PyTorch `Loader`.
    """

    def __init__(
        self,
        train: Define | None = None,
        val: Define | None = None,
        test: Define | None = None,
        predict: Define | None = None,
        *,
        last_batch: Literal["partial", "drop", "pad"] = "partial",
        pin_memory: bool = False,
    ) -> None:
        super().__init__()
        self._defines = {"train": train, "val": val, "test": test, "predict": predict}
        for stage, define in self._defines.items():
            if not (define is None or callable(define)):
                raise TypeError(f"{stage} must be a function that returns a Pipeline, not a {type(define).__name__}")
        self._last_batch, self._pin_memory = last_batch, pin_memory

    def train_dataloader(self) -> Loader:
        return self._loader("train")

    def val_dataloader(self) -> Loader | list[Loader]:
        return self._loader("val") if self._defines["val"] else []

    def test_dataloader(self) -> Loader:
        return self._loader("test")

    def predict_dataloader(self) -> Loader:
        return self._loader("predict")

    def _loader(self, stage: str) -> Loader:
        if (define := self._defines[stage]) is None:
            raise ValueError(f"this DataModule has no {stage} pipeline")
        if stage not in self.loaders:
            placement, device = self._shard(), self.trainer and self.trainer.strategy.root_device
            pipe = define(**placement, **({"device_id": device.index} if device and device.type == "cuda" else {}))
            shards = placement.get("num_shards")
            if shards and any(options.num_shards != shards for options in pipe.program.options.values()):
                raise GraphError(f"the {stage} pipeline must pass shard_id and num_shards on to its readers")
            last_batch = self._last_batch if stage == "train" else "partial"
            self.loaders[stage] = Loader(pipe, last_batch, pin_memory=self._pin_memory)
        loader: Loader = self.loaders[stage]
        return loader
