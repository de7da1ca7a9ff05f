"""The DINO example against the paper's probabilities."""

import numpy as np
from PIL import Image

from pipeflow import Loader, recipes
from qa.support.examples import call, load

example = load("dino_views")


def test_views_are_grey_flipped_and_solarised_as_often_as_the_paper_says(tmp_path):
    ramp = np.broadcast_to(np.linspace(0, 90, 80)[:, None] + (160, 120, 100), (60, 80, 3))
    (tmp_path / "class").mkdir()
    Image.fromarray(ramp.astype(np.uint8)).save(tmp_path / "class" / "ramp.png")
    with Loader(example.views(tmp_path, 16, 8, batch_size=1000), "pad") as loader:
        views = [example.as_pixels(view).astype(int) for view in next(iter(loader))["views"]]
    assert [view.shape[1] for view in views] == [16] * 2 + [8] * 8
    assert len({view.tobytes() for view in views}) == 10
    for n, view in enumerate(views):
        grey, slope = (np.ptp(view, axis=3) == 0).all(axis=(1, 2)), view[:, 0, -1, 2] - view[:, 0, 0, 2]
        assert abs(grey.mean() - 0.2) < 0.05 and abs((slope < 0).sum() / (slope != 0).sum() - 0.5) < 0.06
        # The first view is never dark throughout, but those of the second that are solarised always are.
        assert n > 1 or abs((view.max(axis=(1, 2, 3)) < 128).mean() - 0.2 * n) < 0.07


def test_dino_views_and_its_recipe_run(tmp_path, capsys):
    root = load("sample_data").make("images") / "val"
    assert "[224, 224, 96, 96," in call("dino_views", root, "--draw", tmp_path / "views.png", capsys=capsys)
    assert Image.open(tmp_path / "views.png").width == 2 * 224 + 8 * 96
    with Loader(recipes.dino(root, global_size=9, local_size=5, local_count=1, batch_size=2, device="cpu")) as loader:
        assert [view.shape for view in next(iter(loader))["views"]] == [(2, 3, 9, 9)] * 2 + [(2, 3, 5, 5)]
