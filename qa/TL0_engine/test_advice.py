"""What a newcomer is told after the usual slips."""

import sys

import pytest

from pipeflow import GraphError, Loader, Pipeline, fn
from pipeflow.errors import import_extra


@pytest.mark.parametrize(
    ("module", "package"),
    [("pyarrow.compute", "pyarrow"), ("google.protobuf.message", "protobuf"), ("paddle", "paddlepaddle")],
)
def test_a_missing_library_is_named_as_pip_knows_it(monkeypatch, module, package):
    for name in [name for name in sys.modules if name.partition(".")[0] == module.partition(".")[0]]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(sys, "path", [])
    with pytest.raises(ModuleNotFoundError, match=f"^{package} is not installed. Run pip install {package}, or"):
        import_extra(module, "formats")


def test_a_library_that_lacks_a_dependency_is_not_called_missing(monkeypatch, tmp_path):
    (tmp_path / "half_installed.py").write_text("import half")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match=r"^No module named 'half'"):
        import_extra("half_installed", "formats")


@pytest.mark.parametrize(("given", "meant"), [("shuffle", "random_shuffle"), ("root", "file_root")])
def test_a_part_of_an_arguments_name_leads_to_it(given, meant):
    with Pipeline(1), pytest.raises(GraphError, match=f"Did you mean '{meant}'"):
        fn.readers.file(**{given: True})


@pytest.mark.parametrize(("given", "advice"), [("num_workers", "num_threads"), ("drop_last", 'last_batch="drop"')])
def test_a_pipeline_says_where_torchs_arguments_go(given, advice):
    with pytest.raises(GraphError, match=advice):
        Pipeline(1, **{given: 1})


@pytest.mark.parametrize(
    ("given", "advice"), [("batch_size", "to the pipeline"), ("shuffle", "random_shuffle"), ("lastbatch", "last_batch")]
)
def test_a_loader_says_where_torchs_arguments_go(given, advice):
    with pytest.raises(TypeError, match=advice):
        Loader(Pipeline(1), **{given: 1})
