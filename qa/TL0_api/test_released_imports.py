"""What the documentation of earlier releases told people to import still works."""

import pytest

from qa.support.files import run_python

DOCUMENTED = {
    "pipeflow.families.grid": "GridOperator, grid_kernel",
    "pipeflow.families.image": "Arrangement, Decoder, Geometry, Pointwise, Resampling, Warp, Window",
    "pipeflow.families.source": "Dataset, Source, emit_reader",
    "pipeflow.graph.node": "Spec",
    "pipeflow.graph.operator": "Operator, between",
    "pipeflow.graph.registry": "operator",
    "pipeflow.graph.trace": "emit",
    "pipeflow.native.jit": "record",
    "pipeflow.runtime.context": "Context",
    "pipeflow.runtime.ragged": "Ragged",
}


@pytest.mark.parametrize("module", DOCUMENTED)
def test_it_gives_the_objects_of_the_authors_api(module):
    code = f"""
        from {module} import {DOCUMENTED[module]}
        import {module}, pipeflow.custom
        for name in {DOCUMENTED[module].split(", ")}:
            print(globals()[name] is getattr({module}, name) is getattr(pipeflow.custom, name))
    """
    assert set(run_python(code)[0].split()) == {"True"}
