from qa.support import ROOT
from qa.TL0_api.surface import PINNED, surface


def test_names_signatures_and_flags_are_as_pinned(monkeypatch):
    monkeypatch.chdir(ROOT)
    pinned, actual = set(PINNED.read_text().splitlines()), set(surface())
    assert sorted(pinned - actual) == [], "programs may rely on these. If they still work, run `make generated`"
    assert sorted(actual - pinned) == [], "`make generated` pins what is new"
