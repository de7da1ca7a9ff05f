"""The `DataLoader` on data sets that run as Python. torch's own is the oracle."""

import itertools
import json
import multiprocessing
import os
import random
import signal
import threading
import time
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils import data

from pipeflow import SampleError, SampleWarning, StateError, samplers
from pipeflow.pipeline import runner_of
from pipeflow.plugin.pytorch import DataLoader
from pipeflow.runtime import forking
from pipeflow_plugins.dataloader import workers as processes

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
workers = pytest.mark.parametrize("num_workers", [0, 2])
KINDS = DataLoader, data.DataLoader


class Made(data.Dataset):
    def __init__(self, make, length=11):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def drawing(index):
    return torch.tensor([index, random.random(), np.random.rand(), torch.rand(()).item()], dtype=torch.float64)


def failing(index):
    if index in (2, 5):
        raise OSError(f"cannot read {index}")
    return index


def plain(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.tolist()
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    return type(value)(map(plain, value)) if isinstance(value, list | tuple) else value


def rows(batches):
    return [row for batch in batches for row in batch.tolist()]


@workers
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4},
        {"batch_size": 4, "drop_last": True},
        {"batch_size": 40, "drop_last": True},
        {"batch_size": None},
        {"batch_size": 3, "collate_fn": tuple},
        {"batch_size": 2, "sampler": [9, 9, -1, 4, 0]},
        {"batch_sampler": [[3], [1, 2, 7], [0, 5]]},
    ],
)
def test_batches_are_torchs(options, num_workers):
    def item(n):
        return {"x": torch.full((20_000,), n), "half": torch.ones(2).bfloat16(), "rest": (f"s{n}", n / 2, np.arange(2))}

    options = options | {"num_workers": num_workers}
    if options.get("collate_fn"):
        item = str
    ours, theirs = DataLoader(Made(item), **options), data.DataLoader(Made(item), **options)
    assert plain(list(ours)) == plain(list(ours)) == plain(list(theirs))
    assert (len(ours), ours.batch_size, type(ours.sampler)) == (len(theirs), theirs.batch_size, type(theirs.sampler))


def test_keys_need_be_no_indices_and_samplers_need_not_end():
    assert rows(DataLoader({"a": 1, "b": 2}, 2, sampler=["b", "a", "b"])) == [2, 1, 2]
    with pytest.raises(SampleError, match=r"dict\['c'\]"):
        list(DataLoader({"a": 1}, sampler=["c", "a"]))
    whole = DataLoader(torch.arange(5), None, sampler=data.BatchSampler(range(5), 3, False))
    assert [batch.tolist() for batch in whole] == [[0, 1, 2], [3, 4]]
    endless = DataLoader(range(3), 2, sampler=itertools.cycle([2, 0, 1]), num_workers=1)
    assert rows(itertools.islice(endless, 3)) == [2, 0, 1, 2, 0, 1]
    assert list(DataLoader([])) == []


def test_draws_depend_on_the_seed_and_not_on_workers_or_batch_size():
    def epochs(seed=1, **options):
        torch.manual_seed(seed)
        loader = DataLoader(Made(drawing), shuffle=True, **options)
        return rows(loader), rows(loader)

    first, second = epochs(batch_size=4)
    assert (first, second) == epochs(batch_size=3, num_workers=2) != epochs(2, batch_size=4)
    assert sorted(row[0] for row in first) == list(range(11)) and [r[0] for r in first] != [r[0] for r in second]
    assert len({value for row in first + second for value in row[1:]}) == 2 * 11 * 3


def test_a_data_set_that_draws_only_at_times_is_seeded_all_the_same():
    sometimes = Made(lambda n: random.random() if n in (6, 9) else 0.0)
    always = Made(lambda n: random.random() * (n in (6, 9)))
    assert rows(DataLoader(sometimes, 4, seed=0)) == rows(DataLoader(always, 4, seed=0))


