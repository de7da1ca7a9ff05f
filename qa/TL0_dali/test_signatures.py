"""Every name, argument and default of DALI's API is ours too, or docs/dali.md says otherwise."""

import inspect
import json
import re
from fnmatch import fnmatch
from operator import attrgetter

import pytest

import pipeflow
from pipeflow import fn, ops
from pipeflow.graph.arguments import as_meant
from qa.support import ROOT
from qa.support.conformance import assert_same, make_folder, run_example
from qa.support.dali_signatures import RECORDED

DALI = json.loads(RECORDED.read_text())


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


THEIRS = {name.removeprefix("fn."): value for name, value in DALI.items() if name.startswith("fn.")}
SHARED = {name: find(fn, name) for name in THEIRS if find(fn, name)}
HINTS = set().union(*section("Hints without effect").values())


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
    forwarded = inspect.signature(fn.python_function).parameters if function is fn.dl_tensor_python_function else ()
    missing = set(theirs) - {*inspect.signature(function).parameters, *forwarded}
    refused = {argument for argument in missing if refuses(function, argument)}
    assert refused == listed_as_refused
    ignored = missing - refused - {"output_dtype", "type"}  # older names of dtype
    assert {argument for argument in ignored if not any(fnmatch(argument, hint) for hint in HINTS)} == set()


def test_the_absent_operators_are_the_listed_ones():
    assert len(SHARED) > 150
    assert THEIRS.keys() - SHARED.keys() == section("Absent")["Operators"]


def test_every_shared_operator_has_its_class():
    wanted = {name.replace("_", "") for name in SHARED}
    classes = [name for name in DALI["classes"] if name.lower() in wanted]
    assert len(classes) > 150
    assert [name for name in classes if not find(ops, name)] == []


@pytest.mark.parametrize("name", SHARED)
def test_an_argument_is_taken_or_listed_as_refused_or_as_a_hint(name):
    names = {*THEIRS[name]["defaults"], *THEIRS[name]["others"]}
    check_arguments(SHARED[name], names, listed("Refused arguments", name))


@pytest.mark.parametrize("name", SHARED)
def test_an_argument_that_may_be_a_node_in_dali_may_be_one_here(name):
    ours = inspect.signature(SHARED[name]).parameters
    nodes = [key for key in THEIRS[name]["nodes"] if key in ours]
    constants = {key for key in nodes if "DataNode" not in str(ours[key].annotation)}
    assert constants == listed("Constant where DALI also takes a node", name) & set(nodes)


def test_none_stands_for_every_default():
    kept = set()
    for name, function in SHARED.items():
        ours = inspect.signature(function).parameters
        nones = {key: None for key, p in ours.items() if p.default is not None and p.default is not p.empty}
        kept |= {f"{name}.{key}" for key in as_meant(nones, ours, open_ended=False)}
    # These give None DALI's meaning themselves.
    kept -= {"external_source.batch", "external_source.device"}
    assert kept <= {"shapes.dtype", "decoders.audio.sample_rate", "audio_decoder.sample_rate"}


def test_the_pipeline():
    pipe = pipeflow.Pipeline(batch_size=1)
    methods = {name for name in DALI["methods"] if not hasattr(pipe, name)}
    assert methods == section("Absent")["Pipeline` methods"] - {"profile"}
    check_arguments(pipeflow.Pipeline, DALI["settings"], set())


def test_math():
    functions = DALI["math"]
    assert len(functions) > 20
    assert [name for name in functions if not hasattr(pipeflow.math, name)] == []


# Defaults

# The page's differences.
DELIBERATE = {"hw_decoder_load", "file_filters", "one_hot.axis", "external_source.blocking", "external_source.no_copy"}
DELIBERATE |= {"interp_type", "experimental.remap.interp"}  # which depend on whether the input is class ids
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
    return THEIRS[name]["defaults"][key]


@pytest.mark.parametrize("name", SHARED)
def test_defaults(name):
    ours = {key: parameter.default for key, parameter in inspect.signature(SHARED[name]).parameters.items()}
    theirs = {key: their_default(name, key) for key in THEIRS[name]["defaults"] if key in ours}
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


@pytest.mark.slow
@pytest.mark.parametrize(("call", "key"), [(call, key) for call, keys in WORKED_OUT.items() for key in keys])
def test_a_default_that_is_worked_out_comes_to_dalis(tmp_path, call, key):
    default = their_default(call.partition("(")[0], key)
    written_out = f"fn.{call[:-1]}, {key}=default)".replace("(, ", "(")
    given = run_example(lambda names: eval(written_out, names | {"default": default}), make_folder(tmp_path))
    for ours, expected in zip(run_example(f"fn.{call}", tmp_path), given, strict=True):
        assert_same(ours, expected)
