"""report.html: one file without scripts, whose size does not grow with the data."""

import base64
import io
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tipe.data import Data, Dataset
from tipe.data.arrays import visible_bytes
from tipe.data.images.preparing import as_pil_image
from tipe.evaluation import TITLES, Evaluation, curve_names, metric_rows, show, show_metrics
from tipe.model import Model
from tipe.run.config import flag
from tipe.support.chunks import ceil_div
from tipe.support.text import amount, counted, escaped, html_table, paragraph
from tipe.tasks import task_of

SIDE, PLACES_SIDE, PLACES_SHOWN = 160, 384, 12  # of a thumbnail; and where the answers have places in the picture
MOST_CLASSES, MOST_POINTS = 200, 200
WIDTH, HEIGHT, MARGIN = 320, 170, 54  # of a chart
CAPTIONS = {"label": "is", "prediction": "said", "looks_like": "looks like", "probability": "at"}


def page(facts: dict[str, Any], result: Evaluation, model: Model, data: Data) -> str:
    task, train = task_of(model.network), data.train
    side, count = (SIDE, None) if task.has_linear_head else (PLACES_SIDE, PLACES_SHOWN)
    mistakes = [
        card(task.illustration(result, data.test, row["index"]), row, side) for row in facts["mistakes"][:count]
    ]
    leaks = [
        cards([plain(data.test, test, "test"), plain(train, twin, "training")]) for test, twin in facts["leaks"][:count]
    ]
    groups = [cards(plain(train, row) for row in group) for group in facts["groups"]]
    settings = [[flag(name), words(row["value"]), row["reason"]] for name, row in facts["settings"].items()]
    classes = facts["classes"][:MOST_CLASSES]
    charts = [chart(facts["history"], name) for name in curve_names(facts["history"])]
    sections = {
        "Curves": f'<div class="charts">{"".join(charts)}</div>',
        "Classes": classes
        and scrolling(html_table(metric_rows(classes)))
        + rest(len(classes), len(facts["classes"]), "are in results.json"),
        "Mistakes": paragraph(
            f"The worst {len(mistakes):,} of {facts['mistake_count']:,}. {task.legend}" if mistakes else "None."
        )
        + cards(mistakes, wide=not task.has_linear_head),
        "Labels that look wrong": facts["suspects"]
        and paragraph("Each is judged by all the other training pictures. It is a list to look through, not a verdict.")
        + cards(plain(train, row) for row in facts["suspects"]),
        "Test pictures with a near-copy in training": leaks
        and f'<div class="pairs">{"".join(leaks)}</div>'
        + rest(len(leaks), facts["leak_count"], "are in duplicates.csv"),
        "Near-copies": groups
        and paragraph(f"The training pictures have {counted(facts['group_count'], 'group')}. These are the largest.")
        + "".join(groups),
        "Settings": scrolling(html_table([["option", "value", "why"], *settings]), "settings"),
    }
    body = "".join(f"<section><h2>{title}</h2>{content}</section>\n" for title, content in sections.items() if content)
    title, style = escaped(facts["name"]), Path(__file__).with_name("page.css").read_text("utf-8")
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}: a run of tipe</title><link rel="icon" href="data:,"><style>{style}</style></head>
<body><h1><bdi>{title}</bdi></h1>{opening(facts, result, task.purpose)}
{body}<footer>Trained with tipe</footer></body></html>
"""


def opening(facts: dict[str, Any], result: Evaluation, purpose: str) -> str:
    """The figure, and what it may hide."""
    name, value, *_ = result.headline
    how = f"cross-validated in {result.folds} folds of" if result.folds else "tested on"
    lines = [
        f"A model of {facts['parameters']:,} parameters that {purpose}. It learned from {facts['train_images']:,} "
        f"images, and was {how} {len(result.labels):,}: {show_metrics(result.shown)}.",
        *result.summary,
    ]
    if (folds := facts["cross_validation"]) and not result.folds:
        found = {folds["headline"]["name"]: folds["headline"]["value"]}
        lines.append(f"Cross-validation on the training part gave {show_metrics(found)}.")
    notes = "".join(f"<li>{escaped(text[0].upper() + text[1:])}.</li>" for text in facts["notes"])
    figure = f'<p class="figure"><strong>{show(name, value)}</strong> {TITLES.get(name, name)}</p>'
    return f"<section>{figure}{''.join(map(paragraph, lines))}{notes and f'<ul class=notes>{notes}</ul>'}</section>"


def words(value: Any) -> str:
    return ", ".join(map(str, value)) if isinstance(value, tuple) else str(value)


def rest(shown: int, total: int, where: str) -> str:
    return paragraph(f"All {total:,} {where}.") if total > shown else ""


def scrolling(table: str, kind: str = "") -> str:
    return f'<div class="scrolling {kind}" tabindex="0">{table}</div>'


def cards(items: Iterable[str], wide: bool = False) -> str:
    return f'<div class="cards{" wide" if wide else ""}">{"".join(items)}</div>'


def plain(data: Dataset, row: dict[str, Any], title: str = "") -> str:
    return card(data.read(row["index"]), row, SIDE, title)


def card(image: np.ndarray, row: dict[str, Any], side: int, title: str = "") -> str:
    """A thumbnail over what the `row` says of it, and its file's path."""
    facts = {key: value for key, value in row.items() if key not in ("index", "file", "margin")}
    lines = [f"{CAPTIONS.get(key, TITLES.get(key, key))} {show(key, value):.300}" for key, value in facts.items()]
    name = row.get("file") or f"image {row['index']:,}"
    caption = "".join(f"<span>{escaped(line)}</span>" for line in filter(None, [title, *lines]))
    caption += f"<small><bdi>{escaped(name)}</bdi></small>"
    return f"<figure>{thumbnail(image, side)}<figcaption>{caption}</figcaption></figure>"


