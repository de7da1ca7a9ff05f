"""The API's reference pages, from its docstrings. `python -m qa.api_pages` writes them.

They are plain Markdown, and not a MkDocs plugin's directives, so that they can be read on a Git host too.
"""

import dataclasses
import enum
import functools
import importlib
import inspect
import itertools
import re
import textwrap
import typing

import pipeflow
from qa.support import ROOT
from qa.TL0_api.surface import INTERNAL, is_ours, signature

_FIRST = ["pipeline_def", "Pipeline", "Loader", "BatchInfo"]
# By page: its heading, and the modules with the names to show. None stands for all that a module exports.
PAGES = {
    "api.md": (
        "# Pipeline and Loader\n\nThe [guide](guide.md) shows how these fit together.",
        {
            "pipeflow": _FIRST + [name for name in pipeflow.__all__ if name not in _FIRST],
            "pipeflow.plugin.pytorch": ["DataLoader", "Loader", "convert_transform"],
            "pipeflow.recipes": None,
            "pipeflow.samplers": None,
            "pipeflow.distributed": None,
            "pipeflow.plugin.ray": ["on_actors"],
        },
    ),
    "authors-api.md": (
        "# The authors' API\n\n[Writing operators](writing-operators.md) shows how these fit together.",
        dict.fromkeys(["pipeflow.custom", "pipeflow.custom.kernels", "pipeflow.testing"]),
    ),
}
_LONGEST_LINE = 100


def page(name):
    heading, modules = PAGES[name]
    parts = [f"{heading} `make generated` writes this page from the docstrings."]
    for path, names in modules.items():
        module = importlib.import_module(path)
        parts.append(f"## {path}")
        others = []
        for member in names or exported(module):
            if not INTERNAL.match(f"{path}.{member}"):
                lines = list(entry(path, member, getattr(module, member)))
                parts += lines
                others += [] if lines else [f"`{member}`"]
        if others:
            parts += ["### Other names", f"`{path}` also has {', '.join(others)}."]
    return "\n\n".join(filter(None, parts)) + "\n"


def exported(module):
    own = (name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__)
    return getattr(module, "__all__", None) or [name for name in own if not name.startswith("_")]


def entry(path, name, value):
    if not is_ours(value) or not callable(value) or typing.get_origin(value):
        return
    yield f"### {name}"
    if inspect.isfunction(value):
        yield call(name, value)
    elif inspect.isfunction(init := vars(value).get("__init__")) and not INTERNAL.match(f"{path}.{name}.__init__"):
        yield call(name, init)
    if inspect.isclass(value) and (bases := [f"`{base.__name__}`" for base in value.__bases__ if is_shown(base)]):
        yield f"A subclass of {' and '.join(bases)}."
    yield prose(value)
    if isinstance(value, enum.EnumType):
        yield "Values: " + ", ".join(f"`{member}`" for member in value.__members__) + "."
    elif inspect.isclass(value):
        yield from members(f"{path}.{name}", value)


def members(name, kind):
    """Methods and properties, with those of bases that have no entry of their own."""
    owners = [kind, *itertools.takewhile(lambda base: is_ours(base) and not is_shown(base), kind.__mro__[1:])]
    lines, others = [], []
    for key in dict.fromkeys(key for owner in owners for key in vars(owner)):
        member = inspect.getattr_static(kind, key)
        member = getattr(member, "__func__", member)
        is_member = inspect.isfunction(member) or isinstance(member, property | functools.cached_property)
        if is_member and not key.startswith("_") and not INTERNAL.match(f"{name}.{key}"):
            label = f"`{key}{parameters(member) if inspect.isfunction(member) else ''}`"
            if member.__doc__:
                lines.append(f"- **{label}** {' '.join(member.__doc__.split())}")
            else:
                others.append(label)
    yield "\n".join(lines)
    if others:
        yield f"It also has {', '.join(others)}."


def is_shown(base):
    return base.__name__ in {*pipeflow.__all__, *pipeflow.custom.__all__, "Ordering"}


def call(name, function):
    arguments = parameters(function)
    if len(name + arguments) > _LONGEST_LINE:
        # Spaces inside a default are hidden from `fill`, so that lines break only between parameters.
        joined = re.sub(r"=\([^()]*\)", lambda default: default[0].replace(" ", "\0"), arguments[1:-1])
        lines = textwrap.fill(joined, _LONGEST_LINE - 4, break_long_words=False, break_on_hyphens=False)
        arguments = "(\n" + textwrap.indent(lines, "    ").replace("\0", " ") + "\n)"
    return f"```py\n{name}{arguments}\n```"


def parameters(function):
    return re.sub(r"^\((self|cls)\b(, )?(/(, )?)?", "(", signature(function))


def prose(value):
    """A docstring, with its `Args:` as a table."""
    text = inspect.cleandoc(value.__doc__ or "")
    if dataclasses.is_dataclass(value) and re.match(r"\w+\(", text):  # what a dataclass makes up
        return ""
    text, _, rest = text.partition("\nArgs:\n")
    arguments, _, after = rest.partition("\n\n")
    rows = re.findall(r"^    (\S[^:]*): (.*(?:\n     .*)*)", arguments, re.MULTILINE)
    table = [f"| `{name}` | {' '.join(meaning.split())} |" for name, meaning in rows]
    table = "\n".join(["| Argument | Meaning |", "|---|---|", *table]) if table else ""
    return "\n\n".join(filter(None, [text.strip(), table, after.replace("Returns:\n    ", "Returns: ")]))


if __name__ == "__main__":
    for name in PAGES:
        (ROOT / "docs" / name).write_text(page(name))
