"""`pipeflow ops`: the operator registry."""

import argparse
import importlib
import inspect
import json
import re
import textwrap
from enum import Enum
from typing import Any

from pipeflow.errors import PipeflowError, suggestion
from pipeflow.graph import registry

_PREFACE = """# Operator reference

`pipeflow ops --markdown` writes this page from the operators' docstrings, and `pipeflow ops NAME` prints one entry. The
tests run every example, with names such as `images`, `boxes` and `audio` standing for nodes of that kind.

| Operator | Devices | Summary |
|---|---|---|
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="an operator or a policy, such as decoders.image")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print a JSON list")
    formats.add_argument("--markdown", action="store_true", help="print the reference manual")


def run(options: argparse.Namespace) -> int:
    name = options.name
    importlib.import_module("pipeflow.fn")  # registers the built-in operators
    registry.load_plugins()
    known = dict(sorted(registry.entries.items())) | _policies()
    names = list(known) if name is None else [name.removeprefix("fn.")]
    names = [key if key in known else f"auto_aug.{key}" for key in names]
    if names[0] not in known:
        raise PipeflowError(f"there is no operator {name!r}{suggestion(name.removeprefix('fn.'), known)}")
    entries = [known[key] for key in names]

    if options.json:
        print(json.dumps([_record(entry) for entry in entries], indent=2))
    elif options.markdown:
        print(_manual(entries))
    elif name is None:
        width = max(map(len, names))
        for entry in entries:
            print(f"{entry.name:{width}}  {' '.join(entry.backends):7}  {entry.summary}")
    else:
        (entry,) = entries
        documentation = inspect.getdoc(entry.function) or ""
        lines = "".join(f"    {part},\n" for part in _parameters(entry))
        print(f"{_spelling(entry)}(\n{lines})\n\n{documentation}\n\nBack ends: {', '.join(entry.backends)}")
    return 0


def _policies() -> dict[str, registry.Entry]:
    """Those that have DALI's signatures, and so are not in `fn`."""
    from pipeflow.auto_aug import auto_augment, rand_augment, trivial_augment

    functions = auto_augment.auto_augment, rand_augment.rand_augment, trivial_augment.trivial_augment_wide
    return {(name := f"auto_aug.{f.__name__}"): registry.Entry(name, f, ("cpu", "gpu")) for f in functions}


def _spelling(entry: registry.Entry) -> str:
    """What comes before a call's brackets."""
    if entry.name in registry.entries:
        return f"fn.{entry.name}"
    module, function = entry.function.__module__.rpartition(".")[2], entry.function.__name__
    return f"from pipeflow.auto_aug.{module} import {function}\n\n{function}"


def _record(entry: registry.Entry) -> dict[str, Any]:
    parameters = inspect.signature(entry.function).parameters.values()
    return {
        "name": entry.name,
        "backends": entry.backends,
        "summary": entry.summary,
        "inputs": [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_ONLY],
        "arguments": [parameter.name for parameter in parameters if parameter.kind is not parameter.POSITIONAL_ONLY],
    }


class _Text(str):
    """Appears in a signature without quotes."""

    __repr__ = str.__str__


def _parameters(entry: registry.Entry) -> list[str]:
    """The parts of the signature. Annotations are left out: with their aliases expanded they are unreadable."""

    def shown(parameter: inspect.Parameter) -> inspect.Parameter:
        default = parameter.default
        if default is not parameter.empty:
            text = f"types.{default.name}" if isinstance(default, Enum) else repr(default)
            default = _Text(text.replace(" ", "\0"))  # hides its commas from the split below
        return parameter.replace(annotation=parameter.empty, default=default)

    signature = inspect.Signature(list(map(shown, inspect.signature(entry.function).parameters.values())))
    return [part.replace("\0", " ") for part in str(signature)[1:-1].split(", ") if part]


def _manual(entries: list[registry.Entry]) -> str:
    rows = (f"| [`{e.name}`](#{e.name.replace('.', '')}) | {', '.join(e.backends)} | {e.summary} |" for e in entries)
    return "\n\n".join([_PREFACE + "\n".join(rows), *map(_section, entries)])


def _section(entry: registry.Entry) -> str:
    prose, _, arguments = (inspect.getdoc(entry.function) or "").partition("\nArgs:\n")
    prose = re.sub(r"(?m)^>>> .*\n?", "", prose).strip()
    arguments = re.sub(r"(?m)^    (\S[^:\n]*):", r"- `\1`:", arguments).replace("\n        ", "\n  ")
    *imports, call = f"{_spelling(entry)}({', '.join(_parameters(entry))})".split("\n")
    signature = "\n".join([*imports, textwrap.fill(call, 116, subsequent_indent="    ", break_on_hyphens=False)])
    examples = "\n".join(entry.examples)
    parts = f"## {entry.name}", f"```py\n{signature}\n```", prose, arguments, examples and f"```py\n{examples}\n```"
    return "\n\n".join(filter(None, parts))
