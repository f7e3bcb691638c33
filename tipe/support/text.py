"""Text for the terminal and for spreadsheets, in which users' names must stay text."""

import csv
import html
import io
import json
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

CONTROLS = "\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff"  # and the stand-ins for bytes that are not text
REORDERING = "\u202a-\u202e\u2066-\u2069"  # these can make the rest of a line read backwards


def printable(text: object, spelt: str = CONTROLS + REORDERING) -> str:
    """`text` with control characters spelt out. Every script's spaces and joiners stay as they are."""
    return re.sub(f"[{spelt}]", lambda found: ascii(found[0])[1:-1], str(text))


def show_shape(shape: Sequence[object]) -> str:
    return (" x " if any(isinstance(size, str) for size in shape) else "x").join(map(str, shape)) or "scalar"


def table(rows: Sequence[Sequence[object]], left: int = 1) -> str:
    """Aligned columns, of which the first `left` are set flush left."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [
        "  ".join(cell.ljust(widths[i]) if i < left else cell.rjust(widths[i]) for i, cell in enumerate(row))
        for row in cells
    ]
    return "\n".join(line.rstrip() for line in lines)


def escaped(text: object) -> str:
    """For HTML."""
    return html.escape(printable(text))


def paragraph(text: object) -> str:
    return f"<p>{escaped(text)}</p>"


def html_table(rows: Sequence[Sequence[object]]) -> str:
    """The first row has the headings."""
    tags = ["th", *["td"] * (len(rows) - 1)]
    lines = ("".join(f"<{tag}>{escaped(cell)}</{tag}>" for cell in row) for tag, row in zip(tags, rows, strict=True))
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def as_json(value: Any) -> str:
    """With null for what is not finite."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return list(map(finite, item))
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=2)


def listed(names: Sequence[object], most: int = 20) -> str:
    """The first few of some names, and how many there are."""
    rest = f", ... ({len(names):,})" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + rest


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}{'es' if noun.endswith(('s', 'x')) else 's'}"


def percent(fraction: float) -> str:
    return "-" if math.isnan(fraction) else f"{fraction:.2%}"


def amount(number: float) -> str:
    """Four significant digits, and large numbers written out."""
    if math.isnan(number):
        return "-"
    return f"{number:,.0f}" if 1000 <= abs(number) < 1e15 else f"{number:.4g}"


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """Text that a spreadsheet would take for a formula gets an apostrophe in front."""

    def cell(value: object) -> object:
        if not isinstance(value, str):
            return value
        formula = value.lstrip().startswith(("=", "+", "-", "@")) and not value[1:].isdecimal()
        return printable(f"'{value}" if formula else value, CONTROLS)

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(cell, row) for row in rows)
    return text.getvalue()
