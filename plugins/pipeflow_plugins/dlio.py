"""pipeflow as a data loader of the DLIO benchmark."""

from collections.abc import Iterator
from typing import Any

from dlio_benchmark.common.enumerations import DataLoaderType, DatasetType, Shuffle  # type: ignore[import-not-found]
from dlio_benchmark.data_loader.base_data_loader import BaseDataLoader  # type: ignore[import-not-found]

from pipeflow_operators.storage import join
from pipeflow_plugins.iobench.ranks import Ranks
from pipeflow_plugins.iobench.reading import Reading, Split
from pipeflow_plugins.iobench.settings import IMAGES


class DataLoader(BaseDataLoader):  # type: ignore[misc]
    """Reads and decodes DLIO's files, and yields the samples as tensors of the workload's framework.

    Choose it with `++workload.reader.data_loader_classname=pipeflow.plugin.dlio.DataLoader` and
    `++workload.reader.data_loader_sampler=index`.
    """

    def __init__(self, format_type: Any, dataset_type: Any, epoch_number: int) -> None:
        super().__init__(format_type, dataset_type, epoch_number, DataLoaderType.CUSTOM)
        self._epoch = 0  # DLIO does not advance `epoch_number`

    def read(self) -> None:
        """DLIO calls this once, before the first epoch."""
        config, format = self._args, str(self.format_type)
        if config.preprocess_time or config.preprocess_time_stdev:
            raise ValueError("pipeflow's loader does not emulate workload.reader.preprocess_time; set it to 0")
        training = self.dataset_type is DatasetType.TRAIN
        paths = config.file_list_train if training else config.file_list_eval
        copies = config.num_samples_per_file if format in IMAGES else 1  # DLIO reads an image once for each
        folder = join(config.storage_root, config.data_folder)
        self._reading = Reading(
            split=Split.of(folder, str(self.dataset_type), format, paths * copies),
            ranks=Ranks(config.my_rank, config.comm_size),
            batch_size=self.batch_size,
            threads=config.read_threads,
            prefetch=max(2, config.prefetch_size),
            framework=str(config.framework),
            shuffle=config.sample_shuffle is not Shuffle.OFF or config.file_shuffle is not Shuffle.OFF,
            seed=config.seed,
            last_batch="drop" if training else "partial",  # a validation set may be smaller than a step
            least_samples=self.num_samples,  # DLIO works out its steps from this
        )
        self._loader = self._reading.loader(0)

    def next(self) -> Iterator[Any]:
        """One epoch's batches. DLIO leaves it after the last whole step."""
        for outputs in self._loader:
            yield outputs[0] if len(outputs) == 1 else outputs

    def finalize(self) -> None:
        """DLIO calls this after each epoch, while its clock is stopped."""
        self._epoch += 1
        self._loader = self._reading.renewed(self._loader, self._epoch if self._args.seed_change_epoch else 0)
