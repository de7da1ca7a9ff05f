"""The robot example: each frame shows the arm where the table says that it was."""

import numpy as np
import pyarrow.parquet as pq

from pipeflow import Loader
from qa.support.examples import call, load

example = load("robot_episodes")


def tip(frame):
    """The centre of the bright spot, as fractions of the width and the height."""
    return (np.argwhere(frame.mean(axis=0) > 0.5).mean(axis=0)[::-1] + 0.5) / example.SIZE


def test_robot_episodes(tmp_path, capsys):
    table = load("sample_data").make("robot", tmp_path) / "steps.parquet"
    states, seen = np.array(pq.read_table(table)["state"].to_pylist()), []
    for batch in Loader(example.steps(table)):
        for n, state in enumerate(batch["state"]):
            seen.append(row := abs(states - state).sum(axis=1).argmin())
            back = np.array([4, 2, 0])  # steps, in episodes of 30
            assert batch["is_padding"][n].tolist() == (back > row % 30).tolist()
            places = states[row - np.minimum(back, row % 30)]
            for camera, axes in ("top", [0, 1]), ("side", [0, 2]):
                np.testing.assert_allclose(list(map(tip, batch[camera][n])), places[:, axes], atol=0.015)
    assert sorted(seen) == list(range(120))
    assert "'side': (16, 3, 3, 64, 64)" in call("robot_episodes", table, capsys=capsys)
