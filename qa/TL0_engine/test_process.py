"""Exit, fork, Ctrl-C, threads and counting cores. The slow operator sleeps far longer than any guard here waits."""

import itertools
import math
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pipeflow import Loader
from pipeflow.runtime import workers
from qa.support.engine import apply, no_cycle_collector, numbers
from qa.support.files import finish, jpeg, run_python, start_python, write_tree

SLOW = """
import time
from qa.support.engine import apply, numbers

def slow(label, generator):
    if label == 4:
        print("sleeping", flush=True)
        time.sleep(3600)
    return label

pipe = numbers(8, lambda labels: apply(slow, labels))
pipe.run()
"""


def test_exit_while_decoding_is_clean(tmp_path):
    write_tree(tmp_path, {"a/0.jpg": jpeg(size=(600, 800))})
    code = f"""
        from pipeflow import fn, pipeline_def

        @pipeline_def(batch_size=16, num_threads=3, prefetch_queue_depth=8)
        def define():
            return fn.decoders.image(fn.readers.file(file_root={str(tmp_path)!r})[0])

        pipe = define()
        batch = pipe.run()
    """
    assert "Traceback" not in run_python(code)[1]


def test_exit_does_not_wait_for_a_slow_operator():
    assert "Traceback" not in run_python(SLOW)[1]


def test_ctrl_c_interrupts_a_slow_operator_and_the_exit():
    handler = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"  # background jobs ignore it
    waiting = "try:\n    print('waiting', flush=True)\n    pipe.run()\nexcept KeyboardInterrupt:\n    print('stopped')"
    process = start_python(f"{handler}\n{SLOW}\n{waiting}")
    seen = ""
    while not ("sleeping" in seen and "waiting" in seen) and (line := process.stdout.readline()):
        seen += line
    process.send_signal(signal.SIGINT)
    assert "stopped" in finish(process, timeout=60)[0]


def test_a_signal_that_does_not_wake_the_consumer_is_handled_while_it_waits():
    handled = threading.Event()

    def signalling(label, generator):
        time.sleep(0.05)  # so that the consumer is likely to be waiting
        signal.raise_signal(signal.SIGUSR1)  # goes to this thread
        return handled.wait(60)

    pipe = numbers(1, lambda labels: apply(signalling, labels), batch_size=1, prefetch_queue_depth=0)
    previous = signal.signal(signal.SIGUSR1, lambda *_: handled.set())
    try:
        assert pipe.run()[0].as_array().item()
    finally:
        signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize("depth", [0, 2])
@no_cycle_collector()
def test_ctrl_c_anywhere_in_a_step_leaves_the_loop_usable(depth):
    """Python delivers a signal as a function is entered, so each call that a step makes is interrupted in turn."""

    def interrupt(frame, event, argument):
        if frame.f_globals["__name__"].startswith("pipeflow") and next(calls) == place:
            raise KeyboardInterrupt

    handed_over = []
    with Loader(numbers(16, prefetch_queue_depth=depth)) as loader:
        for place in itertools.count():
            loop, calls, tracer = iter(loader), itertools.count(), sys.gettrace()
            next(loop)
            try:
                sys.settrace(interrupt)
                next(loop)
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(tracer)
            handed_over.append(loader.samples_left == 8)
            assert np.concatenate(list(loop))[:, 0].tolist() == list(range(8 if handed_over[-1] else 4, 16)), place
    # At the very end the batch counts as taken, just as if Ctrl-C had come in the first line of the loop's body.
    assert len(handed_over) > 20 and not any(handed_over[:-2])


WORKERS = """
import os, signal, time
from pipeflow import fn, pipeline_def

signal.signal(signal.SIGINT, signal.default_int_handler)
os.setpgid(0, 0)
graph = lambda: fn.external_source(lambda iteration: [os.getpid()], parallel=True)
pipe = pipeline_def(graph, batch_size=1, py_num_workers=1)()
take = lambda: pipe.run()[0].as_array().item()
worker = take()
try:
    print("running", flush=True)
    while True:  # one long sleep would miss a signal that comes just as it begins
        time.sleep(0.01)
except KeyboardInterrupt:
    print({take() for _ in range(5)} == {worker})
"""


