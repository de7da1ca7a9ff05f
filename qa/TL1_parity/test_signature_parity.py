"""Every name, argument and default of DALI's API is ours too, or docs/dali.md says otherwise."""

import ast
import importlib
import inspect
import re
from fnmatch import fnmatch
from operator import attrgetter
from types import ModuleType

import pytest

import pipeflow
from pipeflow import fn, ops
from qa.support import ROOT
from qa.support.conformance import assert_same, make_folder, run_example

dali = pytest.importorskip("nvidia.dali")


def members(module, prefix=""):
    """DALI's operators by dotted name. Its `hidden` modules only repeat others."""
    for name, value in vars(module).items():
        if isinstance(value, ModuleType):
            if value.__name__ == f"{module.__name__}.{name}" and name != "hidden" and name[0] != "_":
                yield from members(value, f"{prefix}{name}.")
        elif name[0] != "_" and (hasattr(value, "_schema_name") or isinstance(value, type)):
            yield prefix + name, value


def find(module, name):
    try:
        return attrgetter(name)(module)
    except AttributeError:
        return None


def section(title):
    """For each row of a part of the page's table, its subject and the names in its text."""
    text = (ROOT / "docs" / "dali.md").read_text().split(f"**{title}** | |\n")[1].split("| **")[0]
    rows = re.findall(r"^\| (.*?) \| (.*) \|$", text, re.MULTILINE)
    return {subject.strip("`"): set(re.findall(r"`([\w.*]+)`", names)) for subject, names in rows}


THEIRS = dict(members(dali.fn))
SHARED = {name: find(fn, name) for name in THEIRS if find(fn, name)}
HINTS = set().union(*section("Hints without effect").values())


def schema(name):
    return dali.backend.GetSchema(THEIRS[name]._schema_name)


def listed(title, name):
    """The page names an operator once, whatever other names it has."""
    rows = section(title).items()
    return {argument for subject, names in rows if find(fn, subject) is SHARED[name] for argument in names}


def refuses(function, argument):
    try:
        function(**{argument: 1})
    except (TypeError, ValueError) as error:
        return f"'{argument}' is not supported" in str(error)
    return False


def check_arguments(function, theirs, listed_as_refused):
    missing = set(theirs) - set(inspect.signature(function).parameters)
    refused = {argument for argument in missing if refuses(function, argument)}
    assert refused == listed_as_refused
    ignored = missing - refused - {"output_dtype"}
    assert {argument for argument in ignored if not any(fnmatch(argument, hint) for hint in HINTS)} == set()


def test_the_absent_operators_are_the_listed_ones():
    assert len(SHARED) > 150
    assert THEIRS.keys() - SHARED.keys() == section("Absent")["Operators"]


def test_every_shared_operator_has_its_class():
    wanted = {name.replace("_", "") for name in SHARED}
    classes = [name for name, _ in members(dali.ops) if name.lower() in wanted]
    assert len(classes) > 150
    assert [name for name in classes if not find(ops, name)] == []


@pytest.mark.parametrize("name", SHARED)
def test_an_argument_is_taken_or_listed_as_refused_or_as_a_hint(name):
    theirs = inspect.signature(THEIRS[name]).parameters.values()
    names = {*schema(name).GetArgumentNames(), *(p.name for p in theirs if p.kind is p.KEYWORD_ONLY)}
    check_arguments(SHARED[name], names, listed("Refused arguments", name))


@pytest.mark.parametrize("name", SHARED)
def test_an_argument_that_may_be_a_node_in_dali_may_be_one_here(name):
    ours = inspect.signature(SHARED[name]).parameters
    nodes = [key for key in schema(name).GetArgumentNames() if key in ours and schema(name).IsTensorArgument(key)]
    constants = {key for key in nodes if "DataNode" not in str(ours[key].annotation)}
    assert constants == listed("Constant where DALI also takes a node", name) & set(nodes)


