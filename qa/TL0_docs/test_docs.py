"""The documentation's code runs, and what it says about arguments is true."""

import functools
import operator
import os
import re
import subprocess
import sys
from collections import Counter

import pytest

import pipeflow
from pipeflow import custom
from pipeflow.cli.demo import generate
from pipeflow.custom import kernels
from qa.support import ROOT

EXAMPLES = ROOT / "docs" / "examples"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs Python in a folder that has 100 JPEGs in imagenet/train."""
    folder = tmp_path_factory.mktemp("docs")
    generate(folder / "imagenet" / "train", per_class=25)
    paths = os.pathsep.join(map(str, [ROOT, ROOT / "operators", ROOT / "plugins", EXAMPLES]))
    environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}

    def run(*arguments):
        result = subprocess.run(
            [sys.executable, *map(str, arguments)], cwd=folder, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


def snippets(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))


def test_readme(python):
    assert python("-c", snippets("README.md")).splitlines() == [
        "torch.Size([64, 3, 224, 224]) torch.Size([64])",
        "torch.Size([36, 3, 224, 224]) torch.Size([36])",
    ]


def test_guide(python):
    assert "decoders.image + resize" in python("-c", snippets("docs/guide.md"))


def test_writing_operators(python):
    python("-c", snippets("docs/writing-operators.md"))


def test_the_authors_api_is_documented():
    page = (ROOT / "docs" / "writing-operators.md").read_text()
    assert [name for name in (*custom.__all__, *kernels.__all__) if f"`{name}`" not in page] == []


def test_inspecting(python):
    assert "bottleneck" in python("-c", snippets("docs/inspecting.md"))


def test_operators(python):
    assert python("-c", snippets("docs/operators.md")) == "(8, 3, 224, 224) (8, 4)\n"


def test_the_operator_reference_is_current(python):
    page = (ROOT / "docs" / "reference.md").read_text()
    assert "## decoders.image_random_crop" in page
    assert page == python("-m", "pipeflow", "ops", "--markdown"), "run `make generated`"


def test_every_example_has_a_test():
    tests = "".join(path.read_text() for path in (ROOT / "qa").rglob("test_*.py"))
    assert [path.name for path in EXAMPLES.glob("*.py") if f"def test_{path.stem}" not in tests] == []


SQUARES_AGAINST_SLICING = """
import custom_operator, numpy as np
from pipeflow import Loader, fn, pipeline_def

@pipeline_def(batch_size=100)
def both():
    images = fn.decoders.image(fn.readers.file(file_root="imagenet/train")[0])
    return images, fn.square_crop(images, position=1)

for image, square in zip(*next(iter(Loader(both()))), strict=True):
    side = min(image.shape[:2])
    np.testing.assert_array_equal(square, image[-side:, -side:])
"""


def test_custom_operator(python):
    output = python(EXAMPLES / "custom_operator.py", "imagenet/train")
    assert "decoders.image + square_crop + resize" in output
    assert output.endswith("(16, 64, 64, 3)\n")
    python("-c", SQUARES_AGAINST_SLICING)


def test_arguments_listed_as_refused_are_refused():
    section = (ROOT / "docs" / "dali.md").read_text().split("**Refused arguments**")[1].split("**")[0]
    rows = [names for line in section.splitlines() if (names := re.findall(r"`([\w.]+)`", line))]
    assert rows
    for name, *arguments in rows:
        function = pipeflow.Pipeline if name == "Pipeline" else operator.attrgetter(name)(pipeflow.fn)
        for argument in arguments:
            with pytest.raises(pipeflow.GraphError, match=f"'{argument}' is not supported"):
                function(**{argument: 1})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert broken_links(page) == []


def broken_links(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    targets = [(page.parent / path if path else page, anchor) for path, anchor in links]
    return [(path.name, a) for path, a in targets if not path.exists() or (a and a not in anchors(path))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


@functools.cache
def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    counts = Counter(re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{slug}-{n}" if n else slug for slug, count in counts.items() for n in range(count)}


def test_a_link_to_a_missing_heading_is_noticed(tmp_path):
    (page := tmp_path / "a.md").write_text("# Don't `go`\n```\n# code\n```\n[1](#dont-go) [2](a.md#code) [3](b.md)")
    assert broken_links(page) == [("a.md", "code"), ("b.md", "")]
