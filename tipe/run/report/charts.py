"""Draws a run's training curves as SVG. Sizes are in SVG units, in which y grows downwards."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tipe.evaluation import PERCENT_METRICS, title_of
from tipe.support.chunks import ceil_div

WIDTH = 320
HEIGHT = 200
# The edges of the plot. The axes' labels lie outside them.
LEFT = 46
RIGHT = WIDTH - 10
TOP = 18
BOTTOM = HEIGHT - 34
MOST_POINTS = 200
MOST_INTERVALS = 5  # between an axis's ticks

History = Sequence[Mapping[str, float]]  # the metrics of each epoch, by name
Curve = list[tuple[float, float]]  # (epoch, value) points


class Axis(NamedTuple):
    """Maps values from `low` to `high` onto coordinates from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float

    def place(self, value: float) -> float:
        """Return a value's coordinate."""
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)


def round_step(span: float) -> float:
    """Return 1, 2 or 5 times a power of ten: the least that cuts a span into at most MOST_INTERVALS."""
    least = span / MOST_INTERVALS
    power = 10 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)


def ticks_around(values: Sequence[float]) -> list[float]:
    """Return at least two round numbers at equal steps, which enclose the values."""
    low = min(values)
    high = max(values)
    step = round_step(max(high - low, abs(high) / 1000) or 1)
    first = math.floor(low / step)
    last = math.ceil(high / step)
    if first == last:
        first -= 1
    return [number * step for number in range(first, last + 1)]


def chart(history: History, metric: str, kept_epoch: int) -> str:
    """Return an HTML figure of one metric by epoch, on the training and validation splits, with a mark at an epoch."""
    curves = {"training": curve_of(history, metric), "validation": curve_of(history, f"val_{metric}")}
    ticks = ticks_around([value for curve in curves.values() for _, value in curve] or [0])
    x = Axis(0, history[-1]["epoch"], LEFT, RIGHT)
    y = Axis(ticks[0], ticks[-1], BOTTOM, TOP)

    shapes = value_grid(ticks, y, metric in PERCENT_METRICS) + epoch_axis(x) + kept_mark(kept_epoch, x)
    legend = ""
    for split, curve in curves.items():
        if curve:
            # A polyline of one point draws nothing. With the first point repeated, a single epoch shows as a dot.
            points = " ".join(f"{x.place(epoch)},{y.place(value)}" for epoch, value in curve[:1] + curve)
            shapes += f'<polyline class="{split}" points="{points}"/>'
            legend += f' <span class="line {split}">{split}</span>'

    title = title_of(metric)
    svg = f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{title} by epoch">{shapes}</svg>'
    return f"<figure><figcaption><strong>{title}</strong>{legend}</figcaption>{svg}</figure>"


def curve_of(history: History, key: str) -> Curve:
    """Return the finite values of one metric, from at most MOST_POINTS evenly spaced epochs that end with the last."""
    stride = ceil_div(len(history), MOST_POINTS)
    epochs = reversed(history[::-stride])
    return [(metrics["epoch"], metrics[key]) for metrics in epochs if math.isfinite(metrics.get(key, math.nan))]


def value_grid(ticks: Sequence[float], y: Axis, as_percentages: bool) -> str:
    """Return a labelled line across the plot at each tick."""
    shapes = ""
    for tick in ticks:
        label = f"{100 * tick:g}%" if as_percentages else f"{tick:g}"
        shapes += f'<path class="grid" d="M{LEFT} {y.place(tick)}H{RIGHT}"/>'
        shapes += f'<text x="{LEFT - 5}" y="{y.place(tick)}" dy="3" text-anchor="end">{label}</text>'
    return shapes


def epoch_axis(x: Axis) -> str:
    """Return both axes' lines, with the ticks and the title of the horizontal one."""
    shapes = f'<path class="axis" d="M{LEFT} {TOP}V{BOTTOM}H{RIGHT}"/>'
    for epoch in range(0, int(x.high) + 1, math.ceil(round_step(x.high))):
        shapes += f'<path class="axis" d="M{x.place(epoch)} {BOTTOM}v4"/>'
        shapes += f'<text x="{x.place(epoch)}" y="{BOTTOM + 15}" text-anchor="middle">{epoch}</text>'
    return shapes + f'<text x="{(LEFT + RIGHT) / 2}" y="{HEIGHT - 4}" text-anchor="middle">epoch</text>'


def kept_mark(epoch: int, x: Axis) -> str:
    """Return a labelled vertical line at the epoch whose model was kept."""
    anchor = "end" if epoch > x.high / 2 else "start"
    line = f'<path class="kept" d="M{x.place(epoch)} {TOP - 4}V{BOTTOM}"/>'
    return f'{line}<text x="{x.place(epoch)}" y="{TOP - 7}" text-anchor="{anchor}">kept: epoch {epoch}</text>'
