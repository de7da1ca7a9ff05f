"""The public API as lines of text. `python -m qa.TL0_api.surface` writes them to api.txt."""

import argparse
import enum
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

from pipeflow import cli, eager, fn, types  # noqa: F401  (fn registers the operators)
from pipeflow.core import dtypes
from pipeflow.graph import registry

PINNED = Path(__file__).with_name("api.txt")
MODULES = [
    "",
    ".custom",
    ".custom.kernels",
    ".distributed",
    ".math",
    ".recipes",
    ".samplers",
    ".testing",
    ".tfrecord",
    ".types",
]
MODULES += [
    f".auto_aug.{name}" for name in ("augmentations", "auto_augment", "core", "rand_augment", "trivial_augment")
]
# Some frameworks crash when loaded together, so each group has a process of its own.
PLUGINS = [["base_iterator", "jax", "lightning", "pytorch", "ray"], ["paddle"], ["tensorflow"]]
# What the engine's own parts call on each other. It may change.
INTERNAL = re.compile(
    r"pipeflow\.((Batch|BatchInfo|Tensor)\.__init__|(custom\.)?DataNode\.(__init__|check_visible|index|slot)"
    r"|Pipeline\.program|Loader\.peek"
    r"|custom\.(Context\.(__init__|at|checked|failures|owners|repeated|resources|stage)|Fork\.guards"
    r"|Node\.(__init__|extents|guard|key)|\w+\.(is_constant|reader_options|sampling))"
    r"|auto_aug\.\w+\.([A-Z0-9]+|check_options|draw_index|options_of|subseed|translations|unsigned|without)"
    r"|distributed\.share_of_cores|samplers\.(?!Ordering)\w+\.(bound|buckets|deals|fingerprint|keyed_by_reader|length"
    r"|order|rounding|scatters|shard_keys))\b"
)
PROTOCOLS = {"__init__", "__call__", "__len__", "__iter__", "__next__", "__getitem__", "__enter__", "__dlpack__"}


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    text = re.sub(r"<(\w+\.\w+): [^>]*>", r"\1", str(inspect.Signature(parameters)))
    return re.sub(r"<function (\S+) at \w+>", r"\1", re.sub(r" object at 0x\w+", "", text))


def is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("pipeflow")


def describe(name, value):
    if inspect.isfunction(value):
        yield name + signature(value)
    elif isinstance(value, enum.EnumType):
        yield from (f"{name}.{key} = {member.value!r}" for key, member in value.__members__.items())
    elif inspect.isclass(value) and is_ours(value):
        yield name
        for base in filter(is_ours, value.__mro__):
            for key in {*vars(base), *inspect.get_annotations(base)}:
                if not key.startswith("_") or key in PROTOCOLS:
                    member = getattr(value, key, None)
                    is_method = inspect.isroutine(member) and callable(member) and is_ours(member)
                    yield f"{name}.{key}" + (signature(member) if is_method else "")
    else:
        yield name


def exported(path):
    module = importlib.import_module(path)
    if hasattr(module, "__all__"):
        names = module.__all__
    else:
        names = [name for name, value in vars(module).items() if name[0] != "_" and is_defined_in(module, name, value)]
    return [line for name in names for line in describe(f"{path}.{name}", getattr(module, name))]


def is_defined_in(module, name, value):
    if inspect.isfunction(value) or inspect.isclass(value):
        return value.__module__ == module.__name__ or (module is types and value.__module__ == dtypes.__name__)
    return is_ours(value) or (name.isupper() and name != "TYPE_CHECKING")


def flags(name, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, child in action.choices.items():
                yield from flags(f"{name} {command}", child)
        else:
            yield from (f"{name} {flag}" for flag in action.option_strings or [action.dest.upper()])


def surface():
    children = [
        subprocess.Popen([sys.executable, "-m", __spec__.name, *group], stdout=subprocess.PIPE, text=True)
        for group in PLUGINS
    ]
    lines = [line for module in MODULES for line in exported(f"pipeflow{module}")]
    built_in = {name: entry.function for name, entry in registry.entries.items() if is_built_in(entry.function)}
    lines += [f"pipeflow.fn.{name}{signature(function)}" for name, function in built_in.items()]
    lines += [f"pipeflow.fn.{name}" for name in registry.aliases]
    lines += [f"pipeflow.eager.{name}" for name in dir(eager) if name in {n.partition(".")[0] for n in built_in}]
    lines += [line for command in cli._COMMANDS for line in flags("$ pipeflow", cli._parser(command))]
    for child in children:
        lines += child.communicate()[0].splitlines()
        assert child.returncode == 0
    return sorted({line for line in lines if not INTERNAL.match(line)})


def is_built_in(function):
    return function.__module__.partition(".")[0] in ("pipeflow", "pipeflow_operators")


if __name__ == "__main__":
    if plugins := sys.argv[1:]:
        print(*(line for name in plugins for line in exported(f"pipeflow.plugin.{name}")), sep="\n")
    else:
        PINNED.write_text("\n".join(surface()) + "\n")
