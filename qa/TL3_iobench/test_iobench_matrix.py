"""`pipeflow iobench` in every combination of format, framework, threads and size deviation."""

from qa.support.iobench import run_matrix


def test_the_whole_matrix():
    assert "127 passed" in run_matrix()