@pytest.mark.parametrize("ending", ["ctrl-c", "killed"])
def test_worker_processes_outlive_ctrl_c_but_not_their_parent(ending):
    process = start_python(WORKERS)
    assert process.stdout.readline() == "running\n"
    if ending == "ctrl-c":
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    else:
        process.kill()
    output, errors = process.communicate(timeout=60)  # returns once the worker, too, has let go of the pipes
    assert output == ("True\n" if ending == "ctrl-c" else "") and "Traceback" not in errors


def test_a_worker_process_in_a_slow_call_ends_with_its_parent():
    code = """
        import time
        from pipeflow import fn, pipeline_def

        source = lambda iteration: print("calling", flush=True) or time.sleep(3600)
        pipeline_def(lambda: fn.external_source(source, parallel=True), batch_size=1, py_num_workers=1)().run()
    """
    process = start_python(code)
    assert process.stdout.readline() == "calling\n"
    process.terminate()
    process.communicate(timeout=60)  # returns once the worker, too, has let go of the pipes


def test_pipelines_built_run_and_closed_on_several_threads_at_once_do_not_disturb_each_other():
    def job(seed):
        def graph(labels):
            return apply(lambda label, generator: [label, generator.random()], labels)

        with Loader(numbers(50 + seed, graph, seed=seed, reader={"random_shuffle": True})) as loader:
            return np.concatenate([batch for _ in range(1 + seed % 3) for batch in loader]).tolist()

    with ThreadPoolExecutor(6) as threads:
        together = list(threads.map(job, range(18)))
    assert together == list(map(job, range(18)))


@pytest.mark.parametrize("child", ["pass", "pipe.close()", "assert take() == [4, 5, 6, 7]"])
def test_a_forked_child_exits_cleanly_and_may_use_the_pipeline(child):
    code = f"""
        import os, signal, sys
        from qa.support.engine import numbers

        pipe = numbers(100)
        take = lambda: pipe.run()[0].as_array()[:, 0].tolist()
        take()
        if not os.fork():
            signal.alarm(60)
            {child}
            sys.exit()
        assert os.wait()[1] == 0
        assert take() == [4, 5, 6, 7]
    """
    assert "Traceback" not in run_python(code)[1]


@pytest.mark.parametrize(
    ("allowed", "quota", "variables", "expected"),
    [
        (64, math.inf, {}, 64),
        (8, math.inf, {}, 8),
        (64, 6, {}, 6),
        (32, math.inf, {"LOCAL_WORLD_SIZE": "4"}, 8),
        (64, 16, {"LOCAL_WORLD_SIZE": "4"}, 4),
        (2, math.inf, {"LOCAL_WORLD_SIZE": "8"}, 1),
        (16, math.inf, {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 16),
        (64, math.inf, {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 16),
        (64, math.inf, {"SLURM_CPUS_PER_TASK": "10"}, 10),
        (40, math.inf, {"SLURM_CPUS_PER_TASK": "40", "LOCAL_WORLD_SIZE": "4"}, 10),
        (64, math.inf, {"LOCAL_WORLD_SIZE": ""}, 64),
        (64, math.inf, {"LOCAL_SIZE": "8"}, 8),
        (8, math.inf, {"LOCAL_SIZE": "8", "OMP_NUM_THREADS": "8"}, 8),
    ],
)
def test_usable_cores_on_a_machine_with_64(monkeypatch, allowed, quota, variables, expected):
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", variables)
        patch.setattr(os, "cpu_count", lambda: 64)
        patch.setattr(os, "sched_getaffinity", lambda pid: set(range(allowed)), raising=False)
        patch.setattr(workers, "_cpu_quota", lambda: quota)
        cores = workers.usable_cores()
    assert cores == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "max 100000\n"}, math.inf),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, math.inf),
        ({}, math.inf),
        ({"own": "0::/job/step\n", "job/step/cpu.max": "max 100000\n", "job/cpu.max": "400000 100000\n"}, 4),
        ({"own": "0::/job\n", "job/cpu.max": "100000 100000\n", "cpu.max": "400000 100000\n"}, 1),
        ({"own": "0::/job\n", "other/cpu.max": "100000 100000\n"}, math.inf),
        ({"own": "0::/not/mounted\n", "cpu.max": "200000 100000\n"}, 2),
        ({"own": "3:cpu,cpuacct:/a\n", "cpu/a/cpu.cfs_quota_us": "500\n", "cpu/a/cpu.cfs_period_us": "100\n"}, 5),
    ],
)
def test_the_containers_quota(tmp_path, files, expected):
    write_tree(tmp_path, files)
    assert workers._cpu_quota(tmp_path, tmp_path / "own") == expected
