"""The FLAC and PNG short cuts against the libraries, each on its job. Exits non-zero if one gains less than 20%."""

import argparse
import tempfile
from pathlib import Path

from pipeflow.custom import helper
from pipeflow_operators.codecs import png
from pipeflow_operators.codecs.audio import flac
from qa.support.race import race
from qa.TL2_jobs import scripts
from qa.TL2_jobs.benchmark import JOBS

GOAL = 0.2
SHORT_CUTS = {"FLAC": ("Speech log-mel", "libsndfile"), "PNG": ("32x32 PNGs", "Pillow")}


def _decline(data, target, scratch):
    return False


def contender(short_cuts, **job):
    """Each runs in a process of its own, which has compiled nothing yet."""
    if not short_cuts:
        flac.decode, png.available = helper(_decline), lambda: False
    return scripts.contender("pipeflow", **job)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.8)
    options, missed = parser.parse_args(), False
    for name, (title, library) in SHORT_CUTS.items():
        job = JOBS[title]
        with tempfile.TemporaryDirectory() as folder:
            common = {"job": job.script, "root": job.make_data(Path(folder)), "batch_size": job.batch_size}
            both = {on: (contender, {"short_cuts": on, "threads": options.threads, **common}) for on in (True, False)}
            (ours, _), (theirs, _) = race(both, options.rounds, options.seconds).values()
        missed |= (gain := ours / theirs - 1) < GOAL
        print(f"{title}: {ours:,.0f} samples/s with the {name} short cut, {theirs:,.0f} with {library}: {gain:+.0%}")
    return missed


if __name__ == "__main__":
    raise SystemExit(main())
