"""What is shown or counted is the sample that it is said to be."""

import numpy as np
import pytest

from pipeflow import Pipeline, SampleWarning, fn
from pipeflow.inspection import preview
from qa.support.engine import apply, numbers


def test_a_mixed_sample_of_any_rank_is_found_without_a_loader():
    def mixed(labels):
        return fn.permute_batch(labels, indices=fn.batch_permutation())

    readers = [{"shard_id": rank, "num_shards": 2, "random_shuffle": True} for rank in range(2)]
    pipes = [numbers(7, lambda labels: fn.cat(labels, mixed(labels)), batch_size=3, reader=r) for r in readers]
    steps = [np.stack([pipe.run()[0].as_array() for pipe in pipes], axis=1) for _ in range(3)]
    for place, (index, partner) in enumerate(np.reshape(steps, (-1, 2)).tolist()):
        assert pipes[0].sample(index, place // 7).tolist() == [index, partner]


def failing_below_ten(label, generator):
    if label < 10:
        raise ValueError("bad")
    return label


@pytest.mark.parametrize(
    "lose", [lambda labels: fn.keep_if(labels, labels[0] > 9), lambda labels: apply(failing_below_ten, labels)]
)
def test_a_preview_does_not_show_a_stand_in_under_a_lost_samples_name(lose, monkeypatch):
    shown, original = {}, preview._cell

    def noting(graph, recorder, value, *rest):
        shown.setdefault(value.node.origin.operator, []).append((cell := original(graph, recorder, value, *rest)).lines)
        return cell

    monkeypatch.setattr(preview, "_cell", noting)
    numbers(20, lambda labels: lose(labels) + 100).preview(2)
    assert shown["readers.file"][-2:] == [["0"], ["1"]] and "operator +" not in shown


def test_a_profile_counts_the_failures_of_each_source():
    def fail_first(label, generator):
        return 1 / int(label > 0)

    with Pipeline(6, 1, seed=0) as pipe:
        sources = [fn.readers.dataset([np.array([n]) for n in range(3)]) for _ in range(2)]
        pipe.set_outputs(apply(fail_first, fn.interleave(sources)))
    with pytest.warns(SampleWarning, match="^2 samples failed") as caught:
        pipe.profile(seconds=0)
    assert caught[0].filename == __file__
