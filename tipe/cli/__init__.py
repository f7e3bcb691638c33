"""The `tipe` command. Results go to standard output; progress, notes and errors go to standard error.

Each subcommand is a module with a docstring (its help text), `EXAMPLES`, `configure(parser)` and `run(args)`.
"""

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
from tipe.support.system import allow_unicode_output
from tipe.support.terminal import print_error, show_note

COMMANDS = {"train": train, "eval": evaluate, "predict": predict, "export": export, "inspect": inspect}

EXIT_ERROR = 1
EXIT_USAGE = 2
EXIT_INTERRUPTED = 130  # 128 + SIGINT, which is how a shell reports Ctrl-C


class Parser(argparse.ArgumentParser):
    """An argument parser that reports a wrong command line in one line, without the whole usage text."""

    def error(self, message: str) -> NoReturn:
        """Print the message with a pointer to --help, and exit."""
        print_error(f"{message} (see `{self.prog} --help`)")
        sys.exit(EXIT_USAGE)


def build_parser() -> Parser:
    """Return the parser of the whole command line, with a subparser for each of COMMANDS."""
    parser = Parser(
        prog="tipe", description=tipe.__doc__, epilog="example: tipe train --data mnist", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"tipe {tipe.__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, module in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=module.__doc__,
            description=module.__doc__,
            epilog=f"examples:{module.EXAMPLES}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.configure(subparser)
        subparser.add_argument(
            "--threads", type=int, metavar="N", help="threads to run on (default: one for each core)"
        )
    return parser


def main(arguments: Sequence[str] | None = None, default_data: Path | None = None) -> int:
    """Run the `tipe` command. An error that the user can fix is printed as a message, without a traceback.

    Args:
        arguments: The command line without the program's name. The default is `sys.argv[1:]`.
        default_data: The data that `tipe train` uses if there is no --data.

    Returns:
        The exit status: 0 for success, 1 after an error, and 130 after Ctrl-C.

    Raises:
        SystemExit: The command line is wrong (status 2), or asks only for the help or the version (status 0).
    """
    args = parse_arguments(sys.argv[1:] if arguments is None else arguments, default_data)
    prepare_output_streams()
    try:
        return run_command(args)
    except (TipeError, MemoryError) as error:
        print_error(str(error) or "out of memory")
        return EXIT_ERROR
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except OSError as error:
        # Printing failed, since an error with any other file is raised as a TipeError. Python flushes standard output
        # as it exits, which would fail again unless the output is redirected.
        null_device = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null_device, sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # a closed pipe is normal, as in `tipe ... | head`
            print_error(f"cannot print: {error.strerror}")
        return EXIT_ERROR


def parse_arguments(arguments: Sequence[str], default_data: Path | None) -> argparse.Namespace:
    """Parse a command line, and add `default_data` to the result.

    An empty command line prints the help. A misspelt command gets an error that suggests the right one.
    """
    parser = build_parser()
    words = list(arguments) or ["--help"]
    first_word = words[0]
    if not first_word.startswith("-") and first_word not in COMMANDS:
        parser.error(f"unknown command {first_word!r}; {suggest(first_word, COMMANDS)}")
    return parser.parse_args(words, argparse.Namespace(default_data=default_data))


def prepare_output_streams() -> None:
    """Make standard output and standard error accept any Unicode text, even if they are closed."""
    # Python sets a stream to None if the process was started with it closed.
    if sys.stdout is None:
        sys.stdout = io.StringIO()
    if sys.stderr is None:
        sys.stderr = io.StringIO()
    allow_unicode_output()


def run_command(args: argparse.Namespace) -> int:
    """Run the subcommand that `args` names, printing its warnings as notes, and return its exit status."""
    with warnings.catch_warnings():
        # The notes are part of the command's output, so -W and PYTHONWARNINGS must not hide them or make them errors.
        warnings.simplefilter("default", UserWarning)
        warnings.showwarning = show_note
        if args.threads is not None:
            tipe.set_num_threads(args.threads)
        status = COMMANDS[args.command].run(args)
        sys.stdout.flush()  # so that a failure to print is raised here, where `main` can report it
    return 0 if status is None else status
