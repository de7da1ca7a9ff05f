"""Processes that open sockets, in a network namespace that has only loopback."""

import functools
import subprocess
import sys

from qa.support.files import start_python

_UNSHARE = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]


@functools.cache
def can_isolate():
    try:
        return subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode == 0
    except OSError:
        return False


def start_module(*arguments, isolated, **variables):
    """`python -m`, on this checkout."""
    command = [*(_UNSHARE if isolated else []), sys.executable, "-m", *map(str, arguments)]
    return start_python(f"import os; os.execvp({command[0]!r}, {command!r})", **variables)
