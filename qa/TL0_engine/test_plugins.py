"""Imports, extras, the registry and entry points."""

import pytest

from pipeflow import fn
from pipeflow.graph.registry import operator
from qa.support.files import run_python, write_tree

PLUGINS = {
    "good_plugin.py": '''
from pipeflow import fn
from pipeflow.graph.registry import operator

@operator(name="acme.dice")
def dice(*, sides=6):
    """Roll a die."""
    return fn.random.uniform(values=[sides])
''',
    "bad_plugin.py": "import a_library_that_is_absent",
    "exiting_plugin.py": "raise SystemExit('no licence')",
    "acme-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n",
    "acme-1.0.dist-info/entry_points.txt": (
        "[pipeflow.operators]\nbad = bad_plugin\nexiting = exiting_plugin\ngood = good_plugin\n"
    ),
}


def test_plugins_load_lazily_and_a_broken_one_breaks_nothing_else(tmp_path):
    write_tree(tmp_path, PLUGINS)
    code = """
        import sys
        from pipeflow import fn, ops, pipeline_def
        pipeline_def(fn.random.normal, batch_size=2)().run()
        assert "good_plugin" not in sys.modules
        pipe = pipeline_def(lambda: (fn.acme.dice(sides=4), ops.acme.Dice()()), batch_size=1)()
        print([batch.as_array().item() for batch in pipe.run()])
        try:
            fn.acme.other
        except AttributeError as error:
            print(error)
    """
    output, errors = run_python(code, path=[tmp_path])
    assert output.startswith("[4.0, 6.0]\npipeflow has no operator 'acme.other'")
    for text in output, errors:
        assert "the plugin 'bad' failed to load: ModuleNotFoundError" in text
        assert "the plugin 'exiting' failed to load" in text


def test_an_operator_cannot_be_taken_over():
    with pytest.raises(ValueError, match=f"{fn.flip.__module__} already has"):
        operator(name="flip")(lambda: None)


def test_a_missing_framework_names_its_extra():
    code = """
        import sys
        sys.modules["torch"] = None
        from pipeflow import fn
        try:
            import pipeflow.plugin.pytorch
        except ModuleNotFoundError as error:
            print(error)
    """
    assert "'torch' extra" in run_python(code)[0]


@pytest.mark.parametrize("module", ["readers.file", "decoders.image", "image.geometry.flip", "readers.file"])
def test_an_operator_module_can_be_imported_first(module):
    run_python(f"import pipeflow_operators.{module}, sys; from pipeflow import fn; assert 'torch' not in sys.modules")
