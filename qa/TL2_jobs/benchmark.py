"""Whole jobs on the CPU, beside every peer that can do them. Exits non-zero if a goal is missed."""

import argparse
import importlib
import math
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field, replace
from functools import cache, partial
from html import escape
from pathlib import Path

from qa.support import DATA
from qa.support.race import race
from qa.TL2_jobs import inputs, scripts


@dataclass
class Job:
    script: str
    make_data: object
    batch_size: int
    goal: float  # against DALI, or the best peer if DALI is not among them
    peers: tuple[str, ...]
    floor: str = "decode_image"
    options: dict = field(default_factory=dict)  # for pipeflow's decoder


STILLS = ("DALI", "torchvision", "OpenCV")
JOBS = {
    "ImageNet training": Job("classification", inputs.imagenet, 128, 3, (*STILLS, "SPDL")),
    "ImageNet, cached": Job("classification", inputs.imagenet, 128, 12, ("DALI",), options={"cache_size": 1000}),
    "ImageNet with RandAugment": Job("rand_augment", inputs.imagenet, 128, 2, ("DALI", "torchvision")),
    "12-megapixel photos": Job("classification", inputs.photos, 4, 2, STILLS, options={"reduced_scale": True}),
    "SSD on COCO": Job("ssd", inputs.coco, 32, 2, ("DALI",)),
    "Speech log-mel": Job("speech", inputs.speech, 16, 1.5, ("DALI", "torch"), "decode_audio"),
    "Video clips": Job("video", inputs.video, 4, 1.1, ("OpenCV", "SPDL"), "decode_clip"),
    "32x32 JPEGs": Job("thumbnails", partial(inputs.thumbnails, extension="jpg"), 512, 2, STILLS),
    "32x32 PNGs": Job("thumbnails", partial(inputs.thumbnails, extension="png"), 512, 2, STILLS),
}


def peer(runner, **arguments):
    """Imported late, so that pipeflow's and DALI's processes are without torch."""
    return getattr(importlib.import_module("qa.TL2_jobs.peers"), runner)(**arguments)


@cache
def can_run(name):
    """SPDL decodes with the system's FFmpeg libraries, which a fresh machine lacks."""
    if name != "SPDL":
        return True
    trial = f"import spdl.io; spdl.io.demux_video({str(DATA / 'video' / 'cfr.mov')!r})"
    result = subprocess.run([sys.executable, "-c", trial], capture_output=True, text=True)
    if result.returncode:
        cause = (result.stderr.strip().splitlines() or ["it crashed"])[-1]
        print(f"SPDL is left out. It needs the system's FFmpeg libraries, as from `apt install ffmpeg`: {cause}")
    return not result.returncode


def entrants(job, common):
    found = {"pipeflow": (scripts.contender, {"library": "pipeflow", "job": job.script, **common, **job.options})}
    for name in job.peers:
        load = "opencv_reduced" if name == "OpenCV" and job.options else f"{name.lower()}_{job.script}"
        runner = "spdl_pipeline" if name == "SPDL" else "data_loader"
        dali = scripts.contender, {"library": "nvidia.dali", "job": job.script, **common}
        found[name] = dali if name == "DALI" else (peer, {"runner": runner, "load": load, **common})
    return found | {"floor": (peer, {"runner": "floor", "load": job.floor, **common})}


def chart(speedups):
    """An SVG with two bars for each job, on a logarithmic scale."""
    parts, left, unit = [], 190, 100

    def width(ratio):
        return max(unit * (math.log2(ratio) + 1), 1)

    for n, (name, ratios) in enumerate(speedups.items()):
        parts.append(f'<text x="{left - 8}" y="{44 + 40 * n}" text-anchor="end">{escape(name)}</text>')
        for k, ((other, ratio), colour) in enumerate(zip(ratios.items(), ("#2f6fd0", "#9dbdec"), strict=False)):
            y = 26 + 40 * n + 15 * k
            parts.append(f'<rect x="{left}" y="{y}" width="{width(ratio):.0f}" height="13" fill="{colour}"/>')
            parts.append(f'<text x="{left + width(ratio) + 5:.0f}" y="{y + 11}">{ratio:.1f}x {other}</text>')
    height = 30 + 40 * len(speedups)
    parts.append(f'<path d="M{left + unit} 20V{height}" stroke="#444" stroke-dasharray="3"/>')
    parts.append(f'<text x="{left + unit}" y="14" text-anchor="middle">as fast as the peer</text>')
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="800" height="{height}" style="font: 12px sans-serif">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the jobs' names")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.5)
    parser.add_argument("--write", type=Path, metavar="DOCS", help="update performance.md and jobs.svg in this folder")
    options = parser.parse_args()
    chosen = {name: job for name, job in JOBS.items() if re.search(options.only, name)}
    jobs = {name: replace(job, peers=tuple(filter(can_run, job.peers))) for name, job in chosen.items()}
    lines = [
        "| Job | pipeflow | DALI | Other peers | Decoding alone | Speed-up |",
        "|---|--:|--:|---|--:|--:|",
    ]
    print(*lines, sep="\n")
    speedups, missed = {}, False
    for name, job in jobs.items():
        with tempfile.TemporaryDirectory() as folder:
            common = {"root": job.make_data(Path(folder)), "threads": options.threads, "batch_size": job.batch_size}
            rates = {
                who: rate for who, (rate, _) in race(entrants(job, common), options.rounds, options.seconds).items()
            }
        ours, floor, others = rates["pipeflow"], rates["floor"], [who for who in job.peers if who != "DALI"]
        rivals = ["DALI"] * ("DALI" in rates) + sorted(others, key=rates.get)[-1:]
        speedups[name] = {who: ours / rates[who] for who in rivals}
        missed |= (ratio := speedups[name][rivals[0]]) < job.goal
        cells = [f"{ours:,.0f}", f"{rates['DALI']:,.0f}" if "DALI" in rates else ""]
        cells += [", ".join(f"{who} {rates[who]:,.0f}" for who in others), f"{floor:,.0f}", f"{ratio:.2f}x"]
        lines.append(f"| {name} | {' | '.join(cells)} |")
        print(lines[-1], f"misses the goal of {job.goal}x" * (ratio < job.goal), flush=True)
    if options.write:
        page = options.write / "performance.md"
        page.write_text(
            re.sub(r"^\| Job \|.*\n(\|.*\n)*", "\n".join(lines) + "\n", page.read_text(), flags=re.MULTILINE)
        )
        (options.write / "jobs.svg").write_text(chart(speedups))
    return missed


if __name__ == "__main__":
    raise SystemExit(main())
