"""Builds a run's report.html: one file without scripts, whose size does not grow with the data.

`facts` is the content of the run's results.json, as `facts_of` returns it. A card is a thumbnail with a caption. A
leak is a test image that has a near-duplicate in the training split. A suspect is a training image whose label looks
wrong.
"""

import base64
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from tipe.data import Data, Dataset
from tipe.data.arrays import visible_bytes
from tipe.data.images.preparing import as_pil_image
from tipe.evaluation import Evaluation, curve_names, metric_rows, show, show_metrics, title_of
from tipe.model import Model
from tipe.run.report.facts import Facts
from tipe.support.chunks import ceil_div
from tipe.support.settings import flag
from tipe.support.text import counted, escaped, html_table, paragraph, show_number
from tipe.tasks import task_of

MAX_CLASSES = 200  # rows in the table of classes

THUMBNAIL_SIDE = 160  # pixels
JPEG_QUALITY = 85
MAX_CAPTION_LENGTH = 300  # characters shown of one value
# The words before a value in a caption, by the value's key. Any other key is shown by its title.
CAPTION_PREFIXES = {
    "label": "label",
    "prediction": "predicted",
    "looks_like": "looks like",
    "probability": "confidence",
}
UNCAPTIONED_KEYS = ("index", "file", "margin")

# A chart's sizes are in SVG units, in which y grows downwards. The curves are drawn inside the margins.
CHART_WIDTH = 320
CHART_HEIGHT = 170
LEFT_MARGIN = 54  # leaves room for the y-axis labels
RIGHT_MARGIN = 8
TOP_MARGIN = 8
BOTTOM_MARGIN = 20  # leaves room for the x-axis label
MAX_CURVE_POINTS = 200

History = Sequence[Mapping[str, float]]  # the metrics of each epoch, by name
Curve = list[tuple[float, float]]  # (epoch, value) points


def render_report(facts: Facts, evaluation: Evaluation, model: Model, data: Data) -> str:
    """Return the HTML of a run's report. A section with nothing to show is left out.

    Args:
        facts: The content of the run's results.json.
        evaluation: The model's result on `data.test`.
        model: The trained model.
        data: The run's splits, from which the thumbnails are read. `data.test` has only the images that were scored.
    """
    presenter = task_of(model.network).presenter
    sections = {
        "Curves": curves_section(facts["history"]),
        "Classes": classes_section(facts),
        "Mistakes": mistakes_section(facts, evaluation, model, data.test),
        "Labels that look wrong": suspects_section(facts, data.train),
        "Test images with a near-duplicate in training": leaks_section(facts, data, presenter.most_illustrations),
        "Near-duplicates": duplicates_section(facts, data.train),
        "Settings": settings_section(facts),
    }
    body = summary_section(facts, evaluation, presenter.purpose) + "\n"
    for heading, content in sections.items():
        if content:
            body += f"<section><h2>{heading}</h2>{content}</section>\n"

    title = escaped(facts["name"])
    style = Path(__file__).with_name("page.css").read_text("utf-8")
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}: a run of tipe</title><link rel="icon" href="data:,"><style>{style}</style></head>
<body><h1><bdi>{title}</bdi></h1>{body}<footer>Trained with tipe</footer></body></html>
"""


def summary_section(facts: Facts, evaluation: Evaluation, purpose: str) -> str:
    """Return the report's opening HTML: the headline metric, how it was measured, and warnings about it.

    `purpose` says what the model does, in words that can follow "a model that".
    """
    metric = evaluation.headline.name
    headline = f'<p class="figure"><strong>{show(metric, evaluation.headline.value)}</strong> {title_of(metric)}</p>'

    method = f"cross-validated in {evaluation.folds} folds of" if evaluation.folds else "tested on"
    lines = [
        f"A model of {facts['parameters']:,} parameters that {purpose}. It was trained on {facts['train_images']:,} "
        f"images, and {method} {len(evaluation.labels):,}: {show_metrics(evaluation.shown)}.",
        *evaluation.summary,
    ]
    # An evaluation with folds is itself the cross-validation, which need not be given twice.
    if facts["cross_validation"] and not evaluation.folds:
        folds_headline = facts["cross_validation"]["headline"]
        folds_score = show_metrics({folds_headline["name"]: folds_headline["value"]})
        lines.append(f"Cross-validation on the training split gave {folds_score}.")
    paragraphs = "".join(map(paragraph, lines))
    return f"<section>{headline}{paragraphs}{notes_list(facts['notes'])}</section>"


def notes_list(notes: Sequence[str]) -> str:
    """Return notes as an HTML list, each with a capital letter and a full stop; or "" if there are none."""
    if not notes:
        return ""
    sentences = [f"{note[0].upper()}{note[1:]}." for note in notes]
    items = "".join(f"<li>{escaped(sentence)}</li>" for sentence in sentences)
    return f"<ul class=notes>{items}</ul>"


def curves_section(history: History) -> str:
    """Return the HTML of the training curves: a chart of the loss, and one of the task's main metric."""
    charts = "".join(chart(history, metric) for metric in curve_names(history))
    return f'<div class="charts">{charts}</div>'


