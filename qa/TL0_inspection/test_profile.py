"""Profiles. The verdicts are tested on given figures, and the counters on work that holds on to a clock."""

import json
import re
import time
from dataclasses import replace

import pytest

from pipeflow import Loader, SampleWarning, fn, pipeline_def
from pipeflow.inspection.profile import Profile, Stage
from pipeflow.pipeline import runner_of
from qa.support.conformance import make_folder
from qa.support.engine import apply, no_cycle_collector, numbers


def burn(label, generator):
    end = time.thread_time() + 0.004
    while time.thread_time() < end:
        pass
    return label


def nap(label, generator):
    time.sleep(0.004)
    return label


@no_cycle_collector()
def test_computing_and_waiting_are_told_apart():
    pipe = numbers(40, lambda labels: apply(nap, apply(burn, labels)))
    _, burning, napping = pipe.profile(0.1).stages
    assert burning.process == burning.python >= 4 * 0.004 > 2 * napping.process
    assert napping.blocked >= 4 * 0.004 * 0.9
    assert burning.output_bytes == 4 * 8


def test_a_training_loops_own_waiting_is_reported():
    with Loader(numbers(40)) as loader:
        for _ in loader:
            while not all(request.outcome for request in runner_of(loader.pipe).executor._requests):
                time.sleep(0.001)
        profile = loader.pipe.profile()
    assert (profile.batches, profile.samples, profile.queue_depth) == (9, 36, 2)
    assert 0 < profile.waiting < 1


@pytest.mark.parametrize("source", [lambda: fn.readers.dataset(range(8)), lambda: fn.external_source(lambda: [0])])
def test_a_run_by_itself_has_no_loop_to_blame(source):
    profile = pipeline_def(source, batch_size=1)().profile(0)
    assert profile.waiting == 1 and "bottleneck" in profile.verdict


def test_profiling_leaves_a_loader_where_it_is():
    loader = Loader(numbers(12))
    batches = iter(loader)
    next(batches)
    loader.pipe.profile(0.01)
    assert [batch[:, 0].tolist() for batch in batches] == [[4, 5, 6, 7], [8, 9, 10, 11]]


def test_a_fused_stage_is_split_into_phases_and_traced(tmp_path):
    @pipeline_def(batch_size=7, num_threads=2)
    def images():
        return fn.resize(fn.decoders.image(fn.readers.file(file_root=make_folder(tmp_path))[0]), size=200)

    profile = images().profile(0.05)
    reader, _, fused = profile.stages
    assert reader.read > 0 == reader.decode == reader.process == fused.read
    assert fused.decode > 0 < fused.process and fused.output_bytes == 7 * 200 * 200 * 3
    assert "decoders.image + resize (test_profile.py:" in str(profile) and str(profile).endswith(profile.verdict)
    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    threads = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    spans = {(re.sub(r"-\d+", "", threads[e["tid"]]), e["name"]) for e in events if e["ph"] == "X" and e["dur"] > 0}
    assert spans >= {
        ("MainThread", "waiting for a batch"),
        ("pipeflow-lane", "readers.file"),
        ("pipeflow-worker", "decoders.image + resize"),
    }


def test_an_external_source_that_ends():
    @pipeline_def(batch_size=1)
    def counting():
        return fn.external_source([[n] for n in range(5)])

    assert counting().profile(100).batches == 4


def test_failing_samples_are_not_profiled_in_silence():
    pipe = numbers(4, lambda labels: apply(lambda label, generator: 1 / (label % 2), labels))
    with pytest.warns(SampleWarning, match="2 samples failed while profiling.*division by zero"):
        pipe.profile(0)


@pytest.mark.parametrize(("thread_safe", "calls"), [(False, "in turn"), (True, "")])
def test_a_stage_says_how_it_calls_the_users_code(thread_safe, calls):
    @pipeline_def(batch_size=1)
    def calling():
        return fn.python_function(fn.external_source([[n] for n in range(5)]), function=abs, thread_safe=thread_safe)

    assert [stage.calls for stage in calling().profile(100).stages] == ["source", calls]


IDLE = Stage("idle", "", False, *[1e-4] * 8)


@pytest.mark.parametrize(
    ("waiting", "stage", "verdict"),
    [
        (0.01, {"decode": 0.2}, "keeps up"),
        (0.9, {"decode": 0.15, "process": 0.05, "name": "decoders.image"}, "decode phase of .* 7.% .* cache_size"),
        (0.9, {"decode": 0.15, "process": 0.05}, "decode phase of X takes 7.% .* decodes faster"),
        (0.9, {"read": 0.2, "name": "readers.video"}, "key frames"),
        (0.9, {"blocked": 0.2, "reads": True}, "X mostly waits .* local copy"),
        (0.9, {"blocked": 0.2}, "X mostly waits .* num_threads"),
        (0.9, {"blocked": 0.2, "process": 0.01, "python": 0.01}, "X mostly waits .* num_threads"),
        (0.9, {"blocked": 0.2, "decode": 0.01}, "X is kept from running: .* other processes"),
        (0.9, {"process": 0.1, "python": 0.1}, "X runs Python .* Numba"),
        (0.9, {"read": 0.1, "python": 0.1, "reads": True}, "parallel=True"),
        (0.9, {"planning": 0.1}, "larger batches"),
        (0.9, {"planning": 0.08, "decode": 0.06, "process": 0.06}, "Python work per batch takes 40%"),
        (0.9, {"planning": 0.09, "decode": 0.7}, "Python work per batch"),  # the GIL is taken nearly all the time
        (0.9, {"planning": 0.1, "calls": "per batch"}, "Numba"),
        (0.9, {"decode": 0.1, "python": 0.1}, "X runs Python .* decodes faster"),
        (0.9, {"blocked": 0.2, "calls": "in turn"}, "thread_safe=True"),
        (0.9, {"calls": "source"}, "batches of X: .* parallel=True"),
        (0.9, {}, "outside the stages"),
    ],
)
def test_verdict(waiting, stage, verdict):
    profile = Profile((IDLE, replace(IDLE, **{"name": "X"} | stage)), 10, 40, 1.0, waiting, 0, 2, 2, 0)
    assert re.search(verdict, profile.verdict)
