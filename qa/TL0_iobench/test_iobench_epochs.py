"""A storage benchmark must not serve a later epoch from its own memory."""

import shutil

import pytest

from pipeflow_plugins.iobench.ranks import Ranks
from pipeflow_plugins.iobench.reading import Reading, Split
from pipeflow_plugins.iobench.settings import FORMATS, IMAGES
from qa.support.iobench import generated


def epoch(loader):
    return [sample.tobytes() for (batch,) in loader for sample in batch]


@pytest.mark.parametrize(
    ("format", "per_file"), [(format, n) for format in FORMATS for n in (1, 3) if n == 1 or format not in IMAGES]
)
def test_a_renewed_loader_reads_the_files_again(tmp_path, format, per_file):
    def reading(folder):
        options = {"batch_size": 2, "threads": 0, "prefetch": 1, "framework": "none", "shuffle": True}
        return Reading(split=Split.find(folder, "train"), ranks=Ranks(), **options)

    contents = {"format": format, "files": 6, "sample_bytes": 100, "samples_per_file": per_file}
    old, new = (generated(tmp_path / str(seed), seed=seed, **contents) for seed in (0, 1))
    first = epoch(loader := reading(old).loader(0))
    shutil.copytree(new, old, dirs_exist_ok=True)
    with reading(old).renewed(loader, 2) as loader, reading(new).loader(2) as fresh:
        assert epoch(loader) == (expected := epoch(fresh))
    assert len(set(first + expected)) == 12 * per_file
