import numpy as np
import pytest

from pipeflow import GraphError, Loader, fn, pipeline_def
from pipeflow.testing import run_on

WORDS = ["café", "caf", "", "cafés", "Café", "café"]


@pytest.mark.parametrize("word", ["café", "", "café".encode()])
def test_a_whole_text_is_compared_with_a_string(word):
    texts = [np.frombuffer(each.encode(), np.uint8) for each in WORDS]
    same, different = run_on(lambda text: (text == word, word != text), texts)
    expected = [word in (each, each.encode()) for each in WORDS]
    assert np.array(same).tolist() == (~np.array(different)).tolist() == expected


def test_samples_are_filtered_by_a_word_in_their_metadata():
    @pipeline_def(batch_size=3)
    def safe():
        rows = [f'{{"n": {n}, "nsfw": "{word}"}}' for n, word in enumerate(["no", "no", "yes"])]
        meta = fn.decoders.json(fn.readers.dataset(rows), {"n": int, "nsfw": str})
        return fn.keep_if(meta["n"], (meta["n"] > 0) & (meta["nsfw"] != "yes"))

    with Loader(safe()) as loader:
        assert [batch.tolist() for batch in loader] == [[1]]


@pytest.mark.parametrize(
    ("graph", "message"), [(lambda x: x != "cat", "A label is the number"), (lambda x: x["cat"], "fn.decoders.json")]
)
def test_a_string_is_refused_where_it_means_nothing(graph, message):
    with pytest.raises(GraphError, match=message):
        pipeline_def(lambda: graph(fn.readers.dataset([np.arange(2)])), batch_size=1)().build()
