"""Started by test_ray_actors.py. Anywhere but in a network namespace of its own, it refuses to start Ray."""

import os
import re
import signal
import socket
import tempfile
import time
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import pipeflow
from pipeflow import Loader, fn, samplers
from pipeflow.cli.demo import generate
from pipeflow.core.cache import cache_root
from qa.support import ROOT
from qa.support.engine import numbers
from qa.support.files import run_python
from qa.support.handover import made, noisy

assert [name for _, name in socket.if_nameindex()] == ["lo"], "this is not a namespace with only loopback"

HOME = tempfile.TemporaryDirectory()  # short, because Ray keeps its sockets there
# Without this file Ray asks cloud metadata addresses where it runs, even with usage reporting off.
Path(HOME.name, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
os.environ |= {
    "PIPEFLOW_CACHE_DIR": str(cache_root()),
    "HOME": HOME.name,
    "RAY_TMPDIR": HOME.name,
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # use loopback, instead of looking for the route to a public address
    "RAY_memory_monitor_refresh_ms": "0",
}

import ray  # noqa: E402

from pipeflow.plugin.ray import on_actors  # noqa: E402
from pipeflow_plugins import ray as plugin  # noqa: E402


@pytest.fixture(scope="module")
def cluster():
    context = ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=100 << 20)
    yield context
    ray.shutdown()
    HOME.cleanup()


def described(loader, batches=None):
    """Each batch as plain lists, with its info."""
    return [
        ({name: [sample.tolist() for sample in output] for name, output in batch.items()}, *facts(loader.info))
        for batch in (loader if batches is None else batches)
    ]


def facts(info):
    return info.epoch, info.valid, info.indices.tolist(), info.sources


def has_ended(pid):
    for _ in range(300):
        if not Path(f"/proc/{pid}").exists():
            return True
        time.sleep(0.1)
    return False


def test_ray_is_never_started_for_the_user():
    with pytest.raises(RuntimeError, match=r"call ray\.init\(\) first"):
        on_actors(lambda: numbers(4))
    with pytest.raises(TypeError, match="a function that returns a Pipeline"):
        on_actors(numbers(4))
    assert not ray.is_initialized()


def test_batches_equal_local_ones_through_kills_and_a_resume(cluster):
    def define(seed=None):
        def graph(labels):
            return noisy(labels) | {"pid": made(lambda label: np.int64(os.getpid()), labels)}

        reader = {"sampler": samplers.Weighted(np.arange(1.0, 124)), "shard_id": 1, "num_shards": 2}
        return numbers(123, graph, reader=reader, seed=seed)

    pids = set()

    def without_pids(loader, kill_at=()):
        for step, batch in enumerate(loader):
            pids.add(pid := int(batch.pop("pid")[0]))
            if step in kill_at:
                os.kill(pid, signal.SIGKILL)
            yield batch

    with Loader(on_actors(define), "pad") as remote:
        local = Loader(define(remote.pipe.seed), "pad")
        for kill_at in ([], [2], []):
            assert described(remote, without_pids(remote, kill_at)) == described(local, without_pids(local))
        next(iter(local))
        remote.load_state_dict(local.state_dict())
        local.load_state_dict(local.state_dict())
        assert described(remote, without_pids(remote)) == described(local, without_pids(local))
        assert remote.state_dict() == local.state_dict()
    pids.remove(os.getpid())
    assert len(pids) == 3 and all(map(has_ended, pids))


