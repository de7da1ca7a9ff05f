import json
import re

import numpy as np
import pytest

from pipeflow import GraphError, Loader, SampleError, SampleWarning, fn, types
from pipeflow.testing import run_on
from qa.support.stored import pipeline

# The fields that img2dataset writes, and some nested ones.
META = [
    {"similarity": 0.31, "key": "000000001", "width": 256, "caption": "a café 猫", "ok": True, "error_message": None}
    | {"hash": -(2**62) - 1, "faces": [{"box": [1, 2.5, 3, 4]}], "scores.clip": {"l14": 7}, "boxes": [[1, 2], [3, 4]]},
    {"similarity": 1, "key": "000000002", "width": 512.0, "caption": "", "ok": False, "error_message": "late"}
    | {"hash": 5, "faces": [{"box": []}], "scores.clip": {"l14": 8}, "boxes": []},
]


def decoded(documents, *arguments, **options):
    samples = [np.frombuffer(d if isinstance(d, bytes) else json.dumps(d).encode(), np.uint8) for d in documents]

    def graph(data):
        outputs = fn.decoders.json(data, *arguments, **options)
        return tuple(outputs.values()) if isinstance(outputs, dict) else outputs

    return run_on(graph, samples)


@pytest.mark.parametrize(
    ("key", "kind", "dtype", "expected"),
    [
        ("similarity", None, "float32", [np.float32(0.31), 1]),
        ("similarity", types.FLOAT64, "float64", [0.31, 1]),
        ("width", types.INT16, "int16", [256, 512]),
        ("hash", int, "int64", [-(2**62) - 1, 5]),
        ("ok", bool, "bool", [True, False]),
        ("caption", str, "uint8", [list("a café 猫".encode()), []]),
        ("faces.0.box", list[float], "float32", [[1, 2.5, 3, 4], []]),
        ("scores.clip.l14", int, "int64", [7, 8]),
        ("boxes", list[list[np.uint8]], "uint8", [[[1, 2], [3, 4]], []]),
    ],
)
def test_each_kind_of_field(key, kind, dtype, expected):
    samples = decoded(META, key, dtype=kind)
    assert [sample.tolist() for sample in samples] == expected and {str(s.dtype) for s in samples} == {dtype}


def test_several_fields_come_as_they_were_asked_for():
    widths, scores = decoded(META, ["width", "similarity"])
    assert (widths[1], scores[1]) == (512, 1)
    reader = lambda: fn.decoders.json(fn.readers.dataset([json.dumps(m) for m in META]), {"width": int, "ok": bool})  # noqa: E731
    with Loader(pipeline(reader)) as loader:
        assert [output.tolist() for output in next(iter(loader))] == [[256, 512], [True, False]]


def test_defaults_stand_in_for_missing_null_and_nan_but_not_for_zero():
    documents = [{}, {"a": None, "t": None}, {"a": np.nan, "t": np.nan}, {"a": 0, "t": ""}, {"a": 3, "t": "x"}]
    numbers, texts, lists = decoded(
        documents, {"a": int, "t": str, "l.m": list[int]}, default={"a": -1, "t": "none", "l.m": (1, 2)}
    )
    assert list(map(int, numbers)) == [-1, -1, -1, 0, 3]
    assert [text.tobytes() for text in texts] == [b"none"] * 3 + [b"", b"x"]
    assert [sample.tolist() for sample in lists] == [[1, 2]] * 5
    assert np.isnan(decoded([{}], "a", default=np.nan)[0])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_document_as_editors_save_it(encoding):
    text = json.dumps(META[0], indent=4, ensure_ascii=False).replace("\n", "\r\n") + "\r\n"
    assert decoded([text.encode(encoding)], "caption", dtype=str)[0].tobytes().decode() == "a café 猫"


@pytest.mark.parametrize(
    ("document", "kind", "complaint"),
    [
        ({"Score": 1}, float, "'score' is missing, null or NaN, and has no default. Did you mean 'Score'?"),
        ({"score": None}, float, "missing, null"),
        ({"score": "0.3"}, float, "is '0.3', which is not a number"),
        ({"score": [1]}, float, "not a number"),
        ({"score": 1e39}, float, "what float32 can hold"),
        ({"score": 10**400}, types.FLOAT64, "what float64 can hold"),
        ({"score": 1.5}, int, "what int64 can hold"),
        ({"score": np.inf}, int, "what int64 can hold"),
        ({"score": 256}, np.uint8, "what uint8 can hold"),
        ({"score": 2}, bool, "what bool can hold"),
        ({"score": 2}, str, "not text"),
        ({"score": "\ud83d"}, str, "surrogates"),
        ({"score": 2}, list[int], "not a list"),
        ({"score": [1, None]}, list[int], "not a list of numbers"),
        ({"score": [[1], [2, 3]]}, list[list[int]], "equally long"),
        (b"", float, "it is empty"),
        (b'{"score": 1', float, "not JSON"),
        (b"[" * 100_000, float, "not JSON"),
        (b"3", float, "has no fields"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_value_fails_its_sample(document, kind, complaint):
    with pytest.raises(SampleError, match=re.escape(complaint)):
        decoded([document], "score", dtype=kind)


def test_one_bad_document_costs_one_sample():
    documents = ['{"a": 1}', "{", '{"a": 3}']
    pipe = pipeline(lambda: fn.decoders.json(fn.readers.dataset(documents), "a"), on_error="skip")
    with Loader(pipe) as loader, pytest.warns(SampleWarning, match=r"list\[1\]"):
        assert next(iter(loader)).tolist() == [1, 3]


@pytest.mark.parametrize(
    ("fields", "options", "complaint"),
    [
        ([], {}, "at least one"),
        ("a", {"default": {"b": 1}}, "not among the fields"),
        ("a", {"default": "x"}, "default does not fit"),
        ("a", {"dtype": int, "default": np.nan}, "default does not fit"),
        ({"a": list[str]}, {}, "lists of text"),
        ({"a": dict}, {}, "not a supported"),
        ([3], {}, "named by a string"),
    ],
)
def test_mistakes_are_found_while_tracing(fields, options, complaint):
    with pytest.raises(GraphError, match=complaint):
        decoded(META, fields, **options)
