"""What the frameworks' loaders share."""

from collections.abc import Callable

from pipeflow import DeviceError, Pipeline


def require_gpu(pipe: Pipeline, framework: str, gpus: Callable[[], int]) -> None:
    """Refuse outputs on a GPU that the framework cannot see. `gpus` counts those that it can."""
    on_gpu = any(output.device == "gpu" for output in pipe.program.graph.outputs)
    if on_gpu and (count := gpus()) <= (pipe.device_id or 0):
        raise DeviceError(
            f"the pipeline's outputs are on GPU {pipe.device_id}, but {framework} sees {count} GPU(s). "
            f'Install a build of {framework} for CUDA, or use device="cpu"'
        )


def is_page_locked(pipe: Pipeline) -> bool:
    """Whether host outputs may be in pinned memory, as those of a pipeline that uses a GPU are.

    A non-blocking upload from there can run after the tensor has been dropped and its buffer filled anew.
    """
    return pipe.program.device is not None
