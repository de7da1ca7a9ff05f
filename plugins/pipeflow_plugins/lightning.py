"""A Lightning data module that builds each rank's pipelines."""

from collections.abc import Callable
from typing import Any, Literal

from pipeflow import GraphError, Pipeline
from pipeflow.errors import import_extra
from pipeflow_plugins.pytorch import Loader

lightning = import_extra("lightning.pytorch", extra="lightning")

Define = Callable[..., Pipeline]


class DataModule(lightning.LightningDataModule):  # type: ignore[name-defined, misc]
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
        self.loaders: dict[str, Loader] = {}  # the open ones, by stage

    def train_dataloader(self) -> Loader:
        return self._loader("train")

    def val_dataloader(self) -> Loader | list[Loader]:
        return self._loader("val") if self._defines["val"] else []

    def test_dataloader(self) -> Loader:
        return self._loader("test")

    def predict_dataloader(self) -> Loader:
        return self._loader("predict")

    def teardown(self, stage: str | None = None) -> None:
        while self.loaders:
            self.loaders.popitem()[1].close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown()

    def _loader(self, stage: str) -> Loader:
        if (define := self._defines[stage]) is None:
            raise ValueError(f"this DataModule has no {stage} pipeline")
        if stage not in self.loaders:
            pipe = define(**(placement := self._placement()))
            shards = placement.get("num_shards")
            if shards and any(source.num_shards != shards for source in pipe.program.sources.values()):
                raise GraphError(f"the {stage} pipeline must pass shard_id and num_shards on to its readers")
            last_batch = self._last_batch if stage == "train" else "partial"
            self.loaders[stage] = Loader(pipe, last_batch, pin_memory=self._pin_memory)
        return self.loaders[stage]

    def _placement(self) -> dict[str, Any]:
        if self.trainer is None:
            return {}
        strategy = self.trainer.strategy
        # Not the global rank: with model parallelism, several ranks read the same shard.
        shard = getattr(strategy, "distributed_sampler_kwargs", None) or {"num_replicas": 1}
        ranks = shard["num_replicas"]
        placement = {"shard_id": shard["rank"], "num_shards": ranks} if ranks > 1 else {}
        return placement | ({"device_id": strategy.root_device.index} if strategy.root_device.type == "cuda" else {})
