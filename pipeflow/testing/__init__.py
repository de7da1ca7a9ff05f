"""Test an operator as the built-in ones are tested. It works under any test runner, and needs no data."""

from pipeflow.testing.checks import assert_same, check_operator
from pipeflow.testing.running import run_on

__all__ = ["assert_same", "check_operator", "run_on"]