@pytest.mark.filterwarnings("ignore::pipeflow.SampleWarning")
@pytest.mark.parametrize("on_error", ["raise", "replace"])
def test_bad_samples(cluster, on_error):
    class Unsendable(Exception):
        def __init__(self, *, label):
            super().__init__(f"label {label}")

    def check(label):
        if label == 6:
            raise Unsendable(label=label)
        return np.int32(6 // (label - 1))

    def define():
        return numbers(10, lambda labels: {"x": made(check, labels)}, on_error=on_error)

    def epoch(loader):
        batches, seen, errors = iter(loader), [], []
        while len(seen) < 3:
            try:
                seen += described(loader, [next(batches)])
            except pipeflow.SampleError as error:
                errors.append(error)
        return seen, errors + loader.pipe.failures

    with Loader(on_actors(define, 1)) as remote:
        (seen, errors), (expected, local_errors) = epoch(remote), epoch(Loader(define()))
    assert seen == expected and list(map(str, errors)) == list(map(str, local_errors))
    first, second = (error.__cause__ for error in errors)
    assert isinstance(first, ZeroDivisionError) and "in check" in first.__notes__[0]
    assert str(second) == "Unsendable: label 6"


def test_a_batch_that_kills_every_actor_is_an_error(cluster):
    def define():
        return numbers(4, lambda labels: made(lambda label: os._exit(1) if label else np.int32(0), labels))

    with Loader(on_actors(define, 1, retries=1)) as loader, pytest.raises(RuntimeError, match=r"2 Ray actor.* died"):
        next(iter(loader))


def test_an_actor_that_ray_killed_for_memory_is_replaced(cluster, monkeypatch):
    """Ray's memory monitor is off here, so its error is put in place of the first reply."""
    killed = Future()
    killed.set_exception(ray.exceptions.OutOfMemoryError("the node was running low on memory"))
    pending, ask = [killed], plugin._Dispatcher._ask

    def ask_a_doomed_actor(dispatcher, number, *arguments):
        if pending:
            reference = SimpleNamespace(future=pending.pop)
            dispatcher._actors[number] = SimpleNamespace(make=SimpleNamespace(remote=lambda step: reference))
        return ask(dispatcher, number, *arguments)

    monkeypatch.setattr(plugin._Dispatcher, "_ask", ask_a_doomed_actor)
    with Loader(on_actors(lambda: numbers(4, prefetch_queue_depth=1), 1)) as loader:
        assert next(iter(loader))[:, 0].tolist() == [0, 1, 2, 3] and not pending


def test_what_actors_cannot_do(cluster):
    trainer = os.getpid()
    with (
        Loader(on_actors(lambda: numbers(8 if os.getpid() == trainer else 9), 1)) as loader,
        pytest.raises(pipeflow.DatasetError, match="other samples or outputs"),
    ):
        next(iter(loader))
    with pytest.raises(pipeflow.GraphError, match="an external source lives in one process"):
        on_actors(lambda: numbers(8, lambda labels: fn.external_source(lambda: np.zeros((4, 1)))))
    with pytest.warns(UserWarning, match="3 actors need 3 CPUs, but the cluster has 2"):
        on_actors(lambda: numbers(8, lambda labels: fn.cast(labels, dtype=np.int64)), 3)


def test_the_manual_with_torch_and_an_exit_without_close(cluster, tmp_path, monkeypatch):
    pytest.importorskip("torch")
    generate(tmp_path / "imagenet" / "train", per_class=6)
    monkeypatch.chdir(tmp_path)
    code = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "distributed.md").read_text(), re.DOTALL)[1]
    check = """
import torch
loader.set_epoch(0)
for theirs, ours in zip(loader, Loader(define()), strict=True):
    assert torch.equal(theirs["image"], ours["image"])
    theirs["image"].zero_()
print("equal")
"""
    output, errors = run_python(code + check, RAY_ADDRESS=cluster.address_info["address"])
    assert "equal" in output and "Traceback" not in errors


def test_shutting_ray_down_under_a_loader(cluster):
    code = """
    import time, numpy as np, pytest, ray
    from pipeflow import Loader
    from pipeflow.plugin.ray import on_actors
    from qa.support.engine import numbers
    from qa.support.handover import made

    def slow(label):
        time.sleep(60 * (label > 3))
        return np.int32(label)

    ray.init("auto")
    pipe = on_actors(lambda: numbers(40, lambda labels: made(slow, labels), prefetch_queue_depth=1), 1)
    batches = iter(Loader(pipe))
    assert next(batches).tolist() == [0, 1, 2, 3]
    ray.shutdown()
    with pytest.raises(RuntimeError, match="close the pipeline before"):
        next(batches)
    assert not ray.is_initialized()
    """
    run_python(code, RAY_ADDRESS=cluster.address_info["address"])
