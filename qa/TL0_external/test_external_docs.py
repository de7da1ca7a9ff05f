"""The code in the pages on samplers and on data from Python runs, assertions included."""

import re

import pytest

from qa.support import ROOT
from qa.support.files import run_python


@pytest.mark.parametrize("page", ["samplers.md", "external.md"])
def test_page(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert blocks
    run_python("\n".join(blocks))
