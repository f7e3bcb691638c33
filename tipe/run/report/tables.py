"""The report's tables, as HTML. None is cut off on a narrow screen without saying so."""

from collections.abc import Sequence

from tipe.support.text import escaped

# The confusion matrix's columns have fixed widths, in rem, so it is known when it no longer fits.
NAME_WIDTH = 5.75
CELL_WIDTH = 2.25
LONGEST_UPRIGHT_NAME = 3  # characters. If any name is longer, those above the columns are turned
STRONGEST_SHADE = 0.6  # the opacity of a cell's colour, under which its number stays legible


def table(rows: Sequence[Sequence[str]], css_class: str, weakest_row: int | None = None) -> str:
    """Return a table whose first row has the headings. `weakest_row`, counted after those, is marked.

    Each cell carries its heading too, which the style sheet shows where it stacks the cells of a narrow table.
    """
    headings, *body = rows
    html = "<thead><tr>" + "".join(f"<th>{escaped(heading)}</th>" for heading in headings) + "</tr></thead>"
    for number, (name, *cells) in enumerate(body):
        mark = " <mark>weakest</mark>" if number == weakest_row else ""
        html += f'<tr><th scope="row"><bdi>{escaped(name)}</bdi>{mark}</th>'
        for heading, cell in zip(headings[1:], cells, strict=True):
            html += f'<td data-heading="{escaped(heading)}">{escaped(cell)}</td>'
        html += "</tr>"
    return f'<table class="stacking {css_class}">{html}</table>'


def confusion_matrix(classes: Sequence[str], counts: Sequence[Sequence[int]], as_percentages: bool) -> str:
    """Return a table of `counts` by [true class, predicted class]. Each cell is shaded by its share of its row."""
    column_headings = "".join(f"<th><bdi>{escaped(name)}</bdi></th>" for name in classes)
    html = f"<thead><tr><td>true ↓<br>predicted →</td>{column_headings}</tr></thead>"
    for row, (name, row_counts) in enumerate(zip(classes, counts, strict=True)):
        html += f'<tr><th scope="row"><bdi>{escaped(name)}</bdi></th>'
        for column, count in enumerate(row_counts):
            share = count / max(1, sum(row_counts))
            text = f"{share:.0%}" if as_percentages else str(count)
            colour = "right" if row == column else "wrong"
            shade = STRONGEST_SHADE * share**0.5  # so that rare mistakes show too
            html += f'<td style="background:rgb(var(--{colour})/{shade:.2f})">{text}</td>' if count else "<td></td>"
        html += "</tr>"

    width = NAME_WIDTH + CELL_WIDTH * len(classes)
    hint = f"<style>@container (width < {width:g}rem) {{ .hint {{ display: block; }} }}</style>"
    hint += '<p class="hint">Scroll sideways to see every column.</p>'
    matrix = f'<table style="width:{width:g}rem;--name-width:{NAME_WIDTH}rem">{html}</table>'
    turned = " turned" if max(map(len, classes)) > LONGEST_UPRIGHT_NAME else ""
    return f'<div class="matrix{turned}">{hint}<div class="scrolling" tabindex="0">{matrix}</div></div>'
