"""Figures that are drawn without a display, in which users' names stay text."""

import contextlib
import io
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names

from tipe.errors import one_of
from tipe.support.chunks import ceil_div
from tipe.support.files import PathLike, as_path, replacing
from tipe.support.text import printable

WIDER_FONTS = ("Noto Sans CJK JP", "WenQuanYi Zen Hei", "Droid Sans Fallback", "Arial Unicode MS")


class Picture(Figure):
    """A figure that shows itself in a notebook, whether or not pyplot has been set up there."""

    def _repr_png_(self) -> bytes:
        with styled():
            self.savefig(content := io.BytesIO(), format="png")
        return content.getvalue()


@contextlib.contextmanager
def styled() -> Iterator[None]:
    fonts = ["DejaVu Sans", *(font for font in WIDER_FONTS if font in get_font_names())]
    style: Any = {"text.parse_math": False, "text.usetex": False, "font.family": fonts}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        yield


@contextlib.contextmanager
def drawing(path: PathLike | None, title: str, width: float, height: float) -> Iterator[Figure]:
    """A figure, which is written to any `path` when the block ends."""
    suffix = ".png" if path is None else as_path(path).suffix.lower()
    one_of("picture format", suffix, [".png", ".svg", ".pdf", ".jpg"])
    with styled():
        figure = Picture((width, height), dpi=110)
        figure.suptitle(title, y=1 - 0.12 / height)
        yield figure
        if path is not None:
            with replacing(path) as file:
                figure.savefig(file, format=suffix[1:])


def short(name: object, length: int = 14) -> str:
    text = printable(name)
    return text if len(text) <= length else f"{text[: length // 2]}…{text[length // 2 + 1 - length :]}"


def gallery(
    path: PathLike | None,
    title: str,
    images: np.ndarray | list[np.ndarray],
    captions: Sequence[str],
    colours: str = "gray",
    side: float = 1.0,
) -> Figure:
    """A grid in one set of axes, which draws several times faster than one for each image. `side` is in inches."""
    columns = min(8 if side == 1 else 4, max(4, len(images)))
    rows, lines = max(1, ceil_div(len(images), columns)), max((c.count("\n") + 1 for c in captions), default=0)
    height = 1.1 + 0.16 * lines
    with drawing(path, title, side * 1.2 * columns, side * (height * rows + 0.5)) as figure:
        axes = figure.add_axes((0, 0, 1, 1))
        axes.set_axis_off()
        for i, image in enumerate(images):
            x, y = 1.2 * (i % columns) + 0.6, height * (i // columns) + 1
            up, half = (0.5 * size / max(image.shape[1:]) for size in image.shape[1:])
            pixels = image[0] if len(image) == 1 else image.transpose(1, 2, 0)
            axes.imshow(pixels, cmap=colours, vmin=0, vmax=1, extent=(x - half, x + half, y + up, y - up))
            if captions:
                axes.text(x, y + up + 0.04, captions[i], ha="center", va="top", fontsize=7.5)
        axes.set(xlim=(0, 1.2 * columns), ylim=(height * rows + 0.5, 0))
    return figure
