"""What the commands print with."""

import csv
import io
import json
import math
import shlex
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tipe.support.text import printable


def note(text: str) -> None:
    print("\n".join(map(printable, text.split("\n"))), file=sys.stderr, flush=True)


def complain(text: str) -> None:
    note(f"tipe: error: {text}")


def command(*words: object) -> str:
    """A `tipe` command that can be pasted into the shell that started this one."""
    program = (
        ["tipe"] if shutil.which("tipe") == str(Path(sys.executable).with_name("tipe")) else [python(), "-m", "tipe"]
    )
    return printable(shlex.join(map(str, [*program, *words])))


def python() -> Path:
    path = Path(sys.executable)
    return path.relative_to(Path.cwd()) if path.parent.parent.is_relative_to(Path.cwd()) else path


def print_json(value: Any) -> None:
    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return list(map(finite, item))
        return None if isinstance(item, float) and not math.isfinite(item) else item

    print(json.dumps(finite(value), indent=2))


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """Text that a spreadsheet would take for a formula gets an apostrophe in front."""

    def cell(value: object) -> object:
        if not isinstance(value, str):
            return value
        formula = value.lstrip().startswith(("=", "+", "-", "@")) and not value[1:].isdecimal()
        return "'" * formula + printable(value)

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(cell, row) for row in rows)
    return text.getvalue()


def percent(fraction: float) -> str:
    return "-" if math.isnan(fraction) else f"{fraction:.2%}"
