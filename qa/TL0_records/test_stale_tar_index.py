"""A tar's members have no checksum, so an index file that does not fit it would give the wrong bytes unnoticed."""

import io
import tarfile
import warnings

import pytest

from pipeflow import fn
from pipeflow.errors import DataWarning
from qa.support.files import write_tree
from qa.support.records import tar
from qa.support.stored import read_bytes


def shard(*sizes, form=tarfile.PAX_FORMAT):
    """Its names need an extended header."""
    return tar([(f"{'é' * 60}{n}.bin", b"x" * size) for n, size in enumerate(sizes)], form)


def index_of(content):
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        lines = [f"bin {member.offset_data} {member.size} {member.name}" for member in archive]
    return "\n".join([f"v1.2 {len(lines)}", *lines]).encode()


def samples(folder, content, index, **options):
    path, index_path = write_tree(folder, {"a.tar": content, "a.idx": index})
    return read_bytes(fn.readers.webdataset, paths=path, ext="bin", index_paths=index_path, **options)


@pytest.mark.parametrize("options", [{}, {"shard_sizes": [3]}])
@pytest.mark.parametrize("sizes", [(600, 20, 30), (10, 20, 31)])
def test_the_index_of_an_earlier_version_is_reported(tmp_path, sizes, options):
    with pytest.warns(DataWarning, match=r"a\.tar does not fit its index file"):
        samples(tmp_path, shard(*sizes), index_of(shard(10, 20, 30)), **options)


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_its_own_index_is_not(tmp_path, form):
    content = shard(10, 600, 0, form=form)
    with warnings.catch_warnings():
        warnings.simplefilter("error", DataWarning)
        assert samples(tmp_path, content, index_of(content)) == [(b"x" * size,) for size in (10, 600, 0)]


def test_a_long_name_that_wds2idx_has_misplaced_is_reported(tmp_path):
    """It gives the offset of the name itself, which GNU tar stores in a block before the member's header."""
    content = tar({f"{'a' * 100}.bin": b"AA", "b.bin": b"B"})
    with pytest.warns(DataWarning, match=r"a\.tar does not fit its index file"):
        samples(tmp_path, content, f"v1.2 2\nbin 512 2 {'a' * 100}.bin\nbin 2560 1 b.bin".encode())
