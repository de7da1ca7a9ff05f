"""A whole job on a home that is read-only or full: a real file system, in a mount namespace of the job's own."""

import io
import subprocess
import sys
import tarfile

import pytest

from qa.support.files import run_python

# It compiles kernels and builds an index.
JOB = """
import sys
from pipeflow import Loader, Pipeline, fn

with Pipeline(2, 1) as pipe:
    pipe.set_outputs(fn.readers.webdataset(paths=sys.argv[1], ext="txt"))
print([bytes(sample) for batch in Loader(pipe) for sample in batch])
"""
HOMES = {
    "read-only": 'mount -t tmpfs -o ro none "$HOME"',
    "full": 'mount -t tmpfs -o size=4k none "$HOME" && head -c 4096 /dev/zero >"$HOME/filler"',
}


@pytest.mark.parametrize("home", HOMES)
def test_it_costs_only_time_and_the_remedy_is_named(tmp_path, home):
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{HOMES[home]} && exec "$@"', "-"]
    (folder := tmp_path / "home").mkdir()
    if subprocess.run(["env", f"HOME={folder}", *command, "true"], capture_output=True).returncode:
        pytest.skip("mount namespaces are not available")
    with tarfile.open(shard := tmp_path / "shard.tar", "w") as archive:
        for name in "abc":
            member = tarfile.TarInfo(f"{name}.txt")
            member.size = 2
            archive.addfile(member, io.BytesIO(name.encode() * 2))
    (temporary := tmp_path / "temporary").mkdir()
    variables = {"HOME": folder, "TMPDIR": temporary, "PIPEFLOW_CACHE_DIR": "", "XDG_CACHE_HOME": ""}
    command += [sys.executable, "-c", JOB, str(shard)]
    output, errors = run_python(f"import os; os.execvp('unshare', {command!r})", **variables)
    assert output == "[b'aa', b'bb', b'cc']\n"
    assert "set PIPEFLOW_CACHE_DIR" in errors and "Traceback" not in errors
    assert not list(temporary.iterdir())
