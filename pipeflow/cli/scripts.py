"""`pipeflow profile`, `preview`, `explain` and `warm`: a pipeline from the user's script."""

import argparse
import ast
import contextlib
import inspect
import itertools
import math
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image

from pipeflow import PipeflowError, Pipeline
from pipeflow.core.cache import cache_root
from pipeflow.native.cache import processor
from pipeflow.pipeline import SETTINGS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    command = parser.get_default("command")
    parser.add_argument("target", metavar="SCRIPT.py:FUNCTION", help="a @pipeline_def function, or a pipeline")
    parser.add_argument("arguments", nargs="*", metavar="[NAME=]VALUE", help="its arguments, such as batch_size=64")
    if command == "profile":
        parser.add_argument("--seconds", type=_positive(float), default=5, help="how long to run (default: 5)")
        parser.add_argument("--trace", type=_new_file, metavar="FILE", help="also write a trace for Perfetto")
    elif command == "preview":
        parser.add_argument("--samples", type=_positive(int), default=4, help="how many, up to a batch (default: 4)")
        parser.add_argument(
            "--output", type=_new_picture, default="preview.png", metavar="FILE", help="(default: preview.png)"
        )
    elif command == "warm":
        parser.epilog = (
            "Kernels are made for this processor. For a cache that serves all x86 processors with AVX2, set "
            "NUMBA_CPU_NAME=x86-64-v3 and NUMBA_CPU_FEATURES='' both here and where it is used."
        )
    else:
        parser.add_argument("--format", choices=("text", "dot", "mermaid"), default="text")


def run(options: argparse.Namespace) -> int:
    with contextlib.closing(_pipeline(options.target, options.arguments)) as pipe:
        if options.command == "profile":
            print(profile := pipe.profile(options.seconds))
            if options.trace:
                profile.save_trace(options.trace)
        elif options.command == "preview":
            pipe.preview(options.samples).save(options.output)
            print(f"wrote {options.output}")
        elif options.command == "warm":
            _warm(pipe)
        else:
            print(pipe.explain(options.format))
    return 0


def _warm(pipe: Pipeline) -> None:
    folder = cache_root() / "kernels"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise PipeflowError(f"{folder} cannot be written. Set PIPEFLOW_CACHE_DIR to a folder that can")
    pipe.run()  # not only a build, because some kernels are chosen by the data
    print(f"the kernels for {processor()[1]} are in {folder}")


def _pipeline(target: str, words: list[str]) -> Pipeline:
    script, _, name = target.rpartition(":")
    if not Path(script).is_file():
        raise PipeflowError(f"{script or target!r} is not a file. Give a script and a function, as in train.py:images")
    sys.path.insert(0, str(Path(script).resolve().parent))  # as Python does for a script
    ours, sys.argv = sys.argv, [script]  # a script that parses its command line must not find this one
    try:
        found = runpy.run_path(script, run_name=Path(script).stem).get(name)
    finally:
        sys.argv = ours
    if callable(found):
        named = [word.partition("=")[0].isidentifier() and "=" in word for word in words]
        values = [_value(word) for word, is_named in zip(words, named, strict=True) if not is_named]
        pairs = (word.split("=", 1) for word in itertools.compress(words, named))
        keywords, signature = {key: _value(value) for key, value in pairs}, inspect.signature(found)
        own = {key: value for key, value in keywords.items() if key in signature.parameters or key not in SETTINGS}
        try:
            signature.bind(*values, **own)
        except TypeError as error:
            raise PipeflowError(f"{name}{signature}: {error}. Give arguments after it, as NAME=VALUE") from None
        found = found(*values, **keywords)
    if not isinstance(found, Pipeline):
        raise PipeflowError(f"{script} has no pipeline, or function that makes one, named {name!r}")
    return found


def _value(word: str) -> Any:
    try:
        return ast.literal_eval(word)
    except (ValueError, SyntaxError, TypeError):
        return word


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive(word: str) -> float:  # argparse's complaint has this name in it
        if not 0 < kind(word) < math.inf:
            raise ValueError(word)
        return kind(word)

    return positive


def _new_file(word: str) -> str:
    if not Path(word).parent.is_dir() or Path(word).is_dir():
        raise argparse.ArgumentTypeError(f"{word!r} must be a file in a folder that exists")
    return word


def _new_picture(word: str) -> str:
    if Image.registered_extensions().get(Path(word).suffix.lower()) not in Image.SAVE:
        raise argparse.ArgumentTypeError(f"{word!r} must end as a picture does, such as in .png")
    return _new_file(word)
