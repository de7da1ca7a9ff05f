"""Random graphs, made by feeding the examples in the operators' docstrings with each other's outputs."""

import ast
import json
import random
import warnings
from dataclasses import dataclass

import numpy as np

import pipeflow
from pipeflow import DataNode, ErrorBudgetExceeded, GraphError, Loader, Pipeline, fn, types
from pipeflow.graph.registry import entries
from qa.support.conformance import FILES, MADE_UP, assert_same, made_up

INPUTS = ("images", "labels", "encoded", *MADE_UP)
# Python's operators have no entry, but they fuse.
ARITHMETIC = ("images * 0.5 + 3", "255 - images", "images[::-1]", "images[:, ::2]", "audio * audio - 0.25")
BATCH_SIZE, EPOCHS = 3, 2


def inputs_of(example):
    return [name.id for name in ast.walk(ast.parse(example)) if isinstance(name, ast.Name) and name.id in INPUTS]


def examples(*packages):
    """Those that take an input, of the built-in operators in some packages or in all."""
    prefixes = tuple(f"pipeflow_operators.{package}" for package in packages) or "pipeflow"
    chosen = [entry for _, entry in sorted(entries.items()) if entry.function.__module__.startswith(prefixes)]
    return [*(example for entry in chosen for example in entry.examples if inputs_of(example)), *ARITHMETIC]


@dataclass(frozen=True)
class Script:
    """Assignments to run after `given`, and the names to output."""

    lines: tuple[str, ...]
    outputs: tuple[str, ...]

    def __str__(self):
        return "\n".join([*self.lines, f"return {', '.join(self.outputs)}"])

    def loader(self, root, **settings):
        with Pipeline(BATCH_SIZE, seed=7, on_error="skip", **settings) as pipe:
            names = given(root)
            exec("\n".join(self.lines), names)
            pipe.set_outputs(names["labels"], *(names[name] for name in self.outputs))
        return Loader(pipe)


def given(root):
    encoded, labels = fn.readers.file(file_root=root, random_shuffle=True)
    nodes = {"encoded": encoded, "labels": labels, "images": fn.decoders.image(encoded), **made_up(labels)}
    return {"fn": fn, "types": types, "np": np, "pipeflow": pipeflow, "device": "cpu", **nodes}


def random_script(seed, root, choices):
    """Mostly a chain, since chains fuse, with forks, joins and branches. Steps that tracing refuses are left out."""
    rng, lines, made, used = random.Random(seed), [], [], set()
    with Pipeline(BATCH_SIZE) as pipe:
        names, length = given(root), rng.randint(2, 7)
        pipe.set_outputs(names["labels"])

        def stand_ins(name):
            like = names[name].spec
            return [v for v in made if (names[v].spec.ndim, names[v].spec.layout) == (like.ndim, like.layout)]

        for _ in range(200):
            tree, taken = ast.parse(rng.choice(choices), mode="eval"), []
            for name in ast.walk(tree):
                if isinstance(name, ast.Name) and name.id in INPUTS and (fitting := stand_ins(name.id)):
                    name.id = fitting[-1] if rng.random() < 0.8 else rng.choice(fitting)
                    taken.append(name.id)
            if made and not taken and rng.random() < 0.9:
                continue
            text, target = ast.unparse(tree), f"v{len(lines)}"
            if taken and rng.random() < 0.15:
                text = f"fn.cond(fn.random.coin_flip(), lambda {taken[0]}: {text}, lambda same: same, {taken[0]})"
            try:
                result = eval(text, names)
            except GraphError:
                continue
            if isinstance(result, dict):
                result, text = list(result.values()), f"{text}.values()"
            if isinstance(result, DataNode):
                nodes = {target: result}
                lines.append(f"{target} = {text}")
            elif result:
                nodes = {f"{target}_{n}": node for n, node in enumerate(result)}
                lines.append(f"{', '.join(nodes)}, = {text}")
            else:
                continue
            names |= nodes
            made += nodes
            used.update(taken)
            if len(lines) == length:
                break
    return Script(tuple(lines), tuple(name for name in made if name not in used or rng.random() < 0.1))


# Operators that mix samples need one shape, and a matrix suits vectors of one length.
_UNSUITED = ("must be the same in a batch", "columns for vectors of")


def steps(loader, count=None):
    """Each batch's indices and samples, until `EPOCHS` have passed or there are `count`."""
    taken = []
    while loader.epoch < EPOCHS:
        for outputs in loader:
            taken.append((loader.info.indices.tolist(), [[np.array(sample) for sample in batch] for batch in outputs]))
            if len(taken) == count:
                return taken
    return taken


def one_level(sample):
    """A uint8 level, in the scale of values that may have been converted or normalised since."""
    if sample.dtype.kind != "f":
        return 1
    return max(np.abs(sample[np.isfinite(sample)]).max(initial=0) / 255, 1e-6)


def assert_steps(actual, expected, tolerance=lambda sample: 0):
    assert [indices for indices, _ in actual] == [indices for indices, _ in expected]
    for (_, ours), (_, theirs) in zip(actual, expected, strict=True):
        for first, second in zip(ours, theirs, strict=True):
            for sample, reference in zip(first, second, strict=True):
                assert_same([sample], [reference], tolerance(reference))


def check(script, root, stop):
    """Assert the three promises, with a checkpoint after `stop` batches. False if the graph does not suit the data."""
    with warnings.catch_warnings(action="ignore", category=pipeflow.SampleWarning):
        try:
            with script.loader(root, num_threads=1, optimize=False) as loader:
                plain = steps(loader)
        except (ErrorBudgetExceeded, GraphError):
            return False
        except ValueError as error:
            if not any(words in str(error) for words in _UNSUITED):
                raise
            return False
        with script.loader(root, num_threads=1) as loader:
            optimised = steps(loader)
        assert len(optimised) == EPOCHS * -(-len(FILES) // BATCH_SIZE)
        assert_steps(optimised, plain, one_level)
        with script.loader(root, num_threads=8, prefetch_queue_depth=3) as loader:
            before = steps(loader, stop)
            state = json.dumps(loader.state_dict())
            loader.set_epoch(0)
            assert_steps(steps(loader), optimised)
        with script.loader(root, num_threads=2) as loader:
            loader.load_state_dict(json.loads(state))
            assert_steps(before + steps(loader), optimised)
    return True


def check_many(seeds, root, choices):
    suited = 0
    for seed in seeds:
        script = random_script(seed, root, choices)
        try:
            suited += check(script, root, stop=1 + seed % 5)
        except Exception as error:
            error.add_note(f"in the graph of seed {seed}:\n{script}")
            raise
    assert suited >= len(seeds) / 2
