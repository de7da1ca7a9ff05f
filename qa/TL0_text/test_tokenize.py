import re
import tarfile
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

import pipeflow
from pipeflow import GraphError, Loader, SampleError, SampleWarning, fn, types
from pipeflow.testing import run_on
from qa.support import ROOT
from qa.support.stored import cache, pipeline  # noqa: F401
from qa.support.text import CAPTIONS, tokenizer


def tokenized(tokenizer, texts=CAPTIONS, **options):
    samples = [np.frombuffer(text.encode(), np.uint8) for text in texts]
    outputs = run_on(lambda text: fn.tokenize(text, tokenizer, **options), samples)
    lists = lambda output: [sample.tolist() for sample in output]  # noqa: E731
    return tuple(map(lists, outputs)) if isinstance(outputs, tuple) else lists(outputs)


def wrapped(**options):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=tokenizer(), pad_token="<pad>", **options)


@pytest.mark.parametrize("special", [True, False])
def test_ids_are_ragged_and_are_the_librarys(special):
    core = tokenizer()
    expected = [core.encode(text, add_special_tokens=special).ids for text in CAPTIONS]
    assert len(set(map(len, expected))) > 3
    assert tokenized(core, add_special_tokens=special, dtype=types.UINT16) == expected
    core.enable_padding()  # to the longest of a batch, as many saved tokenizers are set to
    assert tokenized(core, add_special_tokens=special) == expected


@pytest.mark.parametrize("side", ["right", "left"])
def test_truncation_and_padding_are_the_librarys(side):
    core, oracle = tokenizer(), tokenizer()
    oracle.enable_truncation(12, direction=side)
    oracle.enable_padding(length=12, pad_id=2, direction=side)
    encodings = oracle.encode_batch(CAPTIONS)
    expected = [e.ids for e in encodings], [e.attention_mask for e in encodings]
    assert tokenized(oracle, return_attention_mask=True) == expected
    assert tokenized(oracle, truncation=False, padding=False) == [e.ids for e in core.encode_batch(CAPTIONS)]
    assert oracle.padding["length"] == oracle.truncation["max_length"] == 12
    if side == "right":
        assert tokenized(core, max_length=12, padding=True, pad_id=2, return_attention_mask=True) == expected
        assert core.truncation is None and expected[0][2][-1] == 1


def test_special_tokens_in_the_text_stay_text_if_the_tokenizer_is_so_set():
    core = tokenizer()
    core.encode_special_tokens = True
    (ids,) = tokenized(core, ["an <end>"])
    assert ids == core.encode("an <end>").ids and ids.count(1) == 1


def test_a_byte_order_mark_is_no_part_of_the_text():
    assert tokenized(tokenizer(), ["\ufeffa cat"]) == [tokenizer().encode("a cat").ids]


@pytest.mark.slow  # importing transformers is
@pytest.mark.parametrize("side", ["right", "left"])
def test_a_tokenizer_of_transformers(side):
    theirs = wrapped(model_max_length=12, padding_side=side, truncation_side=side)
    assert tokenized(theirs) == theirs(CAPTIONS, verbose=False)["input_ids"]
    assert tokenized(theirs, max_length=7) == theirs(CAPTIONS, truncation=True, max_length=7)["input_ids"]
    clip = {"truncation": True, "padding": "max_length", "return_attention_mask": True}
    expected = theirs(CAPTIONS, **clip)
    assert tokenized(theirs, **clip) == (expected["input_ids"], expected["attention_mask"])


@pytest.mark.slow
def test_a_tokenizer_of_transformers_that_is_written_in_python():
    from transformers import ByT5Tokenizer

    assert tokenized(ByT5Tokenizer()) == [[byte + 3 for byte in text.encode()] + [1] for text in CAPTIONS]


@pytest.mark.parametrize("make", [tokenizer, pytest.param(wrapped, marks=pytest.mark.slow)])
def test_a_scan_of_lengths_is_kept_until_the_tokenizer_changes(make, cache):  # noqa: F811
    own = make()

    def lengths(**options):
        pipe = pipeline(lambda: fn.tokenize(fn.readers.dataset(CAPTIONS), own, **options).shape()[0])
        first, second = pipeflow.scan(pipe).tolist(), pipeflow.scan(pipe).tolist()
        assert first == second
        return first, len(list(cache.glob("scans/*")))

    before = [len(encoding) for encoding in tokenizer().encode_batch(CAPTIONS)]
    assert lengths() == lengths() == (before, 1)
    assert lengths(max_length=5) == ([min(n, 5) for n in before], 2)
    own.add_tokens([CAPTIONS[0]])
    assert lengths() == ([3, *before[1:]], 3)


def test_a_scan_with_a_tokenizer_that_samples_is_not_kept(cache):  # noqa: F811
    pipeflow.scan(pipeline(lambda: fn.tokenize(fn.readers.dataset(CAPTIONS), tokenizer(dropout=0.5))))
    assert not list(cache.glob("scans/*"))


def test_a_text_that_cannot_be_tokenised_costs_one_sample():
    words = Tokenizer(models.WordLevel({"a": 0, "b": 1}, unk_token="absent"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    texts = [b"a b", b"\xff", b"a c", b"a a a", b"b a"]
    pipe = pipeline(
        lambda: fn.tokenize(fn.readers.dataset(texts), words, max_length=2, truncation=False), on_error="skip"
    )
    with Loader(pipe) as loader, pytest.warns(SampleWarning):
        assert next(iter(loader)).tolist() == [[0, 1], [1, 0]]
    assert [error.index for error in pipe.failures] == [1, 2, 3]


def test_padding_does_not_cut_a_text_short_unasked():
    with pytest.raises(SampleError, match="truncation=True"):
        tokenized(tokenizer(), max_length=12, padding=True, truncation=False, pad_id=2)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"padding": "longest"}, "fn.pad"),
        ({"padding": True}, "need max_length"),
        ({"truncation": True}, "need max_length"),
        ({"padding": True, "max_length": 9}, "pad_id"),
        ({"max_length": 0}, "positive"),
        ({"max_length": 2}, "no room"),
        ({"dtype": types.UINT8}, "ids up to"),
        ({"dtype": types.FLOAT}, "integer"),
        ({"tokenizer": "gpt2"}, "from_pretrained"),
    ],
)
def test_mistakes_are_found_while_tracing(options, complaint):
    with pytest.raises(GraphError, match=complaint):
        tokenized(**{"tokenizer": tokenizer()} | options)


def test_the_example_in_the_documentation(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tokenizer().save("tokenizer.json")
    (tmp_path / "shards").mkdir()
    with tarfile.open("shards/0.tar", "w") as shard:
        for n in range(10):
            for ending, text in ("txt", "z " * 99 if n == 9 else "a cat"), ("json", f'{{"similarity": 0.{n}}}'):
                Path(f"{n}.{ending}").write_text(text)
                shard.add(f"{n}.{ending}")
    exec(
        re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "text.md").read_text(), re.DOTALL)[0], {"__name__": "page"}
    )
    assert capsys.readouterr().out.splitlines() == ["(4, 77)", "(2, 77)"]  # samples 3 to 8
