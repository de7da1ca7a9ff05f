"""The `pipeflow` command. A subcommand's module has `add_arguments(parser)`, and `run(options)` for the exit status."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

import pipeflow

# By command: its module, which is imported only when it is chosen, and its help.
_COMMANDS = {
    "demo": ("demo", "train a small network for a few seconds"),
    "ops": ("ops", "list the operators, or describe one"),
    "doctor": ("doctor", "show which back ends are usable, and test them"),
    "check": ("check", "decode a folder of images, and list bad files, odd formats and class counts"),
    "index": ("index", "count the samples in each shard, so that a reader can stream them"),
    "profile": ("scripts", "run a pipeline, and show where its time goes"),
    "preview": ("scripts", "draw a few samples after each operator"),
    "explain": ("scripts", "show the stages of a pipeline"),
    "warm": ("scripts", "compile a pipeline's kernels into the cache, as when building an image"),
    "iobench": ("iobench", "find out whether a storage system can feed your accelerators"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    options = _parser(arguments[0] if arguments else None).parse_args(arguments)
    try:
        status: int = options.run(options)
        sys.stdout.flush()
    except pipeflow.PipeflowError as error:
        print(f"pipeflow {options.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `pipeflow ops | head`; Python would otherwise complain again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pipeflow", description=pipeflow.__doc__)
    parser.add_argument("--version", action="version", version=f"pipeflow {pipeflow.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module_name, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name == chosen:
            module = importlib.import_module(f"{__name__}.{module_name}")
            command.set_defaults(run=module.run, command=name)
            module.add_arguments(command)
    return parser
