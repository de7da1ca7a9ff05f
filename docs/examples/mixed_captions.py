"""Two sets of image-text shards, mixed 70:30, filtered by score, tokenised and packed into rows.

The job is killed on three ranks and finished on two. It exits non-zero unless every sample that passes the filter came
exactly once, in the right shares, with its own picture. It is run in one process for each rank.

python mixed_captions.py
"""

import json
import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
import sample_data
from tokenizers import Tokenizer, models, pre_tokenizers

import pipeflow
from pipeflow import Loader, fn, pipeline_def, samplers

WEIGHTS = {"web": 70, "curated": 30}
WORDS = ["[PAD]", "red", "green", "blue", "a", "very", "picture"]
CAPACITY, LEAST_SCORE = 128, 0.28


def tokenizer():
    """A real job would load one, with transformers.AutoTokenizer.from_pretrained."""
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, unk_token="[PAD]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return words


def read(folder, **options):
    shards = {"paths": f"{folder}/*.tar", "shard_sizes": f"{folder}/sizes.json"}
    return fn.readers.webdataset(**shards, ext=["jpg", "txt", "json"], **options)


@pipeline_def(batch_size=256)
def facts(folder):
    _, text, meta = read(folder)
    return fn.tokenize(text, tokenizer()).shape()[0], fn.decoders.json(meta, "similarity")


@pipeline_def(batch_size=2, seed=0)
def rows(root, lengths, rank, ranks):
    sources = []
    for name in WEIGHTS:
        sampler = samplers.Packed(lengths[name], capacity=CAPACITY, within=samplers.ShardShuffle(window=2))
        sources.append(read(root / name, sampler=sampler, shard_id=rank, num_shards=ranks))
    jpegs, text, meta = fn.interleave(sources, weights=list(WEIGHTS.values()))
    jpegs, text = fn.keep_if((jpegs, text), fn.decoders.json(meta, "similarity") > LEAST_SCORE)
    tokens, segments, _ = fn.pack(fn.tokenize(text, tokenizer()))
    return tokens, segments, fn.resize(fn.decoders.image(jpegs), size=(32, 32))


def train(root, work, rank, ranks, killed_after):
    """One rank. In place of training a model, it notes each sample, and whether its caption names its colour."""
    lengths = {name: pipeflow.scan(facts(root / name))[0] for name in WEIGHTS}  # the ranks share this work
    loader = Loader(rows(root, lengths, rank, ranks))
    if killed_after is None:
        loader.load_state_dict(json.loads((work / "state.json").read_text()))
    for step, (tokens, segments, images) in enumerate(loader, 1):
        info = loader.info
        with open(work / f"{rank}-of-{ranks}.log", "a") as log:
            for n, row in enumerate(info.rows[: info.valid]):
                caption = tokens[row][segments[row] == 1 + (info.rows[:n] == row).sum()]
                matches = caption[-2] == 1 + images[n].mean(axis=(0, 1)).argmax()
                print(info.source_ids[n], info.indices[n], int(matches), file=log)
        if step == killed_after:
            if rank == 0:
                (work / "state.json").write_text(json.dumps(loader.state_dict()))
            os.kill(os.getpid(), signal.SIGKILL)


def launch(root, work, ranks, killed_after=None):
    context = multiprocessing.get_context("spawn")
    jobs = [context.Process(target=train, args=(root, work, rank, ranks, killed_after)) for rank in range(ranks)]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()


def main():
    root = sample_data.make("captions")
    scores = [pipeflow.scan(facts(root / name))[1] for name in WEIGHTS]
    with tempfile.TemporaryDirectory() as work:
        launch(root, Path(work), ranks=3, killed_after=5)
        launch(root, Path(work), ranks=2)
        seen = np.concatenate([np.loadtxt(log, int, ndmin=2) for log in Path(work).glob("*.log")])

    # The sets have 700 and 300 samples, so an epoch at 70:30 goes through each once.
    passing = [[source, int(i)] for source, own in enumerate(scores) for i in np.flatnonzero(own > LEAST_SCORE)]
    exact = sorted(seen[:, :2].tolist()) == passing
    print(f"{len(seen)} samples came and {len(passing)} pass the filter; each came exactly once: {exact}")
    print(f"{seen[:, 2].mean():.0%} of the captions name the colour of their picture")
    sys.exit(not (exact and seen[:, 2].all()))


if __name__ == "__main__":
    main()