def thumbnail(image: np.ndarray, side: int) -> str:
    if image.ndim != 3:
        return ""
    step = max(1, max(image.shape[1:]) // (2 * side))
    picture = as_pil_image(visible_bytes(image[:, ::step, ::step]))
    picture.thumbnail((side, side), Image.Resampling.BICUBIC)
    picture.save(content := io.BytesIO(), "JPEG", quality=85)
    return f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}">'


def chart(history: list[dict[str, Any]], name: str) -> str:
    """A figure by epoch, in training and on validation data."""
    rows, epochs = history[:: ceil_div(len(history), MOST_POINTS)], len(history)
    keys = {"training": name, "validation": f"val_{name}"}
    lines = {
        kind: [(row["epoch"], row[key]) for row in rows if math.isfinite(row.get(key, math.nan))]
        for kind, key in keys.items()
    }
    values = [value for line in lines.values() for _, value in line]
    low, high = min(values, default=0), max(values, default=0)

    def place(epoch: int, value: float) -> str:
        x, y = (epoch - 1) / max(1, epochs - 1), (high - value) / (high - low or 1)
        return f"{MARGIN + x * (WIDTH - MARGIN - 8):.1f},{8 + y * (HEIGHT - 28):.1f}"

    drawn = "".join(
        f'<polyline class="{kind}" points="{" ".join(place(*point) for point in [*line[:1], *line])}"/>'
        for kind, line in lines.items()
    )
    ends = [show(name, float(end)) if name != "loss" else amount(end) for end in (high, low)]
    labels = [(MARGIN - 4, 12, ends[0]), (MARGIN - 4, HEIGHT - 18, ends[1]), (WIDTH - 4, HEIGHT - 3, f"epoch {epochs}")]
    texts = "".join(f'<text x="{x}" y="{y}">{text}</text>' for x, y, text in labels)
    key = " ".join(f'<span class="{kind}">{kind}</span>' for kind, line in lines.items() if line)
    title = TITLES.get(name, name)
    svg = f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{title} by epoch">{drawn}{texts}</svg>'
    return f"<figure>{svg}<figcaption><strong>{title}</strong> {key}</figcaption></figure>"
