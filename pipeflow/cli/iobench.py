"""`pipeflow iobench`: can this storage feed my accelerators?"""

import argparse
import contextlib
import json
import sys
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

from pipeflow import PipeflowError
from pipeflow_operators.storage import display, is_url, join
from pipeflow_plugins.iobench import report
from pipeflow_plugins.iobench.generating import generate
from pipeflow_plugins.iobench.ranks import Ranks, joined
from pipeflow_plugins.iobench.reading import Split
from pipeflow_plugins.iobench.settings import ACCELERATORS, PRESETS, Contents, Workload, flag
from pipeflow_plugins.iobench.timeline import Timeline, write_trace
from pipeflow_plugins.iobench.training import Training

_PLACEHOLDERS = {int: "N", float: "SECONDS", str: "DIR"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    _add_action(actions, "generate", "write training and validation sets in DLIO's layout", Contents)
    training = _add_action(actions, "run", "emulate training on a set that iobench or DLIO generated", Workload)
    training.add_argument(
        "--accelerator", choices=ACCELERATORS, help="sets a preset's batch size and compute time (default: h100)"
    )
    training.add_argument("--trace", metavar="FILE", help="write a Chrome trace of the reads, steps and checkpoints")
    training.add_argument("--json", action="store_true", help="print the report as one JSON object")


def _add_action(actions: Any, name: str, summary: str, settings: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = actions.add_parser(name, help=summary, description=summary)
    parser.add_argument("folder", metavar="DIR", help="holds train/ and valid/")
    parser.add_argument("--storage-root", metavar="ROOT", help="what DIR is relative to")
    parser.add_argument("--preset", choices=PRESETS, help="an MLPerf Storage workload; other flags override its values")
    for setting in fields(settings):
        kind, choices, text = (setting.metadata[key] for key in ("kind", "choices", "text"))
        text += "" if setting.default in (MISSING, None) else f" (default: {setting.default})"
        if kind is bool:
            parser.add_argument(flag(setting.name), action=argparse.BooleanOptionalAction, help=text)
        else:
            placeholder = None if choices else _PLACEHOLDERS[kind]
            parser.add_argument(flag(setting.name), type=kind, choices=choices, metavar=placeholder, help=text)
    return parser


def run(options: argparse.Namespace) -> int:
    folder = join(options.storage_root or "", options.folder)
    try:
        with joined() as ranks:
            if options.storage_root and folder == options.folder:
                raise PipeflowError(f"with --storage-root, DIR must be relative, not {display(folder)}")
            (_generate if options.action == "generate" else _train)(folder, options, ranks)
    except BrokenPipeError:
        raise
    except (OSError, ModuleNotFoundError, MemoryError) as error:
        raise PipeflowError(display(str(error))) from error
    return 0


def _given(options: argparse.Namespace, settings: Any) -> dict[str, Any]:
    return {f.name: value for f in fields(settings) if (value := getattr(options, f.name)) is not None}


def _local(path: str) -> Path:
    if is_url(path):
        raise PipeflowError(f"only local and mounted folders can be written to, not {display(path)}")
    return Path(path).expanduser()


def _generate(folder: str, options: argparse.Namespace, ranks: Ranks) -> None:
    contents = Contents.of(_given(options, Contents), options.preset)
    size = report.size_text(generate(_local(folder), contents, ranks))
    if not ranks.rank:
        train, valid = contents.counts.values()
        print(f"wrote {train:,} training and {valid:,} validation {contents.format} files, {size}, to {folder}")


def _train(folder: str, options: argparse.Namespace, ranks: Ranks) -> None:
    workload = Workload.of(_given(options, Workload), options.preset, options.accelerator)
    _local(workload.checkpoint_dir or "")
    train, valid = Split.find(folder, "train"), Split.find(folder, "valid") if workload.eval_every else None
    memory_bytes = sum(dict(ranks.gather(report.host())).values())
    stored_bytes = 0 if ranks.rank else train.stored_bytes()
    warnings = [] if ranks.rank else list(report.doubts(train, stored_bytes, memory_bytes))
    _warn(warnings)  # now, since the run may take hours
    tracing = options.trace and not ranks.rank
    with _local(options.trace).open("w") if tracing else contextlib.nullcontext() as trace:
        ranks.barrier()  # so that the timelines start together
        timeline = Timeline(ranks.rank, tracing=bool(options.trace))
        records = ranks.gather(Training(workload, train, valid, ranks, timeline).run())
        events = ranks.gather(timeline.events)
        if trace:
            write_trace(trace, events)
    if not ranks.rank:
        summary = report.summarise(workload, train, stored_bytes, records, warnings)
        _warn(summary["warnings"][len(warnings) :])
        print(json.dumps(summary) if options.json else report.as_text(summary))


def _warn(warnings: list[str]) -> None:
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr, flush=True)
