"""The input of a robot's policy: each row of Parquet is one step, with the last few frames from two cameras.

python robot_episodes.py [PARQUET]
"""

import argparse

import numpy as np
import sample_data

from pipeflow import Loader, fn, math, pipeline_def

CAMERAS = ("top", "side")
WINDOW = np.array([-0.4, -0.2, 0.0])  # seconds from the step
SIZE = 64


@pipeline_def(batch_size=16, seed=0)
def steps(table):
    row = fn.readers.parquet(files=table, random_shuffle=True)

    # A video holds many episodes, so a window must not reach back into the one before. It repeats the first frame.
    wanted = row["timestamp"] + WINDOW
    times = row["episode_start"] + math.max(wanted, 0.0)

    batch = {"state": row["state"], "action": row["action"], "is_padding": wanted < -1e-4}
    for camera in CAMERAS:
        # A time that is not in the video means that the table is wrong, so it should fail and not give a black frame.
        frames = fn.decoders.video(path=row[camera], timestamps=times, pad_mode="none")
        batch[camera] = fn.crop_mirror_normalize(fn.resize(frames, size=(SIZE, SIZE)), std=255, output_layout="FCHW")
    return batch


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    columns = "timestamp, episode_start, state, action, and the paths of the videos top and side"
    parser.add_argument("table", nargs="?", metavar="PARQUET", help=f"a file or folder with the columns {columns}")
    table = parser.parse_args().table or sample_data.make("robot") / "steps.parquet"

    for batch in Loader(steps(table)):
        print({name: values.shape for name, values in batch.items()})


if __name__ == "__main__":
    main()
