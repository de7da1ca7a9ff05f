import pytest

import pipeflow.cuda
from pipeflow.cli import main


def verdicts(capsys):
    lines = capsys.readouterr().out.splitlines()
    return {line[11:25].strip(): line[25:].partition(":")[0] for line in lines if line.startswith("self-test")}


@pytest.mark.skipif(pipeflow.cuda.obstacle() is None, reason="there is a GPU")
def test_it_says_why_there_is_no_gpu(capsys):
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert "not usable: CUDA does not start" in output and "self-test, CPU" in output and "self-test, GPU" not in output


def test_it_tests_each_usable_back_end(gpu, capsys):
    assert main(["doctor"]) == 0
    assert verdicts(capsys) == {"CPU": "ok", "GPU": "ok", "CUDA decoder": "ok", "nvJPEG": "ok", "JPEG engines": "ok"}


def test_it_notices_a_gpu_that_computes_nothing(gpu, capsys):
    gpu.runner = lambda *launch: None
    assert main(["doctor"]) == 1
    assert verdicts(capsys) == {
        "CPU": "ok",
        "GPU": "FAILED",
        "CUDA decoder": "FAILED",
        "nvJPEG": "FAILED",
        "JPEG engines": "FAILED",
    }