def classes_section(facts: Facts) -> str:
    """Return the HTML table of the metrics of the first MAX_CLASSES classes, or "" if the task has no such metrics."""
    classes = facts["classes"]
    if not classes:
        return ""
    shown = classes[:MAX_CLASSES]
    return scrolling_table(metric_rows(shown)) + truncation_note(len(shown), len(classes), "results.json")


def mistakes_section(facts: Facts, evaluation: Evaluation, model: Model, test: Dataset) -> str:
    """Return HTML cards of the test images that the model got most wrong, each drawn as its task illustrates it."""
    task = task_of(model.network)
    presenter = task.presenter
    predictor = task.bind(model.network)
    side = presenter.illustration_side

    cards = []
    for mistake in facts["mistakes"][: presenter.most_illustrations]:
        illustration = presenter.illustration(predictor, evaluation, test, mistake["index"])
        cards.append(card(illustration, mistake, side))
    introduction = f"The worst {len(cards):,} of {facts['mistake_count']:,}. {presenter.legend}" if cards else "None."
    return paragraph(introduction) + card_grid(cards, wide=side > THUMBNAIL_SIDE)


def suspects_section(facts: Facts, train: Dataset) -> str:
    """Return HTML cards of the training images whose labels look wrong, or "" if there are none."""
    if not facts["suspects"]:
        return ""
    introduction = "Each is judged by all the other training images. It is a list to look through, not a verdict."
    return paragraph(introduction) + card_grid(dataset_card(train, suspect) for suspect in facts["suspects"])


def leaks_section(facts: Facts, data: Data, max_pairs: int | None) -> str:
    """Return HTML cards of test images, each beside its near-duplicate in the training split; or "" if none has one.

    With a `max_pairs` of None, every pair in `facts` is shown.
    """
    pairs = []
    for test_image, train_image in facts["leaks"][:max_pairs]:
        test_card = dataset_card(data.test, test_image, "test")
        train_card = dataset_card(data.train, train_image, "training")
        pairs.append(card_grid([test_card, train_card]))
    if not pairs:
        return ""
    note = truncation_note(len(pairs), facts["leak_count"], "duplicates.csv")
    return f'<div class="pairs">{"".join(pairs)}</div>{note}'


def duplicates_section(facts: Facts, train: Dataset) -> str:
    """Return HTML cards of the largest groups of near-duplicates in the training split, or "" if there are none."""
    if not facts["groups"]:
        return ""
    html = paragraph(f"The training images have {counted(facts['group_count'], 'group')}. These are the largest.")
    for group in facts["groups"]:
        html += card_grid(dataset_card(train, member) for member in group)
    return html


def settings_section(facts: Facts) -> str:
    """Return an HTML table of the run's settings, with each one's flag, its value and the reason for that value."""
    rows = [["option", "value", "why"]]
    for name, setting in facts["settings"].items():
        value = setting["value"]
        text = ", ".join(map(str, value)) if isinstance(value, tuple) else str(value)
        rows.append([flag(name), text, setting["reason"]])
    return scrolling_table(rows, css_class="settings")


def truncation_note(shown_count: int, total_count: int, file_name: str) -> str:
    """Return an HTML paragraph that names the file with the whole of a shortened list, or "" if all of it is shown."""
    if total_count <= shown_count:
        return ""
    return paragraph(f"All {total_count:,} are in {file_name}.")


def scrolling_table(rows: Sequence[Sequence[object]], css_class: str = "") -> str:
    """Return an HTML table in a box that scrolls, and that the keyboard can focus. The first row has the headings."""
    return f'<div class="scrolling {css_class}" tabindex="0">{html_table(rows)}</div>'


def card_grid(cards: Iterable[str], wide: bool = False) -> str:
    """Return HTML that lays out cards in a grid. `wide` makes room for images that are larger than a thumbnail."""
    css_classes = "cards wide" if wide else "cards"
    return f'<div class="{css_classes}">{"".join(cards)}</div>'


def dataset_card(split: Dataset, details: Facts, title: str = "") -> str:
    """Return the HTML card of the image at `details["index"]` in a split, with nothing drawn over it."""
    return card(split.read(details["index"]), details, THUMBNAIL_SIDE, title)


