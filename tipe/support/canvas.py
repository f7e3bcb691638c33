"""Creates Matplotlib figures that need no display, and that show users' class and file names literally."""

import contextlib
import io
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names

from tipe.errors import check_choice
from tipe.support.chunks import ceil_div
from tipe.support.files import PathLike, as_path, atomic_write
from tipe.support.text import printable

# These cover scripts that Matplotlib's default font lacks, such as Chinese. They are used if they are installed.
FALLBACK_FONTS = ("Noto Sans CJK JP", "WenQuanYi Zen Hei", "Droid Sans Fallback", "Arial Unicode MS")
TITLE_MARGIN_INCHES = 0.12

# A gallery is laid out in units of an image's longer side.
CELL_WIDTH = 1.2
CELL_HEIGHT = 1.1  # without a caption
CAPTION_LINE_HEIGHT = 0.16
CAPTION_GAP = 0.04
TITLE_HEIGHT = 0.5


class NotebookFigure(Figure):
    """A Matplotlib figure that shows itself in a notebook, whether or not pyplot has been set up there."""

    def _repr_png_(self) -> bytes:
        """Return the figure as a PNG file's bytes. IPython calls this to display it."""
        content = io.BytesIO()
        with plot_style():
            self.savefig(content, format="png")
        return content.getvalue()


@contextlib.contextmanager
def plot_style() -> Iterator[None]:
    """Make Matplotlib draw text literally, never as TeX, with fallback fonts and no warnings about missing glyphs."""
    installed_fallbacks = [font for font in FALLBACK_FONTS if font in get_font_names()]
    style: Any = {  # Matplotlib's type for these keys is a private list of literals
        "text.parse_math": False,
        "text.usetex": False,
        "font.family": ["DejaVu Sans", *installed_fallbacks],
    }
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        yield


@contextlib.contextmanager
def drawing(path: PathLike | None, title: str, width: float, height: float) -> Iterator[Figure]:
    """Yield a new figure of `width` by `height` inches to draw on, and save it to any `path` when the block ends.

    Raises:
        ArgumentError: If the path does not end in .png, .svg, .pdf or .jpg.
    """
    suffix = ".png" if path is None else as_path(path).suffix.lower()
    check_choice("image format", suffix, [".png", ".svg", ".pdf", ".jpg"])
    with plot_style():
        figure = NotebookFigure((width, height), dpi=110)
        figure.suptitle(title, y=1 - TITLE_MARGIN_INCHES / height)
        yield figure
        if path is not None:
            with atomic_write(path) as file:
                figure.savefig(file, format=suffix[1:])


def shorten(name: object, length: int = 14) -> str:
    """Return a name as printable text of at most `length` characters, with "…" for its middle if it is too long."""
    text = printable(name)
    if len(text) <= length:
        return text
    head_length = length // 2
    tail_length = length - head_length - 1
    return f"{text[:head_length]}…{text[-tail_length:]}"


def gallery(
    path: PathLike | None,
    title: str,
    images: np.ndarray | list[np.ndarray],
    captions: Sequence[str],
    colours: str = "gray",
    side: float = 1.0,
) -> Figure:
    """Draw images in a grid, and return the figure.

    All the images share one set of axes, which draws several times faster than a set for each.

    Args:
        path: The file to save the figure to, or None.
        title: The title above the grid.
        images: The images, each of shape (channels, height, width), with values from 0 to 1.
        captions: The text under each image, or an empty list.
        colours: The name of the Matplotlib colour map for images with one channel.
        side: The longer side of each image, in inches. A row has up to 8 images of the default size, or else 4.
    """
    max_columns = 8 if side == 1 else 4
    columns = min(max_columns, max(4, len(images)))
    rows = max(1, ceil_div(len(images), columns))
    caption_lines = max((caption.count("\n") + 1 for caption in captions), default=0)
    # Lengths are in units of an image's longer side, until they are multiplied by `side`.
    row_height = CELL_HEIGHT + CAPTION_LINE_HEIGHT * caption_lines
    total_height = row_height * rows + TITLE_HEIGHT

    with drawing(path, title, side * CELL_WIDTH * columns, side * total_height) as figure:
        axes = figure.add_axes((0, 0, 1, 1))
        axes.set_axis_off()
        for index, image in enumerate(images):
            row, column = divmod(index, columns)
            centre_x = CELL_WIDTH * column + CELL_WIDTH / 2
            centre_y = row_height * row + (TITLE_HEIGHT + 0.5)
            channels, height, width = image.shape
            half_height = 0.5 * height / max(height, width)
            half_width = 0.5 * width / max(height, width)
            bottom = centre_y + half_height  # the y axis points down
            extent = (centre_x - half_width, centre_x + half_width, bottom, centre_y - half_height)
            pixels = image[0] if channels == 1 else image.transpose(1, 2, 0)
            axes.imshow(pixels, cmap=colours, vmin=0, vmax=1, extent=extent)
            if captions:
                axes.text(centre_x, bottom + CAPTION_GAP, captions[index], ha="center", va="top", fontsize=7.5)
        axes.set(xlim=(0, CELL_WIDTH * columns), ylim=(total_height, 0))
    return figure
