"""`parallel=True`. The functions are local, so they travel by value."""

import os
import signal
from contextlib import closing

import numpy as np
import pytest

from pipeflow import Loader, SampleError, fn, pipeline_def
from qa.support.external import END, lists, runs, streaming
from qa.support.files import run_python


def is_running(pid):
    try:
        os.kill(pid, 0)  # sends nothing
    except ProcessLookupError:
        return False
    return True


def test_samples_come_in_order_from_other_processes_which_end_with_the_pipeline():
    class Unpicklable(Exception):
        def __init__(self, first, second):
            super().__init__(first)

    def sample(info):
        if info.idx_in_epoch >= 10:
            raise StopIteration
        if (info.epoch_idx, info.idx_in_epoch) == (2, 2):
            raise Unpicklable("its own words", 2)
        return np.full((info.idx_in_epoch, 3000), info.idx_in_epoch + info.epoch_idx), os.getpid()

    with Loader(streaming(sample, num_outputs=2, batch=False, parallel=True)) as loader:
        pids = set()
        for epoch in range(2):
            batches = list(loader)
            for n, array in enumerate(array for arrays, _ in batches for array in arrays):
                np.testing.assert_array_equal(array, np.full((n, 3000), n + epoch))
            assert [len(own) for _, own in batches] == [3, 3, 3, 1]
            pids |= {int(pid) for _, own in batches for pid in own}
        with pytest.raises(SampleError, match=r"sample 2: .*its own words") as caught:
            list(loader)
        assert "in sample" in caught.value.__cause__.__notes__[0]
    assert len(pids) == 2 and os.getpid() not in pids and not any(map(is_running, pids))


def test_a_dead_worker_is_an_error_and_is_replaced(tmp_path):
    def batch(iteration):
        if iteration == 2 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return np.full(2, iteration)

    with closing(streaming(batch, parallel=True, settings={"py_num_workers": 1})) as pipe:
        assert runs(pipe, 2) == [[0, 0], [1, 1]]
        with pytest.raises(RuntimeError, match="killed by signal 9"):
            pipe.run()
        assert runs(pipe, 2) == [[2, 2], [3, 3]]


def test_a_generator_function_runs_on_one_process():
    def batches():
        yield from ([n, os.getpid()] for n in range(2))

    with closing(streaming(batches, parallel=True, cycle="raise")) as pipe:
        results = runs(pipe, 5)
    pid = results[0][1]
    assert results == [[0, pid], [1, pid], END, [0, pid], [1, pid]] and pid != os.getpid()
    assert runs(streaming(batches, parallel=True, settings={"py_num_workers": 0}), 1) == [[0, os.getpid()]]


def test_a_data_set_on_processes():
    class Lazy:
        """It opens a file on first use, and cannot be pickled from then on."""

        file = None

        def __len__(self):
            return 9

        def __getitem__(self, index):
            self.file = self.file or open(os.devnull, "wb")  # noqa: SIM115
            return {"index": index + 0 // (index != 5), "pid": os.getpid()}

    def graph():
        return fn.readers.dataset(source, parallel=True)

    source = Lazy()
    pipe = pipeline_def(graph, batch_size=4, py_num_workers=2, on_error="skip")()
    with Loader(pipe) as loader, pytest.warns(match=r"Lazy\[5\]"):
        batches = list(loader)
    source.file.close()
    assert lists(batch["index"] for batch in batches) == [[0, 1, 2, 3], [4, 6, 7], [8]]
    pids = {int(pid) for batch in batches for pid in batch["pid"]}
    assert os.getpid() not in pids and not any(map(is_running, pids))


def test_a_script_needs_no_main_guard_and_exits_while_a_worker_is_busy():
    code = """
        import time
        from pipeflow import fn, pipeline_def
        print("once")
        def batch(iteration):
            time.sleep(1000 * iteration)
            return [iteration]
        pipe = pipeline_def(lambda: fn.external_source(batch, parallel=True), batch_size=1, py_num_workers=1)()
        print(pipe.run()[0].as_array())
    """
    assert run_python(code) == ("once\n[0]\n", "")