def card(image: np.ndarray, details: Facts, side: int, title: str = "") -> str:
    """Return an HTML figure with a thumbnail of an image, above a caption that ends with the image's name.

    Args:
        image: The pixels, as (channels, height, width).
        details: The image's "index" and any "file", which name it; and values for the caption, such as its "label".
        side: The thumbnail's greatest width and height, in pixels.
        title: The caption's first line, if it is not empty.
    """
    lines = [title] if title else []
    for key, value in details.items():
        if key not in UNCAPTIONED_KEYS:
            prefix = CAPTION_PREFIXES.get(key, title_of(key))
            lines.append(f"{prefix} {show(key, value)[:MAX_CAPTION_LENGTH]}")
    name = details.get("file") or f"image {details['index']:,}"
    caption = "".join(f"<span>{escaped(line)}</span>" for line in lines)
    caption += f"<small><bdi>{escaped(name)}</bdi></small>"
    return f"<figure>{thumbnail(image, side)}<figcaption>{caption}</figcaption></figure>"


def thumbnail(image: np.ndarray, side: int) -> str:
    """Return an <img> tag that embeds a (channels, height, width) image as a JPEG, at most `side` pixels each way.

    A sample with another number of axes is not an image, and gives "".
    """
    if image.ndim != 3:
        return ""
    # Skipping pixels is a cheap way to bring a large image down to about twice the final size.
    stride = max(1, max(image.shape[1:]) // (2 * side))
    pil_image = as_pil_image(visible_bytes(image[:, ::stride, ::stride]))
    pil_image.thumbnail((side, side), Image.Resampling.BICUBIC)
    jpeg = io.BytesIO()
    pil_image.save(jpeg, "JPEG", quality=JPEG_QUALITY)
    encoded = base64.b64encode(jpeg.getvalue()).decode()
    return f'<img alt="" src="data:image/jpeg;base64,{encoded}">'


def chart(history: History, metric: str) -> str:
    """Return an HTML figure with an SVG line chart of one metric by epoch, on the training and validation splits."""
    epoch_count = len(history)
    curves = {"training": curve_of(history, metric), "validation": curve_of(history, f"val_{metric}")}
    values = [value for _, value in curves["training"] + curves["validation"]]
    low = min(values, default=0)
    high = max(values, default=0)

    # A split's name is also the CSS class that colours its curve and its entry in the legend.
    shapes = ""
    for split, curve in curves.items():
        shapes += f'<polyline class="{split}" points="{svg_points(curve, epoch_count, low, high)}"/>'
    shapes += axis_labels(metric, epoch_count, low, high)
    legend = " ".join(f'<span class="{split}">{split}</span>' for split, curve in curves.items() if curve)

    title = title_of(metric)
    svg = f'<svg viewBox="0 0 {CHART_WIDTH} {CHART_HEIGHT}" role="img" aria-label="{title} by epoch">{shapes}</svg>'
    return f"<figure>{svg}<figcaption><strong>{title}</strong> {legend}</figcaption></figure>"


def curve_of(history: History, key: str) -> Curve:
    """Return the (epoch, value) points of one metric, from at most MAX_CURVE_POINTS evenly spaced epochs.

    An epoch in which the metric is missing or not finite has no point.
    """
    stride = ceil_div(len(history), MAX_CURVE_POINTS)
    curve = []
    for metrics in history[::stride]:
        if key in metrics and math.isfinite(metrics[key]):
            curve.append((metrics["epoch"], metrics[key]))
    return curve


def svg_points(curve: Curve, epoch_count: int, low: float, high: float) -> str:
    """Return a curve as the "x,y x,y ..." coordinates of an SVG polyline.

    Epochs 1 to `epoch_count` span the chart from left to right, and values `low` to `high` from bottom to top.
    """
    plot_width = CHART_WIDTH - LEFT_MARGIN - RIGHT_MARGIN
    plot_height = CHART_HEIGHT - TOP_MARGIN - BOTTOM_MARGIN
    epoch_range = max(1, epoch_count - 1)
    value_range = high - low if high > low else 1

    points = []
    for epoch, value in curve:
        x = LEFT_MARGIN + (epoch - 1) / epoch_range * plot_width
        y = TOP_MARGIN + (high - value) / value_range * plot_height
        points.append(f"{x:.1f},{y:.1f}")
    # A polyline of one point draws nothing. With the first point repeated, a single epoch shows as a dot.
    return " ".join(points[:1] + points)


def axis_labels(metric: str, epoch_count: int, low: float, high: float) -> str:
    """Return a chart's SVG labels: the highest and the lowest value on the y-axis, and the last epoch on the x-axis."""

    def show_value(value: float) -> str:
        """Return a value of the chart's metric as text."""
        return show_number(value) if metric == "loss" else show(metric, float(value))

    # page.css right-aligns each label at its x. The small offsets place the text beside the ends of the axes.
    labels = [
        (LEFT_MARGIN - 4, TOP_MARGIN + 4, show_value(high)),
        (LEFT_MARGIN - 4, CHART_HEIGHT - BOTTOM_MARGIN + 2, show_value(low)),
        (CHART_WIDTH - 4, CHART_HEIGHT - 3, f"epoch {epoch_count}"),
    ]
    return "".join(f'<text x="{x}" y="{y}">{text}</text>' for x, y, text in labels)
