"""Formats text for terminals, HTML, JSON and CSV, so that a user's names never act as escapes, markup or formulas."""

import csv
import html
import io
import json
import math
import re
from collections.abc import Iterable, Sequence

# Each of these is the inside of a regular expression's [...].
CONTROLS = "\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff"  # with the surrogates that stand for undecodable bytes
REORDERING = "\u202a-\u202e\u2066-\u2069"  # these can make the rest of a line read backwards


def printable(text: object, spelt: str = CONTROLS + REORDERING) -> str:
    """Return `str(text)` with its control characters written as backslash escapes.

    The spaces and joiners of every writing system stay as they are.

    Args:
        text: The value to show.
        spelt: The characters to escape, as the inside of a regular expression's [...].
    """

    def escape(match: re.Match[str]) -> str:
        """Return the matched character as Python writes it in a string literal, without the quotes."""
        return ascii(match[0])[1:-1]

    return re.sub(f"[{spelt}]", escape, str(text))


def show_shape(shape: Sequence[object]) -> str:
    """Return a shape as text: "3x32x32", or "batch x 10" if an axis has a name, or "scalar" if it has no axes."""
    has_named_axis = any(isinstance(size, str) for size in shape)
    separator = " x " if has_named_axis else "x"
    return separator.join(map(str, shape)) or "scalar"


def table(rows: Sequence[Sequence[object]], left: int = 1) -> str:
    """Return rows as a plain-text table. The first `left` columns are aligned left, and the others right."""
    text_rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*text_rows, strict=True)]
    lines = []
    for row in text_rows:
        cells = [cell.ljust(widths[i]) if i < left else cell.rjust(widths[i]) for i, cell in enumerate(row)]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def escaped(text: object) -> str:
    """Return `str(text)` made safe to put in HTML, with its markup and control characters escaped."""
    return html.escape(printable(text))


def paragraph(text: object) -> str:
    """Return text as an HTML paragraph, escaped."""
    return f"<p>{escaped(text)}</p>"


def html_table(rows: Sequence[Sequence[object]]) -> str:
    """Return rows as an HTML table, with every cell escaped. The first row holds the headings."""
    headings, *body = rows
    html_rows = [html_row(headings, "th")] + [html_row(row, "td") for row in body]
    return f"<table>{''.join(html_rows)}</table>"


def html_row(cells: Sequence[object], tag: str) -> str:
    """Return one row of an HTML table, with each cell escaped and inside `tag`, which is "th" or "td"."""
    html_cells = "".join(f"<{tag}>{escaped(cell)}</{tag}>" for cell in cells)
    return f"<tr>{html_cells}</tr>"


def as_json(value: object) -> str:
    """Return a value as indented JSON, with null for NaN and the infinities, which JSON cannot hold."""
    return json.dumps(without_non_finite(value), indent=2)


def without_non_finite(value: object) -> object:
    """Return a copy of nested dicts, lists and tuples with None for every float that is NaN or infinite."""
    if isinstance(value, dict):
        return {key: without_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_non_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def listed(names: Sequence[object], most: int = 20) -> str:
    """Return names joined by commas. If there are more than `most`, end with their total, as in "a, b, ... (35)"."""
    ending = f", ... ({len(names):,})" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + ending


def counted(count: int, noun: str) -> str:
    """Return a count with its noun in the singular or the plural: "1 image", "2 boxes" or "1,000 classes"."""
    if count == 1:
        return f"1 {noun}"
    plural_ending = "es" if noun.endswith(("s", "x")) else "s"
    return f"{count:,} {noun}{plural_ending}"


def percent(fraction: float) -> str:
    """Return a fraction as a percentage with two decimals, such as "97.50%", or "-" for NaN."""
    return "-" if math.isnan(fraction) else f"{fraction:.2%}"


def show_number(number: float) -> str:
    """Return a number with four significant digits, or "-" for NaN. From 1,000 to 1e15, it is written out whole."""
    if math.isnan(number):
        return "-"
    return f"{number:,.0f}" if 1000 <= abs(number) < 1e15 else f"{number:.4g}"


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """Return rows as the text of a CSV file that is safe to open in a spreadsheet."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in rows:
        writer.writerow(map(safe_csv_cell, row))
    return text.getvalue()


def safe_csv_cell(value: object) -> object:
    """Return a string with its control characters escaped, and an apostrophe in front if it looks like a formula.

    A signed integer such as "-1" does not count as a formula. A value that is not a string is returned unchanged.
    """
    if not isinstance(value, str):
        return value
    looks_like_formula = value.lstrip().startswith(("=", "+", "-", "@")) and not value[1:].isdecimal()
    return printable(f"'{value}" if looks_like_formula else value, CONTROLS)
