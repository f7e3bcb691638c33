"""The `tipe` command. Results go to standard output, and all else to standard error."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import tipe
from tipe.cli import evaluate, export, inspect, predict, train
from tipe.errors import TipeError, suggest
from tipe.support.system import print_any_script
from tipe.support.terminal import complain, show_note

COMMANDS = {"train": train, "eval": evaluate, "predict": predict, "export": export, "inspect": inspect}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        complain(f"{message} (see `{self.prog} --help`)")
        sys.exit(2)


def parser() -> Parser:
    top = Parser(prog="tipe", description=tipe.__doc__, epilog="example: tipe train --data mnist", allow_abbrev=False)
    top.add_argument("--version", action="version", version=f"tipe {tipe.__version__}")
    commands = top.add_subparsers(dest="command", metavar="COMMAND")
    for name, module in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=module.__doc__,
            description=module.__doc__,
            epilog=f"examples:{module.EXAMPLES}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.configure(command)
        command.add_argument("--threads", type=int, metavar="N", help="threads to run on (default: one for each core)")
    return top


def main(arguments: Sequence[str] | None = None, default_data: Path | None = None) -> int:
    """Run a command, and return its exit status. `default_data` is what `train` uses without --data."""
    arguments, top = list(sys.argv[1:] if arguments is None else arguments), parser()
    if arguments and not arguments[0].startswith("-") and arguments[0] not in COMMANDS:
        top.error(f"unknown command {arguments[0]!r}; {suggest(arguments[0], COMMANDS)}")
    args = top.parse_args(arguments or ["--help"], argparse.Namespace(default_data=default_data))
    sys.stdout, sys.stderr = sys.stdout or io.StringIO(), sys.stderr or io.StringIO()  # None, if closed
    print_any_script()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)  # they are the command's notes, whatever Python was told
            warnings.showwarning = show_note
            if args.threads is not None:
                tipe.set_num_threads(args.threads)
            status = COMMANDS[args.command].run(args) or 0
            sys.stdout.flush()
            return status
    except (TipeError, MemoryError) as error:
        complain(str(error) or "out of memory")
        return 1
    except KeyboardInterrupt:
        return 130
    except OSError as error:  # from printing: files' errors are TipeErrors
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # as after `| head`
            complain(f"cannot print: {error.strerror}")
        return 1