DRAWS = {
    "Python": random.random,
    "Python's spare normal": lambda: random.gauss(0, 1),
    "NumPy": np.random.rand,
    "NumPy's spare normal": np.random.randn,
    "torch": lambda: torch.rand(()).item(),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_one_late_draw_is_seeded_and_takes_nothing_from_the_script(draw):
    def seen(item, **options):
        return rows(DataLoader(Made(item), 4, seed=0, **options))

    def scripts_next(between):
        random.seed(1), np.random.seed(1), torch.manual_seed(1), draw()
        return between(), draw()

    def late(n):
        return draw() if n == 6 else 0.0

    expected = seen(lambda n: (late(n), drawing(n))[0])
    _, undisturbed = scripts_next(list)
    assert expected[6] and scripts_next(lambda: seen(late)) == (expected, undisturbed)
    first = scripts_next(lambda: seen(float, collate_fn=lambda items: np.array([draw()])))
    assert first == (seen(float, collate_fn=lambda items: np.array([draw()])), undisturbed) and len(set(first[0])) == 3


def test_torchs_initial_seed_does_not_depend_on_which_worker_has_the_batch():
    one, two = (rows(DataLoader(Made(lambda n: torch.initial_seed()), 4, num_workers=n, seed=0)) for n in (1, 2))
    assert one == two and len(set(one)) == 3


def test_a_generator_that_is_not_used_is_seeded_only_for_the_first_item():
    usual = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.MT19937())  # as in a script that has never seeded it
    try:
        with mock.patch.object(np.random, "seed", wraps=np.random.seed) as seed:
            list(DataLoader(Made(lambda n: random.random()), 4))
    finally:
        np.random.set_bit_generator(usual)
    assert seed.call_count == 1


def test_each_item_is_read_once_even_if_it_draws_or_fails():
    read = []
    with pytest.warns(SampleWarning):
        list(DataLoader(Made(lambda n: (read.append(n), drawing(n), failing(n))[2]), 4, on_error="skip"))
    assert read == list(range(11))


def test_a_data_set_may_fork(monkeypatch):
    def item(n):
        if (child := os.fork()) == 0:
            os._exit(forking.is_torn(runner_of(loader._current().pipe).executor))
        return failing(n) * 0 + os.waitpid(child, 0)[1]

    monkeypatch.setattr(forking, "WAIT_SECONDS", 0)
    loader = DataLoader(Made(item, 4), 4, on_error="replace")
    with pytest.warns(SampleWarning):
        assert rows(loader) == [0] * 4


@workers
def test_stored_items_are_gathered_as_torch_stacks_them(num_workers):
    table = data.TensorDataset(torch.rand(3, 9).T, torch.arange(9), torch.ones(9, 2, 0).bfloat16())
    subset = data.Subset(data.Subset(table, range(8, 0, -1)), torch.tensor([5, 0, 2, 7, -1]))
    others = [(stored, [3, 0, 1]) for stored in (table.tensors[0], np.eye(4), data.Subset(list("abcde"), [4, 3, 2, 1]))]
    for dataset, sampler in ((table, None), (table, [3, 8, -2]), (subset, None), *others * (not num_workers)):
        ours, theirs = (kind(dataset, 2, sampler=sampler, num_workers=num_workers) for kind in KINDS)
        assert plain(list(ours)) == plain(list(theirs))
    with pytest.raises(SampleError, match=r"TensorDataset\[9\]"):
        list(DataLoader(table, 2, sampler=[0, 9], num_workers=num_workers))


@pytest.mark.parametrize("batch_size", [700, 5000])
def test_long_epochs_have_torchs_order(batch_size):
    sampler = data.DistributedSampler(range(20_001), 2, 1)
    ours, theirs = (kind(range(20_001), batch_size, sampler=sampler) for kind in KINDS)
    assert rows(ours) == rows(theirs)


@workers
def test_a_budget_fills_batches_and_resumes(num_workers):
    lengths = [n % 7 + 1 for n in range(30)] + [99]

    def loader(size=4):
        options = {"sampler": samplers.Budget(lengths, max_total=10), "num_workers": num_workers, "on_error": "skip"}
        return DataLoader(range(31), size, shuffle=True, seed=1, collate_fn=list, **options)

    first, second, third = loader(), loader(), loader(2)
    with pytest.warns(SampleWarning, match=r"range\[30\].*max_total"):
        batches = list(loader())
        seen = list(itertools.islice(first, 3))
        second.load_state_dict(state := json.loads(json.dumps(first.state_dict())))
        assert seen + list(second) == batches and len(first) == len(batches)
        third.load_state_dict(state)
        assert sorted(itertools.chain(*seen, *third)) == sorted(itertools.chain(*batches)) == list(range(30))
    assert all(len(batch) <= 4 and sum(lengths[n] for n in batch) <= 10 for batch in batches)


