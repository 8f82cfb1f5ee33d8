"""The `loadguard` command: arguments, dispatch and exit status."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from loadguard.cli import InputError, check, probe, run, verify
from loadguard.cli.output import say, say_traceback, summary_of

COMMANDS = {"check": check, "probe": probe, "verify": verify, "run": run}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        if arguments.command != "run":
            status: int = COMMANDS[arguments.command].main(arguments)
            sys.stdout.flush()
            return status
        program = run.prepare(arguments)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader left, as `| head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:  # The one boundary: a library may raise anything on a damaged file.
        if arguments.traceback:
            sys.excepthook = lambda kind, raised, frames: say_traceback(raised)
            raise
        say(f"loadguard {arguments.command}: {error if isinstance(error, InputError) else summary_of(error)}")
        return 2
    program()  # outside the boundary, because its errors and its exit status are its own
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="loadguard",
        description="Fail the build when a version of torch, transformers or diffusers would load a model wrongly.",
        epilog="Exit status: 0 fine, 1 findings, 2 bad usage or unreadable input.",
        allow_abbrev=False,
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.HELP, description=module.DESCRIPTION, allow_abbrev=False)
        module.add_arguments(command)
        if module is not run:
            command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.add_argument("--traceback", action="store_true", help="show where an error arose, for a bug report")
    return parser
