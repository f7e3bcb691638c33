"""The figure of the images that a segmentation network does worst on."""

import os

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from tipe.data.dataset import Dataset
from tipe.errors import ArgumentError
from tipe.evaluation import Evaluation, show_metrics
from tipe.support.canvas import drawing, shorten
from tipe.support.files import PathLike
from tipe.tasks.predictor import Predictor
from tipe.tasks.segment.comparing import compared
from tipe.tasks.segment.overlays import colours

SHOWN_IMAGES = 4
MOST_CLASSES_IN_LEGEND = 16


def overlays(predictor: Predictor, evaluation: Evaluation, data: Dataset, path: PathLike | None) -> Figure:
    """Return a figure with a row for each of the worst images: its mask, the prediction, and where the two differ.

    `data` is the data set that was evaluated. The figure is also saved to `path`, if one is given.
    """
    if len(data) != len(evaluation.labels):
        raise ArgumentError(f"the evaluation is of {len(evaluation.labels):,} images, but the data has {len(data):,}")
    worst = evaluation.mistakes(SHOWN_IMAGES)
    palette = colours(predictor.names)
    height = 1.1 + 3.3 * len(worst)  # inches
    with drawing(path, f"The hardest images: {show_metrics(evaluation.metrics)}", 10, height) as figure:
        grid = figure.subplots(len(worst), 3, squeeze=False)
        figure.subplots_adjust(
            left=0.01, bottom=0.45 / height, right=0.99, top=1 - 0.7 / height, wspace=0.02, hspace=0.1
        )
        for row_of_axes, mistake in zip(grid, worst, strict=True):
            panels, remark = compared(predictor, data, mistake["index"])
            name = shorten(os.path.basename(str(mistake.get("file", mistake["index"]))), 30)
            details = [name, show_metrics({"miou": mistake["miou"]}), remark]
            for axes, (panel, pixels), detail in zip(row_of_axes, panels.items(), details, strict=True):
                title = f"{panel}: {detail}" if detail else panel
                axes.imshow(pixels.transpose(1, 2, 0))
                axes.set_title(title, fontsize=9)
                axes.set_axis_off()
        # Class 0 is the background, which is not tinted.
        swatches = [Patch(color=colour / 255) for colour in palette[1:MOST_CLASSES_IN_LEGEND]]
        names = [shorten(name) for name in predictor.names[1:MOST_CLASSES_IN_LEGEND]]
        figure.legend(swatches, names, loc="lower center", ncols=8, frameon=False)
    return figure
