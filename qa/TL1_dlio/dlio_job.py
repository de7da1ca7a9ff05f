"""For each rank of an MPI job: run DLIO once for each entry of a JSON file, and note what the plugin delivers."""

import json
import sys
import zlib
from pathlib import Path

import numpy as np

from qa.support.dlio import run_dlio  # isort: skip

from pipeflow.plugin.dlio import DataLoader

unwatched = DataLoader.next


def watched(self):
    delivered.setdefault(str(self.dataset_type), []).append(epoch := [])
    for batch in unwatched(self):
        epoch += [zlib.crc32(np.asarray(sample).tobytes()) for sample in batch]
        delivered["module"], delivered["rank"] = type(batch[0]).__module__.partition(".")[0], self._args.my_rank
        yield batch


DataLoader.next = watched
for output, settings in json.loads(Path(sys.argv[1]).read_text()).items():
    delivered = {}
    try:
        run_dlio(output, settings)
    except ValueError as error:
        Path(output, "error").write_text(str(error))
    if delivered:
        Path(output, f"delivered-{delivered['rank']}.json").write_text(json.dumps(delivered))
