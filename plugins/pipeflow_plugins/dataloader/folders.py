"""torchvision's `ImageFolder` as a pipeline that reads, decodes and transforms without Python."""

import contextlib
import multiprocessing
import os
import pickle
import sys
import warnings
import zlib
from functools import partial
from typing import Any, NoReturn

import numpy as np

from pipeflow import Batch, BatchInfo, Pipeline, fn
from pipeflow.building.structure import flatten, map_leaves
from pipeflow.custom import derive_key
from pipeflow.pipeline import runner_of
from pipeflow.samplers import ClassBalanced
from pipeflow.sampling.sampler import Step
from pipeflow_plugins.dataloader.generators import Aside
from pipeflow_plugins.dataloader.memory import pinned, pinning_device
from pipeflow_plugins.dataloader.subsets import behaves_as, unwrapped
from pipeflow_plugins.handover import require_gpu
from pipeflow_plugins.pytorch import _to_torch, torch
from pipeflow_plugins.transforms.containers import flattened, name_of
from pipeflow_plugins.transforms.convert import nodes_of
from pipeflow_plugins.transforms.known import converter_of
from pipeflow_plugins.transforms.picture import Unknown
from pipeflow_plugins.transforms.python import Trial


class NotConverted(Exception):
    """The data set must run as Python. The message says why."""


class FolderBatches:
    """The batches of a `DataLoader` whose data set is converted."""

    any_keys = False

    def __init__(self, loader: Any, reader: dict[str, Any], **settings: Any) -> None:
        folder, selections = unwrapped(loader.dataset)
        _check(folder, loader)
        samples = folder.samples
        for indices in reversed(selections):
            samples = [samples[index] for index in indices]
        root = os.path.join(folder.root, "")  # names relative to it let a saved state outlive a move
        paths, self._targets = [os.fspath(path) for path, _ in samples], [target for _, target in samples]
        root = root if all(path.startswith(root) for path in paths) else ""
        self._folder, device = folder, torch.device(loader.device or "cpu")
        on_gpu = device.type == "cuda"
        self.pipe = Pipeline(
            num_threads=loader.num_workers or None,
            device_id=(torch.cuda.current_device() if device.index is None else device.index) if on_gpu else None,
            prefetch_queue_depth=max(2, loader.prefetch_factor or 0),
            **settings,
        )
        with self.pipe, Aside(0):  # Python steps are tried out
            names = [path[len(root) :] for path in paths]
            labels = _numbered(self._targets) if isinstance(loader.sampler, ClassBalanced) else None
            files, _ = fn.readers.file(file_root=root or None, files=names, labels=labels, **reader)
            images = fn.decoders.image(files, adjust_orientation=False, device="mixed" if on_gpu else "cpu")
            result, self.in_python = nodes_of(folder.transform, images, partial(_check_trial, loader))
            if any(node.spec.layout == "HWC" for node in flatten(result)[0]):
                _give_up("its transform gives no tensor")
            self.pipe.set_outputs([result])
        require_gpu(self.pipe, "PyTorch", torch.cuda.device_count)
        self._runner = runner_of(self.pipe)

    def batch(self, loader: Any, step: Step) -> tuple[Any, BatchInfo]:
        outputs, info = self._runner.fetch(step)
        batch = self._collated(loader, step, outputs, info)
        return batch if self.pipe.program.device else pinned(batch, pinning_device(loader)), info

    def _collated(self, loader: Any, step: Step, outputs: list[Batch], info: BatchInfo) -> Any:
        targets = [self._targets[index] for index in info.indices.tolist()]
        change, collate = self._folder.target_transform, loader.collate_fn
        usual = collate is torch.utils.data.default_collate
        seed = derive_key("collate", step.sampler.seed, step.epoch, step.position, step.sampler.rank)
        with contextlib.nullcontext() if usual and not change else Aside(seed):
            targets = list(map(change, targets)) if change else targets
            (views,) = self._runner.definition.structure(outputs)
            if usual and all(output.is_dense_tensor() for output in outputs):
                images = map_leaves(lambda output: _to_torch(self.pipe, output.as_tensor()), views)
                return [_with_lists(images), collate(tuple(targets))]
            rows = [map_leaves(lambda output, n=n: _to_torch(self.pipe, output[n]), views) for n in range(len(targets))]  # type: ignore[misc]
            return collate(list(zip(rows, targets, strict=True)))

    def rest(self, loader: Any) -> None:
        """A loop has ended. The next epoch's first batches are already being made."""


