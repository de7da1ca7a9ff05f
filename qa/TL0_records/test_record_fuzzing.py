from qa.support.files import finish, start_python
from qa.support.fuzz_records import TARGETS


def test_damaged_files_with_bounds_checks():
    code = "from qa.support.fuzz_records import main; main(1, 40)"
    output, errors = finish(start_python(code, NUMBA_BOUNDSCHECK=1), timeout=900)
    assert [line.split()[0] for line in output.splitlines()] == list(TARGETS)
    # An exception in a C callback is only printed.
    assert all(line.startswith("pipeflow: ") for line in errors.splitlines()), errors[-3000:]
