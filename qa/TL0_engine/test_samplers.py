"""`sampler=`, and promises 1 to 4 under each."""

import itertools
import json
import time
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeflow import DatasetError, GraphError, Loader, SampleWarning, StateError, fn, pipeline_def, samplers
from pipeflow.sampling.tables import stable_order
from qa.support.engine import (
    apply,
    batch_sizes,
    epoch_labels,
    flat,
    lengths,
    numbers,
    rank_counts,
    rank_loaders,
    valid_labels,
)
from qa.support.files import run_python

ONCE_EACH = {
    "indices": lambda n: samplers.Indices(range(n)[::-1]),
    "weighted": lambda n: samplers.Weighted(np.arange(1, n + 1), replacement=False),
    "balanced": lambda n: samplers.ClassBalanced(),  # every sample is a class
    "buckets": lambda n: samplers.Buckets(np.arange(n) % 7, boundaries=[1, 4]),
    "contiguous": lambda n: samplers.ContiguousShards(),
    "blocks": lambda n: samplers.BlockShuffle(4, window=2),
    "shards": lambda n: samplers.ShardShuffle(2, shard_sizes=np.bincount(np.arange(n) ** 2 % 11)),
    "budget": lambda n: samplers.Budget(np.arange(n) % 7 + 0.5, max_total=12),
    "budget in blocks": lambda n: samplers.Budget(np.arange(n) % 7, max_total=12, within=samplers.BlockShuffle(3, 2)),
    "distributed": lambda n: samplers.Distributed(seed=3),
}
layouts = st.tuples(batch_sizes, rank_counts)


def loaders(length, sampler, batch_size, ranks, *graph, shuffle=True, **options):
    reader = {"sampler": sampler, "random_shuffle": shuffle and sampler.keyed_by_reader}
    return rank_loaders(length, ranks, *graph, batch_size=batch_size, threads=1, reader=reader, **options)


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("kind", ONCE_EACH)
@settings(max_examples=15)
@given(lengths, layouts, st.sampled_from(["partial", "pad"]))
def test_epochs_are_exact_and_ranks_in_step(kind, length, layout, last_batch):
    ranks = loaders(length, ONCE_EACH[kind](length), *layout, last_batch=last_batch)
    for _ in range(2):
        seen = []
        for loader in ranks:
            promised, before, sizes = loader.samples_left, len(seen), []
            for batch in loader:
                seen += batch[: loader.info.valid, 0].tolist()
                sizes.append(len(batch))
            assert len(sizes) == len(ranks[0]) and len(seen) - before == promised
            full = last_batch == "pad" and not kind.startswith("budget")  # whose batches are filled by length
            assert min(sizes) >= (layout[0] if full else 1) and max(sizes) <= layout[0]
        assert sorted(seen) == list(range(length))


@pytest.mark.parametrize("kind", ONCE_EACH)
@settings(max_examples=20)
@given(lengths, st.lists(st.tuples(layouts, st.integers(0, 5)), min_size=1, max_size=3), layouts)
def test_resuming_again_and_again_on_other_ranks_repeats_and_misses_nothing(kind, length, runs, last):
    def draw(labels):
        return apply(lambda label, generator: [label, generator.random()], labels)

    def rows(loader, steps=None):
        return flat(batch[: loader.info.valid].tolist() for batch in itertools.islice(loader, steps))

    seen, state = [], None
    for layout, steps in [*runs, (last, None)]:
        ranks = loaders(length, ONCE_EACH[kind](length), *layout, draw, seed=0)
        for loader in ranks:
            if state:
                loader.load_state_dict(state)
            seen += rows(loader, steps)
        if (state := saved(ranks[-1]))["epoch"]:
            break
    (alone,) = loaders(length, ONCE_EACH[kind](length), 64, 1, draw)
    assert sorted(seen) == sorted(rows(alone))  # the draws too


@pytest.mark.parametrize("kind", ONCE_EACH)
@pytest.mark.parametrize("last_batch", ["partial", "drop", "pad"])
def test_resuming_on_the_same_ranks_is_as_if_uninterrupted(kind, last_batch):
    first, second = (loaders(50, ONCE_EACH[kind](50), 3, 2, last_batch=last_batch)[1] for _ in range(2))
    running = iter(first)
    list(itertools.islice(running, 2))
    second.load_state_dict(saved(first))
    assert valid_labels(second) + valid_labels(second) == valid_labels(first, running) + valid_labels(first)


