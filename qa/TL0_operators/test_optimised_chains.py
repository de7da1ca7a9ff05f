"""Promise 7: optimising never changes the result by more than one uint8 level."""

import random
import tempfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeflow import fn, types
from qa.support.chains import apply_chain, largest_difference, random_files, random_step
from qa.support.conformance import assert_same, one_epoch, picture
from qa.support.imaging import encode, pipeline_over, run_files, write_files


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(
    seed=st.integers(0, 2**32),
    length=st.integers(1, 6),
    count=st.integers(3, 12),
    batch_size=st.integers(2, 7),
    ranks=st.integers(1, 3),
    threads=st.integers(1, 3),
)
def test_random_chains(seed, length, count, batch_size, ranks, threads):
    rng = random.Random(seed)
    steps = [random_step(rng) for _ in range(length)]
    with tempfile.TemporaryDirectory() as folder:
        paths = write_files(folder, random_files(rng, count))

        def run(reader=None, **options):
            return one_epoch(pipeline_over(paths, lambda encoded: apply_chain(steps, encoded), reader, **options))

        _, plain = run(optimize=False, batch_size=count, num_threads=1)
        seen = set()
        for rank in range(ranks):
            outputs = run({"shard_id": rank, "num_shards": ranks}, batch_size=batch_size, num_threads=threads)
            for position, sample in zip(*outputs, strict=True):
                assert largest_difference(sample, plain[position.item()]) <= 1, (position, steps)
                seen.add(position.item())
    assert seen == set(range(count))


@pytest.mark.parametrize(
    "graph",
    [
        lambda images: fn.resize(fn.resize(images, size=9), size=70),
        lambda images: fn.cast(fn.resize(images, size=130, interp_type=types.INTERP_LANCZOS3), dtype=types.FLOAT),
        lambda images: fn.cast(fn.cast(images, dtype=types.INT8), dtype=types.FLOAT),
        lambda images: fn.crop_mirror_normalize(fn.crop(images, crop=(99, 99), out_of_bounds_policy="pad"), mean=50),
        lambda images: fn.crop(fn.crop_mirror_normalize(images, pad_output=True), crop=(9, 9)),
        lambda images: fn.crop_mirror_normalize(fn.crop_mirror_normalize(images, pad_output=True), mean=9),
    ],
    ids=["two resizes", "overshoot", "clamp", "padding", "padded channels", "normalised channels"],
)
def test_what_fusion_must_keep(graph):
    files = [encode(picture(50, 60, noise=120), "PNG")]
    fused, plain = (run_files(files, lambda e: graph(fn.decoders.image(e)), optimize=flag) for flag in (True, False))
    assert_same(fused, plain, 1)


def test_the_plain_evaluation_recipe_becomes_one_stage(tmp_path):
    def graph(encoded):
        return fn.crop_mirror_normalize(fn.resize(fn.decoders.image(encoded), resize_shorter=32), crop=(28, 28))

    paths = write_files(tmp_path, [encode(picture(50, 60))])
    assert "decoders.image + resize + crop_mirror_normalize" in pipeline_over(paths, graph).explain()
    assert " + " not in pipeline_over(paths, graph, optimize=False).explain()