def test_the_pipeline():
    pipe = pipeflow.Pipeline(batch_size=1)
    absent = {name for name in dir(dali.Pipeline) if name[0] != "_" and not hasattr(pipe, name)}
    methods = {name for name in absent if callable(getattr(dali.Pipeline, name))}
    assert methods == section("Absent")["Pipeline` methods"] - {"profile", "explain"}
    settings = inspect.signature(dali.Pipeline).parameters
    check_arguments(pipeflow.Pipeline, settings, section("Refused arguments")["Pipeline"])


def test_math():
    theirs = importlib.import_module("nvidia.dali.math")
    functions = [name for name, value in vars(theirs).items() if inspect.isfunction(value) and name[0] != "_"]
    assert len(functions) > 20
    assert [name for name in functions if not hasattr(pipeflow.math, name)] == []


# Defaults

# The page's differences.
DELIBERATE = {"hw_decoder_load", "file_filters", "one_hot.axis", "external_source.blocking", "external_source.no_copy"}
# Calls that leave out arguments whose default is None here, because it depends on the input or on other arguments.
WORKED_OUT = {
    "contrast(fn.cast(images, dtype=types.FLOAT), contrast=2)": ["contrast_center"],
    "brightness_contrast(fn.cast(images, dtype=types.FLOAT), contrast=2)": ["contrast_center"],
    "slice(squares, start=(1, 5), shape=(3, 9))": ["axes", "axis_names"],
    "decoders.image_slice(encoded, rel_start=(0.1, 0.4), rel_end=(1, 1))": ["axes", "axis_names"],
    "erase(squares, anchor=(1, 5), shape=(3, 9))": ["axis_names"],
    "jitter(squares)": ["nDegree"],
    "laplacian(squares)": ["scale"],
    "paste(squares, ratio=2, fill_value=1)": ["n_channels"],
    "random.uniform()": ["range"],
    "random_bbox_crop(boxes, allow_no_crop=False)": ["aspect_ratio", "scaling", "ltrb"],
    "resize(squares, size=(9, 40))": ["min_filter", "mag_filter"],
}
# In DALI the default of `axis_names` wins over the first, and without the second a mask is not thresholded.
UNUSED = {"erase.axes", "segmentation.random_object_bbox.threshold"}


def plain(value):
    """A default as a list. Those of DALI's schemas that stand for "not given" become an empty one."""
    items = list(value) if isinstance(value, list | tuple) else [value]
    items = [item for item in items if item not in (None, "", inspect.Parameter.empty)]
    items = [round(float(item), 6) if isinstance(item, int | float) else item for item in items]
    return items[:1] if len(set(items)) == 1 else items


def their_default(name, key):
    given = schema(name).HasArgumentDefaultValue(key)
    return ast.literal_eval(schema(name).GetArgumentDefaultValueString(key)) if given else None


@pytest.mark.parametrize("name", SHARED)
def test_defaults(name):
    ours = {key: parameter.default for key, parameter in inspect.signature(SHARED[name]).parameters.items()}
    theirs = {key: their_default(name, key) for key in schema(name).GetArgumentNames() if key in ours}
    calls = WORKED_OUT.items()
    elsewhere = {key for call, keys in calls if find(fn, call.partition("(")[0]) is SHARED[name] for key in keys}
    elsewhere |= {"min_filter", "mag_filter"}  # all resizes share the code
    different = {}
    for key in theirs.keys() - elsewhere:
        mine, other = plain(ours[key]), plain(theirs[key])
        unset = [-1] if key == "seed" else [0]
        if mine != other and (mine or other != unset) and not {key, f"{name}.{key}"} & (DELIBERATE | UNUSED):
            different[key] = ours[key], theirs[key]
    assert different == {}


@pytest.mark.parametrize(("call", "key"), [(call, key) for call, keys in WORKED_OUT.items() for key in keys])
def test_a_default_that_is_worked_out_comes_to_dalis(tmp_path, call, key):
    default = their_default(call.partition("(")[0], key)
    written_out = f"fn.{call[:-1]}, {key}=default)".replace("(, ", "(")
    given = run_example(lambda names: eval(written_out, names | {"default": default}), make_folder(tmp_path))
    for ours, expected in zip(run_example(f"fn.{call}", tmp_path), given, strict=True):
        assert_same(ours, expected)
