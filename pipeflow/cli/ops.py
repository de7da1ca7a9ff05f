"""`pipeflow ops`: the operator registry."""

import argparse
import importlib
import inspect
import json
from enum import Enum
from typing import Any

from pipeflow.errors import PipeflowError
from pipeflow.graph import registry


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="an operator, such as decoders.image")
    parser.add_argument("--json", action="store_true", help="print a JSON list")


def run(options: argparse.Namespace) -> int:
    name = options.name
    importlib.import_module("pipeflow.fn")  # registers the built-in operators
    registry.load_plugins()
    names = sorted(registry.entries) if name is None else [name.removeprefix("fn.")]
    if names[0] not in registry.entries:
        raise PipeflowError(f"there is no operator {name!r}{registry.suggestion(names[0], registry.entries)}")
    entries = [registry.entries[key] for key in names]

    if options.json:
        print(json.dumps([_record(entry) for entry in entries], indent=2))
    elif name is None:
        width = max(map(len, names))
        for entry in entries:
            print(f"{entry.name:{width}}  {' '.join(entry.backends):7}  {entry.summary}")
    else:
        (entry,) = entries
        documentation = inspect.getdoc(entry.function) or ""
        print(f"{_signature(entry)}\n\n{documentation}\n\nBack ends: {', '.join(entry.backends)}")
    return 0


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


def _signature(entry: registry.Entry) -> str:
    """One parameter per line. Annotations are left out: with their aliases expanded they are unreadable."""

    def shown(parameter: inspect.Parameter) -> inspect.Parameter:
        default = parameter.default
        if default is not parameter.empty:
            text = f"types.{default.name}" if isinstance(default, Enum) else repr(default)
            default = _Text(text.replace(" ", "\0"))  # hides its commas from the split below
        return parameter.replace(annotation=parameter.empty, default=default)

    signature = inspect.Signature(list(map(shown, inspect.signature(entry.function).parameters.values())))
    lines = [f"    {part},\n".replace("\0", " ") for part in str(signature)[1:-1].split(", ") if part]
    return f"fn.{entry.name}(\n{''.join(lines)})"
