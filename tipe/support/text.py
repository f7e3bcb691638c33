"""Text for the terminal, in which users' names must stay text."""

from collections.abc import Sequence


def printable(text: object) -> str:
    """`text` with control characters spelt out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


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