def marks_of(dataset: Any) -> Any:
    """What changes if a script changes anything that converting reads."""
    folder, selections = unwrapped(dataset)
    if (library := sys.modules.get("torchvision.datasets.folder")) and behaves_as(folder, library.DatasetFolder):
        samples = zlib.crc32(pickle.dumps([folder.samples, selections]))
        return folder.transform, _settings(folder.transform), folder.loader, samples
    return None


def _settings(value: Any) -> Any:
    """A step's `repr` leaves some out."""
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple | torch.nn.ModuleList):
        return list(map(_settings, value))
    return (type(value), _settings(vars(value))) if _is_known(value) else repr(value)


def _with_lists(value: Any) -> Any:
    """torch's collating makes lists of plain tuples."""
    if isinstance(value, dict):
        return {key: _with_lists(part) for key, part in value.items()}
    return getattr(value, "_make", list)(map(_with_lists, value)) if isinstance(value, list | tuple) else value


def _check(folder: Any, loader: Any) -> None:
    library = sys.modules.get("torchvision.datasets.folder")
    if library is None or not isinstance(folder, library.DatasetFolder):
        raise NotConverted("it is no ImageFolder")
    backend = sys.modules["torchvision"].get_image_backend()
    steps = [] if folder.transform is None else flattened(folder.transform)
    obstacles = {
        "the DataLoader has convert=False": not loader.convert,
        "it is empty": not len(loader.dataset),
        "its transform gives no tensor": not steps,
        "the DataLoader makes no batches": loader.batch_sampler is None,
    }
    if reason := next((reason for reason, applies in obstacles.items() if applies), None):
        raise NotConverted(reason)
    unexpected = {
        f"{type(folder).__name__} overrides how items are read": not behaves_as(folder, library.DatasetFolder),
        "it has a loader of its own": folder.loader not in (library.pil_loader, library.default_loader),
        f"torchvision's image backend is {backend}": backend != "PIL",
        f"no step of its transform is known: {', '.join(map(name_of, steps))}": not any(map(_is_known, steps)),
    }
    if reason := next((reason for reason, applies in unexpected.items() if applies), None):
        _give_up(reason)


def _check_trial(loader: Any, trial: Trial, is_last: bool) -> None:
    names = " + ".join(map(name_of, trial.function.steps))
    if trial.reads_metadata:
        _give_up(f"{names} reads the file's EXIF data or colour profile")
    if trial.draws and not (loader.num_workers or _can_fork()):  # the script need not be fit to be spawned
        _give_up(f"{names} draws random numbers, and no process can be forked to seed them in")
    if is_last:
        _check_result(trial.result, usual=loader.collate_fn is torch.utils.data.default_collate)


def _can_fork() -> bool:
    return multiprocessing.get_start_method() == "fork" and not multiprocessing.current_process().daemon


def _check_result(value: Any, *, usual: bool) -> None:
    """The graph gives real tensors in plain containers, which is all that torch's collating makes of some values."""
    is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
    if type(value) in (dict, list, tuple, torch.Size) or (isinstance(value, tuple) and hasattr(value, "_make")):
        for part in value.values() if isinstance(value, dict) else value:
            _check_result(part, usual=usual)
    elif isinstance(value, torch.Tensor):
        if value.is_complex() or value.layout is not torch.strided:
            _give_up("its transform gives a complex or sparse tensor")
    elif not (usual and (is_array or isinstance(value, int | float))):
        _give_up(f"its transform gives {type(value).__name__}, which is no tensor")


def _give_up(reason: str) -> NoReturn:
    warnings.warn(f"pipeflow runs this ImageFolder as Python, which is slower, because {reason}", stacklevel=3)
    raise NotConverted(reason)


def _numbered(targets: list[Any]) -> list[int]:
    numbers: dict[Any, int] = {}
    return [numbers.setdefault(target, len(numbers)) for target in targets]


def _is_known(step: Any) -> bool:
    with contextlib.suppress(Unknown):
        return converter_of(step) is not None
    return False