@given(st.lists(st.floats(allow_nan=False) | st.sampled_from([1.0, 1 + 2**-52, 0.0, -0.0]), min_size=1))
def test_the_quick_sort_of_floats_is_numpys_stable_one(values):
    assert stable_order(np.array(values)).tolist() == np.argsort(values, kind="stable").tolist()


def test_shards_are_mixed_a_window_at_a_time_and_neighbours_have_one_in_common():
    sampler = samplers.ShardShuffle(3, shard_sizes=[10] * 20)
    ranks = [np.array(flat(valid_labels(loader))) // 10 for loader in loaders(200, sampler, 8, 3)]
    assert sum(len(set(shards)) for shards in ranks) == 22
    for shards in ranks:
        open_at_once = [len(set(shards[: n + 1]) & set(shards[n:])) for n in range(len(shards))]
        assert max(open_at_once) == 3


def test_a_table_is_made_once_an_epoch():
    epochs = []

    @dataclass(frozen=True, eq=False)
    class Slow(samplers.Weighted):
        def order(self, size, draws):
            epochs.append(draws.epoch)
            time.sleep(0.05)  # so that the other lanes come to need it meanwhile
            return super().order(size, draws)[::-1]

    plain = flat(valid_labels(Loader(numbers(40, reader={"sampler": samplers.Weighted(range(40))}))))
    assert flat(valid_labels(Loader(numbers(40, reader={"sampler": Slow(range(40))})))) == plain[::-1]
    assert epochs.count(0) == 1


def test_a_state_from_another_sampler_is_refused():
    others = [samplers.Weighted([1, 2, 3]), samplers.Weighted([1, 2, 4]), samplers.Indices([0, 1, 2]), None]
    for then, now in itertools.permutations([Loader(numbers(3, reader={"sampler": other})) for other in others], 2):
        with pytest.raises(StateError, match="different sampler"):
            now.load_state_dict(saved(then))


@pytest.mark.parametrize(
    "stretches", [[], [None], [[1, 2, 2, "partial"]], [[0, 3, 2, "partial"]], [[0, 0, 2, "partial"]], [[0, 2, 2, "x"]]]
)
def test_damaged_stretches_are_refused(stretches):
    loader = loaders(20, samplers.ContiguousShards(), 2, 2)[0]
    next(iter(loader))
    with pytest.raises(StateError, match="damaged"):
        loader.load_state_dict(saved(loader) | {"stretches": stretches})


def test_indices_keep_their_order_and_repeats():
    pipe = numbers(10, reader={"sampler": samplers.Indices([7, 7, 2, 9, 0]), "name": "R"})
    assert pipe.epoch_size("R") == 5
    assert flat(pipe.run()[0].as_array()[:, 0] for _ in range(2)) == [7, 7, 2, 9, 0, 7, 7, 2]


def test_weights_are_followed():
    weights = np.array([1, 0, 2, 5, 0])
    (loader,) = loaders(5, samplers.Weighted(weights, 8000), 1000, 1)
    first, second = epoch_labels([loader]), epoch_labels([loader])
    assert first != second and not {1, 4} & set(first)
    np.testing.assert_allclose(np.bincount(first, minlength=5), weights * 1000, atol=4 * np.sqrt(8000 / 4))


def test_weights_without_replacement_are_successive_draws():
    weights, sampler = np.array([1, 2, 5, 0]), samplers.Weighted([1, 2, 5, 0], 2, replacement=False)
    counts = Counter(tuple(sampler.order(4, samplers.Draws(epoch, 0, False))) for epoch in range(4000))
    assert set(counts) == set(itertools.permutations(range(3), 2))
    for (first, second), count in counts.items():
        expected = 4000 * weights[first] / 8 * weights[second] / (8 - weights[first])
        assert abs(count - expected) < 4 * np.sqrt(expected)


def test_classes_are_balanced_and_large_ones_vary():
    labels = np.array(["common"] * 90 + ["rare"] * 3 + ["other"] * 7)
    ranks = loaders(100, samplers.ClassBalanced(labels, num_samples=90), 5, 3)
    first, second = np.array(epoch_labels(ranks)), epoch_labels(ranks)
    assert set(Counter(labels[first]).values()) == {30}
    assert len(set(first[first < 90])) == 30 and set(first) != set(second)
    assert {Counter(first)[rare] for rare in (90, 91, 92)} == {10}
    assert len(set(labels[first[:30]])) == 3  # with as many ranks as classes, a rank still sees them all


@settings(max_examples=30)
@given(st.integers(45, 200), layouts, st.sampled_from(["partial", "pad", "drop"]))
def test_a_step_holds_one_bucket_on_all_ranks(length, layout, last_batch):
    keys = np.where(np.arange(length) < 45, 0, np.arange(length) % 5)
    ranks = loaders(length, samplers.Buckets(keys, boundaries=[1, 2, 3, 4]), *layout, last_batch=last_batch)
    steps = [np.concatenate(batches)[:, 0] for batches in zip(*ranks, strict=True)]
    assert {len(set(keys[step])) for step in steps} == {1}
    if last_batch == "drop":
        span = layout[0] * layout[1]
        assert len(set(flat(steps))) == len(steps) * span == (np.bincount(keys) // span * span).sum()


def test_buckets_default_to_quantiles_and_are_interleaved():
    (loader,) = loaders(400, samplers.Buckets(np.arange(400) ** 2, num_buckets=4), 10, 1)
    buckets = [set(np.array(batch) // 100) for batch in valid_labels(loader)]
    assert {len(bucket) for bucket in buckets} == {1} and set.union(*buckets[:10]) == {0, 1, 2, 3}


def test_run_and_replacements_keep_to_the_bucket():
    reader = {"sampler": samplers.Buckets(np.arange(30) % 3, num_buckets=3), "random_shuffle": True}
    pipe = numbers(30, lambda x: apply(lambda n, _: n + 0 // (n != 4), x), reader=reader, on_error="replace")
    with pytest.warns(SampleWarning):
        batches = [pipe.run()[0].as_array() for _ in range(36)]
    assert {(len(batch), len(np.unique(batch % 3))) for batch in batches} == {(4, 1)}


@given(lengths, layouts, st.booleans())
@settings(max_examples=25)
def test_contiguous_shards(length, layout, shuffle):
    for rank, loader in enumerate(loaders(length, samplers.ContiguousShards(), *layout, shuffle=shuffle)):
        taken, own = epoch_labels([loader]), range(rank * length // layout[1], (rank + 1) * length // layout[1])
        assert (sorted(taken) if shuffle else taken) == list(own)
        assert not shuffle or len(own) < 8 or taken != list(own)


def test_contiguous_shards_pad_with_their_own_samples():
    loader = loaders(14, samplers.ContiguousShards(), 3, 4, last_batch="pad", shuffle=False)[2]
    assert flat(batch[:, 0].tolist() for batch in loader) == [7, 8, 9, 9, 9, 9]


def test_block_shuffle_reads_few_blocks_at_a_time_and_each_on_one_rank():
    ranks = loaders(600, samplers.BlockShuffle(10, window=3), 6, 2)
    first, second = (np.array(epoch_labels(ranks)) for _ in range(2))
    windows = first.reshape(-1, 30) // 10
    assert {len(set(window)) for window in windows} == {3}
    assert np.mean(np.diff(windows) != 0) > 0.5
    assert set(first[:300]) != set(second[:300])


def test_distributed_gives_torchs_indices_without_torch():
    code = """
        import sys
        from pipeflow import samplers
        from qa.support.engine import flat, rank_loaders
        ranks = rank_loaders(10, 3, reader={"sampler": samplers.Distributed(), "random_shuffle": False})
        print(*("".join(str(row[0]) for row in flat(loader)) for loader in ranks), "torch" in sys.modules)
    """
    assert run_python(code)[0] == "4502 1384 7961 False\n"


def torch_batches(length, batch_size, rank, ranks, epoch=0, drop_batch=False, **options):
    data = pytest.importorskip("torch").utils.data
    sampler = data.DistributedSampler(range(length), ranks, rank, **options)
    sampler.set_epoch(epoch)
    return list(data.BatchSampler(sampler, batch_size, drop_batch))


@pytest.mark.parametrize(("rank", "batch_size"), [(2, 1), (2, 32), (7, 32)])
@pytest.mark.parametrize("shuffle", [False, True])
def test_sixty_thousand_samples_against_torch(rank, batch_size, shuffle):
    reader = {"shard_id": rank, "num_shards": 8, "sampler": samplers.Distributed(seed=5) if shuffle else None}
    loader = Loader(numbers(60_000, batch_size=batch_size, threads=1, reader=reader))
    assert valid_labels(loader) == torch_batches(60_000, batch_size, rank, 8, shuffle=shuffle, seed=5)


@settings(max_examples=60)
@given(lengths, layouts, st.integers(0, 2**40), st.integers(0, 3), st.booleans(), st.booleans(), st.booleans())
def test_distributed_against_torch(length, layout, seed, epoch, shuffle, drop_last, drop_batch):
    options = {"shuffle": shuffle, "seed": seed, "drop_last": drop_last}
    expected = [torch_batches(length, layout[0], r, layout[1], epoch, drop_batch, **options) for r in range(layout[1])]
    arguments, last_batch = (length, samplers.Distributed(**options), *layout), "drop" if drop_batch else "partial"
    if not expected[0]:
        with pytest.raises(ValueError, match="leaves nothing"):
            loaders(*arguments, last_batch=last_batch)
        return
    for loader, batches in zip(loaders(*arguments, last_batch=last_batch), expected, strict=True):
        loader.set_epoch(epoch)
        assert [batch[:, 0].tolist() for batch in loader] == batches and len(loader) == len(batches)


@pipeline_def(batch_size=4, num_threads=1)
def pair(first, second, labels=None):
    files = [__file__] * 8
    return fn.readers.file(files=files, sampler=first)[1], fn.readers.file(files=files, labels=labels, sampler=second)[
        1
    ]


def test_readers_with_one_sampler_stay_paired_or_are_refused():
    blocks, balanced = samplers.BlockShuffle(2), samplers.ClassBalanced()
    assert all((first == second).all() for first, second in Loader(pair(blocks, blocks)))
    for pipe in pair(None, blocks), pair(balanced, balanced, [0, 1] * 4):
        with pytest.raises(DatasetError, match="must have the same sampler"):
            pipe.build()


@dataclass(frozen=True, eq=False)
class Rotation(samplers.Ordering):
    modulus: int

    def order(self, size, draws):
        return (np.arange(size) + draws.epoch) % self.modulus


def test_labels_may_be_a_column_of_strings():
    labels = np.array(["cat"] * 7 + ["dog"], object)
    assert epoch_labels(loaders(8, samplers.ClassBalanced(labels), 4, 1)).count(7) == 4


def test_an_orderings_fingerprint_is_of_its_arrays_contents():
    @dataclass(frozen=True, eq=False)
    class Own(samplers.Ordering):
        keys: object

    @dataclass(repr=False)
    class Tensor:
        values: list

        def __array__(self, *arguments, **options):
            return np.array(self.values, object)

    keys = [Tensor([f"{n}{n}" for n in order]) for order in ((1, 2), (1, 2), (2, 1))]
    first, same, other = (Own(key).fingerprint() for key in keys)
    assert first == same != other


def test_an_ordering_of_ones_own_is_used_and_checked():
    loader = Loader(numbers(3, reader={"sampler": Rotation(3)}))
    assert valid_labels(loader) + valid_labels(loader) == [[0, 1, 2], [1, 2, 0]]
    loader = Loader(numbers(3, reader={"sampler": Rotation(4)}))
    loader.set_epoch(1)
    with pytest.raises(ValueError, match="3 integers from 0 to 2"):
        list(loader)


MISTAKES = {
    "names sample 4": lambda: samplers.Indices([4]),
    "names sample -1": lambda: samplers.Indices([-1]),
    "one or more integers": lambda: samplers.Indices([0.5]),
    "3 weights, but the data set has 4": lambda: samplers.Weighted([1, 2, 3]),
    "not negative": lambda: samplers.Weighted([1, -1, 1, 1]),
    "one must be positive": lambda: samplers.Weighted([0] * 4),
    "4 samples cannot be drawn from 3": lambda: samplers.Weighted([1, 0, 1, 1], replacement=False),
    "num_samples must be a positive": lambda: samplers.ClassBalanced(num_samples=0),
    "give the sampler keys=": lambda: samplers.Buckets(),
    "ascending": lambda: samplers.Buckets(range(4), boundaries=[2, 1]),
    "not both": lambda: samplers.Buckets(range(4), boundaries=[2], num_buckets=2),
    "block_size must be a positive": lambda: samplers.BlockShuffle(None),
    "use samplers.Indices": lambda: [0, 1],
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_explained(message):
    with pytest.raises(ValueError, match=message):
        numbers(4, reader={"sampler": MISTAKES[message]()}).build()


def test_the_readers_shuffle_is_not_ignored_under_distributed():
    with pytest.raises(GraphError, match="its own shuffle and seed"):
        numbers(4, reader={"sampler": samplers.Distributed(shuffle=False), "random_shuffle": True})