def test_pipeflows_samplers_are_sharded_over_the_process_group(monkeypatch):
    def loader():
        return DataLoader(range(12), 2, sampler=samplers.Indices([5, 4, 3, 2, 1, 0]))

    assert rows(loader()) == [5, 4, 3, 2, 1, 0]
    for name, value in {"is_initialized": True, "get_rank": 1, "get_world_size": 2}.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    assert rows(loader()) == [4, 2, 0]


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"sampler": samplers.Packed([1, 2], capacity=3), "batch_size": 2}, "fn.pack.*samplers.Budget"),
        ({"batch_sampler": samplers.Budget([1, 2], max_total=3)}, "as sampler="),
        ({"sampler": samplers.Budget([1, 2], max_total=3)}, "needs a batch_size"),
    ],
)
def test_a_misplaced_sampler_gets_advice(options, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        DataLoader(range(2), **options)


def test_without_workers_it_reads_on_this_thread_and_leaves_the_generators_alone():
    before = random.getstate(), torch.get_rng_state().tolist()
    list(DataLoader(Made(drawing), 4, seed=0))
    assert (random.getstate(), torch.get_rng_state().tolist()) == before
    assert set(rows(DataLoader(Made(lambda n: threading.get_native_id())))) == {threading.get_native_id()}


def test_a_data_set_that_reads_batches_is_asked_for_them():
    class Table(Made):
        def __getitems__(self, keys):
            return [key * 100 + len(keys) for key in keys]

    assert rows(DataLoader(Table(None, 5), 3)) == [3, 103, 203, 302, 402]


def test_resuming_with_another_batch_size():
    whole = DataLoader(Made(drawing), 4, shuffle=True, seed=3)
    expected = rows(whole) + rows(whole) + rows(whole)
    first = DataLoader(Made(drawing), 4, shuffle=True, seed=3)
    seen = rows(first) + rows(itertools.islice(first, 1))
    second = DataLoader(Made(drawing), 3, shuffle=True, num_workers=2)
    second.load_state_dict(state := json.loads(json.dumps(first.state_dict())))
    assert seen + rows(second) + rows(second) == expected
    with pytest.raises(StateError, match="different data set"):
        DataLoader(Made(drawing, 12), 3, shuffle=True).load_state_dict(state)


def test_a_distributed_sampler_gives_torchs_order_and_resumes_on_other_ranks():
    def loader(kind, rank, ranks, epoch=None):
        sampler = data.DistributedSampler(range(13), ranks, rank, seed=5)
        if epoch is not None:
            sampler.set_epoch(epoch)
        return kind(range(13), 2, sampler=sampler)

    ours, theirs = loader(DataLoader, 1, 3), loader(data.DataLoader, 1, 3)
    next(iter(ours))
    for epoch in (0, 1, 1, 7, 2):
        ours.sampler.set_epoch(epoch), theirs.sampler.set_epoch(epoch)
        assert plain(list(ours)) == plain(list(theirs))
    before = [loader(DataLoader, rank, 2, epoch=4) for rank in range(2)]
    seen = [n for each in before for n in next(iter(each)).tolist()]
    for rank in range(3):
        (after := loader(DataLoader, rank, 3)).load_state_dict(before[0].state_dict())
        seen += rows(after)
    assert sorted(seen) == list(range(13))


def test_other_samplers_resume_if_they_repeat_themselves():
    def weighted():
        return DataLoader(Made(drawing), 2, sampler=data.WeightedRandomSampler(range(1, 12), 9), seed=1)

    first, second = weighted(), weighted()
    seen = rows(itertools.islice(first, 2))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert seen + rows(second) == rows(weighted())
    next(iter(first := DataLoader(range(4), sampler=[0, 1, 2])))
    (second := DataLoader(range(4), sampler=[2, 1, 0])).load_state_dict(first.state_dict())
    with pytest.warns(UserWarning, match="gives other batches"):
        list(second)


@workers
def test_bad_samples(num_workers):
    def loader(**options):
        return DataLoader(Made(failing, 8), 4, num_workers=num_workers, **options)

    loop = iter(loader())
    with pytest.raises(SampleError, match=r"Made\[2\].*checks_dataloader.py.*cannot read 2") as caught:
        next(loop)
    assert isinstance(caught.value.__cause__, OSError) and next(loop).tolist() == [0, 1, 3]
    with pytest.warns(SampleWarning):
        assert rows(skipping := loader(on_error="skip")) == [0, 1, 3, 4, 6, 7]
        replaced = rows(loader(on_error="replace"))
        held_out = rows(loader(on_error="replace", sampler=[2, 7, 5]))
    assert [failure.index for failure in skipping.failures] == [2, 5]
    assert len(replaced) == 8 and set(replaced) == {0, 1, 3, 4, 6, 7} and held_out == [7, 7, 7]


def test_workers_see_changes_between_epochs_and_end_with_their_loop():
    def item(n):
        return offset[0] + data.get_worker_info().num_workers

    offset, others = [0], set(multiprocessing.active_children())
    loader = DataLoader(Made(item, 4), 2, num_workers=2, worker_init_fn=lambda _: offset.insert(0, offset[0] + 10))
    assert rows(loader) == [12] * 4
    offset[0] = 100
    assert rows(loader) == [112] * 4
    next(iter(loader))
    assert set(multiprocessing.active_children()) <= others
    with DataLoader(Made(lambda n: os.getpid(), 2), num_workers=1, persistent_workers=True) as persistent:
        assert len(set(rows(persistent) + rows(persistent))) == 1


def test_a_worker_that_will_not_end_is_killed_and_waited_for(monkeypatch):
    others = set(multiprocessing.active_children())
    loader = DataLoader(range(1), num_workers=1, worker_init_fn=lambda _: signal.signal(signal.SIGTERM, signal.SIG_IGN))
    monkeypatch.setattr(processes, "_EXIT_SECONDS", 60)
    monkeypatch.setattr(processes, "time", mock.Mock(monotonic=itertools.count(0, 60).__next__))  # its time is up
    assert rows(loader) == [0] and set(multiprocessing.active_children()) <= others


def test_two_loops_at_once():
    loader = DataLoader(range(5), 2, num_workers=1)
    assert [(a.tolist(), b.tolist()) for a, b in zip(loader, loader, strict=True)][-1] == ([4], [4])


def test_failures_of_workers_and_of_collating_are_reported():
    with pytest.raises(RuntimeError, match="exited with status 3"):
        list(DataLoader(Made(lambda n: os._exit(3)), num_workers=1))
    with pytest.raises(RuntimeError, match="timed out"):
        list(DataLoader(Made(lambda n: time.sleep(60)), num_workers=1, timeout=0.1))
    with pytest.raises(RuntimeError, match="equal size"):
        list(DataLoader(Made(torch.zeros), 2, num_workers=1))


class Stream(data.IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        worker = data.get_worker_info()
        return map(self.make, range(worker.id, 11, worker.num_workers) if worker else range(11))


@workers
def test_iterable_data_sets(num_workers):
    def loader(make, kind=DataLoader, **options):
        return kind(Stream(make), 2, num_workers=num_workers, **options)

    assert plain(list(loader(int))) == plain(list(loader(int, data.DataLoader)))
    whole, first, second = loader(drawing, seed=1), loader(drawing, seed=1), loader(drawing)
    seen = rows(itertools.islice(first, 2))
    second.load_state_dict(first.state_dict())
    assert seen + rows(second) == (expected := rows(whole))
    assert rows(second) == rows(whole) != expected


@pytest.mark.slow
def test_workers_may_be_spawned():
    assert rows(DataLoader(range(5), 2, num_workers=1, multiprocessing_context="spawn")) == [0, 1, 2, 3, 4]
