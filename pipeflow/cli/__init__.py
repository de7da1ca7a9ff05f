"""The `pipeflow` command. Each subcommand is a module with a `run` that returns the exit status."""

import argparse
import os
import sys
from collections.abc import Sequence

import pipeflow


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        status = _dispatch(options)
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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pipeflow", description=pipeflow.__doc__)
    parser.add_argument("--version", action="version", version=f"pipeflow {pipeflow.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    demo = commands.add_parser("demo", help="train a small network for a few seconds")
    demo.add_argument(
        "folder", nargs="?", metavar="FOLDER", help="one sub-folder of images per class (default: generated JPEGs)"
    )

    ops = commands.add_parser("ops", help="list the operators, or describe one")
    ops.add_argument("name", nargs="?", metavar="NAME", help="an operator, such as decoders.image")
    ops.add_argument("--json", action="store_true", help="print a JSON list")

    commands.add_parser("doctor", help="show which back ends are usable, and test them")
    return parser


def _dispatch(options: argparse.Namespace) -> int:
    if options.command == "demo":
        from pipeflow.cli import demo

        return demo.run(options.folder)
    if options.command == "ops":
        from pipeflow.cli import ops

        return ops.run(options.name, as_json=options.json)
    from pipeflow.cli import doctor

    return doctor.run()
