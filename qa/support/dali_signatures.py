"""DALI's names, arguments and defaults as data. `python -m qa.support.dali_signatures` records them anew."""

import ast
import importlib
import inspect
import json
from pathlib import Path
from types import ModuleType

RECORDED = Path(__file__).with_suffix(".json")


def members(module, prefix=""):
    """DALI's operators by dotted name. Its `hidden` modules only repeat others."""
    for name, value in vars(module).items():
        if isinstance(value, ModuleType):
            if value.__name__ == f"{module.__name__}.{name}" and name != "hidden" and name[0] != "_":
                yield from members(value, f"{prefix}{name}.")
        elif name[0] != "_" and (hasattr(value, "_schema_name") or isinstance(value, type)):
            yield prefix + name, value


def read_from_dali():
    dali, math = importlib.import_module("nvidia.dali"), importlib.import_module("nvidia.dali.math")
    table = {
        "classes": sorted(name for name, _ in members(dali.ops)),
        "math": sorted(name for name, value in vars(math).items() if inspect.isfunction(value) and name[0] != "_"),
        "methods": [name for name in dir(dali.Pipeline) if name[0] != "_" and callable(getattr(dali.Pipeline, name))],
        "settings": list(inspect.signature(dali.Pipeline).parameters),
    }
    for name, function in sorted(members(dali.fn)):
        schema = dali.backend.GetSchema(function._schema_name)
        keys, parameters = sorted(schema.GetArgumentNames()), inspect.signature(function).parameters.values()
        table[f"fn.{name}"] = {
            "defaults": {key: default(schema, key) for key in keys},
            "nodes": [key for key in keys if schema.IsTensorArgument(key)],
            "others": sorted(p.name for p in parameters if p.kind is p.KEYWORD_ONLY and p.name not in keys),
        }
    return json.loads(json.dumps(table))


def default(schema, key):
    try:
        return (
            ast.literal_eval(schema.GetArgumentDefaultValueString(key)) if schema.HasArgumentDefaultValue(key) else None
        )
    except (ValueError, SyntaxError):
        return schema.GetArgumentDefaultValueString(key)


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in read_from_dali().items())
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
