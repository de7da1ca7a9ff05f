"""Running and importing the scripts in docs/examples."""

import importlib
import sys
from unittest import mock

from qa.support import ROOT
from qa.support.files import finish, start_python

EXAMPLES = ROOT / "docs" / "examples"


def load(name):
    """An example as a module."""
    with mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]):
        return importlib.import_module(name)


def call(name, *arguments, capsys):
    """What an example's `main` prints, in this process."""
    with mock.patch.object(sys, "argv", [name, *map(str, arguments)]):
        load(name).main()
    return capsys.readouterr().out


def run(script, *arguments):
    """What a script prints, in a process of its own and on the CPU."""
    command = [sys.executable, *map(str, [EXAMPLES / script, *arguments])]
    variables = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": 1}
    process = start_python(f"import os; os.execv({command[0]!r}, {command!r})", path=[EXAMPLES], **variables)
    return finish(process, timeout=550)[0]
