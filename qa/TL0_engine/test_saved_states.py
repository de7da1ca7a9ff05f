"""States that users have stored, and what may have become of them since."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeflow import Loader, StateError, fn, pipeline_def, samplers
from qa.support import ROOT
from qa.support.engine import flat

LENGTH = 11


def reading(**options):
    return lambda: fn.readers.dataset(range(LENGTH), **options)


GRAPHS = {
    "plain": lambda: fn.readers.file(files=["pyproject.toml"] * LENGTH, file_root=ROOT, random_shuffle=True)[1],
    "weighted": reading(sampler=samplers.Weighted(range(1, LENGTH + 1))),
    "buckets": reading(sampler=samplers.Buckets([n % 2 for n in range(LENGTH)], boundaries=[1]), random_shuffle=True),
    "external": lambda: fn.external_source(range(LENGTH), batch=False),
}


# Written by format version 1 after one batch of epoch 1, with the samples and draws that followed. Never edit these:
# if one fails, the change that made it fail breaks stored checkpoints.
STORED = {
    "plain": (
        """{"version": 1, "epoch": 1, "position": 3, "seed": 7, "length": 11, "step": [3, 1], "stretches": [],
        "readers": [{"fingerprint": "2664694c72de89b166f752da", "shuffle": true, "seed": 7, "sampler": ""}]}""",
        [[7, 0, 9, 6, 8, 3, 1, 2], [76, 47, 67, 32, 39, 22, 44, 72]],
    ),
    "weighted": (
        """{"version": 1, "epoch": 1, "position": 3, "seed": 7, "length": 11, "step": [3, 1], "stretches": [],
        "readers": [{"fingerprint": "cfcd49fe15a302fae11fcada", "shuffle": false, "seed": 7,
        "sampler": "Weighted 1813ec40f3bd30ae"}]}""",
        [[4, 9, 5, 9, 8, 10, 6, 10], [76, 47, 67, 32, 39, 22, 44, 72]],
    ),
    "buckets": (
        """{"version": 1, "epoch": 1, "position": 3, "seed": 7, "length": 11, "step": [3, 1],
        "stretches": [[0, 3, 1, "partial"]], "readers": [{"fingerprint": "cfcd49fe15a302fae11fcada", "shuffle": true,
        "seed": 7, "sampler": "Buckets 58820fc8874577da"}]}""",
        [[5, 7, 9, 6, 8, 2, 3, 1], [3, 76, 67, 32, 39, 72, 22, 44]],
    ),
    "external": (
        """{"version": 1, "epoch": 1, "position": 3, "seed": 7, "length": 0, "step": [3, 1], "stretches": [],
        "readers": []}""",
        [[3, 4, 5, 6, 7, 8, 9, 10], [76, 47, 67, 32, 39, 22, 44, 72]],
    ),
}


def loader_of(kind, seed=None):
    def graph():
        return GRAPHS[kind](), fn.random.uniform(values=list(range(100)))

    return Loader(pipeline_def(graph, batch_size=3, num_threads=1, seed=seed)())


def following(loader):
    """The samples of the next loop, and their draws."""
    batches = list(loader)
    return [flat(batch[n].ravel().astype(int).tolist() for batch in batches) for n in range(2)]


@pytest.mark.parametrize("kind", STORED)
def test_a_stored_state_is_still_read_and_written(kind):
    text, expected = STORED[kind]
    (restored := loader_of(kind)).load_state_dict(json.loads(text))
    assert following(restored) == expected
    (fresh := loader_of(kind, seed=7)).set_epoch(1)
    next(iter(fresh))
    assert fresh.state_dict() == json.loads(text)


def test_an_epoch_that_no_state_could_hold_is_refused():
    with pytest.raises(ValueError, match="above 2147483647"):
        loader_of("plain").set_epoch(2**31)


edges = st.sampled_from([-1, 2**24 - 1, 2**31 - 1, 2**31, 2**62 - 1, 2**63, 10**100, "drop", "pad", "wrap"])
scalars = st.integers(0, LENGTH + 1) | edges | st.none() | st.booleans() | st.floats() | st.text(max_size=3)
values = scalars | st.lists(scalars, max_size=4) | st.dictionaries(st.text(max_size=2), scalars, max_size=2)


@st.composite
def mangled(draw, value):
    """`value` with one part, at any depth, replaced, removed or repeated."""
    if not (value and isinstance(value, list | dict)):
        return draw(values)
    key, value = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value)))), value.copy()
    how = draw(st.sampled_from(["descend"] * 6 + ["replace", "remove", "repeat"]))
    if how == "remove":
        del value[key]
    elif how == "repeat" and isinstance(value, list):
        value.append(draw(mangled(value[key])))
    else:
        value[key] = draw(mangled(value[key]) if how == "descend" else values)
    return value


@pytest.fixture(scope="module", params=STORED)
def stored(request):
    with loader_of(request.param) as loader:
        yield loader, *STORED[request.param]


@settings(max_examples=100)
@given(data=st.data())
def test_a_mangled_state_is_a_position_or_is_refused_and_changes_nothing(stored, data):
    loader, text, expected = stored
    loader.load_state_dict(state := json.loads(text))
    for _ in range(data.draw(st.integers(1, 2))):
        state = data.draw(mangled(state))
    try:
        loader.load_state_dict(state)
    except StateError:
        assert following(loader) == expected
    else:
        assert (loader.epoch, loader.state_dict()["position"]) == (state["epoch"], state["position"])
        assert len(following(loader)[0]) == max(0, LENGTH - state["position"])
        assert len(following(loader)[0]) == LENGTH
