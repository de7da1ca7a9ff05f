"""What scripts do with torch's `DataLoader` besides looping over it. torch's own is the oracle."""

import os
import random
import signal

import pytest

from pipeflow import SampleError, samplers

torch = pytest.importorskip("torch")
from torch.utils import data  # noqa: E402

from pipeflow.plugin.pytorch import DataLoader  # noqa: E402

KINDS = DataLoader, data.DataLoader


class Made(data.Dataset):
    def __init__(self, make, length=5):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def lists(batches):
    return [batch.tolist() for batch in batches]


def test_it_takes_a_type_argument():
    class Own(DataLoader[int]):
        pass

    assert lists(Own(range(2), 2)) == [[0, 1]]


@pytest.mark.parametrize("change", [{"batch_size": 3}, {"drop_last": True}, {"sampler": [4, 1, 2]}])
def test_the_batch_sampler_may_be_changed_between_epochs(change):
    def epochs(kind):
        first = lists(loader := kind(range(5), 2))
        vars(loader.batch_sampler).update(change)
        return first, len(loader), lists(loader)

    ours, theirs = map(epochs, KINDS)
    assert ours == theirs


def test_one_of_pipeflows_samplers_refuses_that():
    loader = DataLoader(range(5), 2, sampler=samplers.Indices([1, 0]))
    loader.batch_sampler.batch_size = 1
    with pytest.raises(ValueError, match="batch_sampler cannot be changed"):
        list(loader)


def test_a_distributed_sampler_may_be_changed_between_epochs():
    def second_epoch(kind):
        list(loader := kind(range(9), 2, sampler=data.DistributedSampler(range(9), 2, 0)))
        loader.sampler.shuffle, loader.sampler.rank = False, 1
        return lists(loader)

    ours, theirs = map(second_epoch, KINDS)
    assert ours == theirs


def test_a_subclass_may_make_its_batch_sampler_endless():
    class Again:
        def __init__(self, sampler):
            self.sampler = sampler

        def __iter__(self):
            while True:
                yield from self.sampler

    object.__setattr__(loader := DataLoader(range(3), 2), "batch_sampler", Again(loader.batch_sampler))
    loop = iter(loader)
    assert lists(next(loop) for _ in range(3)) == [[0, 1], [2], [0, 1]]


@pytest.mark.parametrize("num_workers", [0, 1])
def test_keys_keep_their_type(num_workers):
    loader = DataLoader(Made(lambda key: key.item()), 2, sampler=torch.tensor([3, 1, 3]), num_workers=num_workers)
    assert lists(loader) == [[3, 1], [3]]


@pytest.mark.parametrize("batch_size", [2, 3])
def test_a_data_set_that_makes_whole_batches_is_never_taken_apart(batch_size):
    class Columns(Made):
        def __getitems__(self, keys):
            return [[self.make(key) for key in keys], [-key for key in keys]]

    def loader(make):
        return DataLoader(Columns(make, batch_size), batch_size, collate_fn=lambda batch: batch)

    keys = list(range(batch_size))
    assert list(loader(lambda key: key + random.randrange(1))) == [[keys, [-key for key in keys]]]
    with pytest.raises(ZeroDivisionError):
        list(loader(lambda key: 1 / key))


def test_a_data_set_that_draws_may_pad_to_the_longest_of_a_batch():
    class Padded(Made):
        def __getitems__(self, keys):
            return [torch.full([max(keys) + random.randrange(1)], key) for key in keys]

    ours, theirs = (lists(kind(Padded(None), 2)) for kind in KINDS)
    assert ours == theirs


def test_a_bad_item_of_a_data_set_that_reads_batches_is_named():
    class Rows(Made):
        def __getitems__(self, keys):
            return list(map(self.make, keys))

    with pytest.raises(SampleError, match=r"Rows\[1\]"):
        list(DataLoader(Rows(lambda key: 1 / (key - 1)), 3))


def test_an_iterable_data_set_goes_on_after_a_batch_that_cannot_be_collated():
    class Uneven(data.IterableDataset):
        def __iter__(self):
            return map(torch.ones, (1, 2, 3, 3))

    loop = iter(DataLoader(Uneven(), 2))
    with pytest.raises(RuntimeError, match="equal size"):
        next(loop)
    assert [batch.shape for batch in loop] == [(2, 3)]


def test_a_worker_that_is_stopped_first_finishes_its_item(tmp_path):
    def cached(key):
        os.kill(os.getpid(), signal.SIGTERM)  # as when a script breaks out of its loop
        return (tmp_path / "cache").write_text("whole")

    with pytest.raises(RuntimeError, match="worker"):
        list(DataLoader(Made(cached, 1), num_workers=1))
    assert (tmp_path / "cache").read_text() == "whole"


def test_a_packed_sequence_keeps_its_sizes_on_the_host():
    (batch,) = DataLoader([torch.ones(2), torch.ones(1)], 2, collate_fn=torch.nn.utils.rnn.pack_sequence, device="meta")
    assert batch.data.is_meta and batch.batch_sizes.tolist() == [2, 1]
