"""Shows boxes: those of the data, and those that a detector predicts."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tipe.augment import Augment, Warp
from tipe.data.dataset import Dataset
from tipe.data.labels.boxes.dataset import as_boxed
from tipe.support.chunks import ceil_div
from tipe.support.files import PathLike
from tipe.tasks.choices import Choices
from tipe.tasks.detect import windows
from tipe.tasks.detect.defaults import DetectDefaults
from tipe.tasks.detect.metrics import FALSE_POSITIVE, OBJECT_CLASS, PREDICTED_CLASS, SCORE, TRUE_POSITIVE, threshold_of
from tipe.tasks.predictor import Predictor
from tipe.tasks.presenter import Augmentation, Illustration, OverlayPresenter, Preview
from tipe.tasks.records import Cells, PredictOptions, Record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PREVIEWED_WINDOWS = 16
PREVIEWED_SIDE = 192
OVERLAID_IMAGES = 8
ILLUSTRATED_SIDE = 800
# Readers with any common colour blindness can tell these apart.
FOUND = (86, 180, 233)
FALSE_ALARM = (240, 228, 66)
MISSED = (255, 110, 30)
CSV_HEADINGS = ("label", "score", "left", "top", "right", "bottom")


class DetectPresenter(OverlayPresenter):
    """A record has the `boxes`, and the `counts` of each class."""

    purpose = "finds and counts objects in an image"
    web_script = Path(__file__).with_name("answer.js")

    def predict(self, predictor: Predictor, files: Any, options: PredictOptions) -> Iterator[Record]:
        """Detect the objects in each image in the `files`, and yield a dict with its "boxes" and their "counts"."""
        from tipe.tasks.detect.predicting import box_records

        return box_records(predictor, files, options)

    def records(self, predictor: Predictor, outputs: np.ndarray, options: PredictOptions) -> list[Record]:
        """Return a dict for each row of outputs, with the "boxes" that reach the threshold, and their "counts"."""
        from tipe.tasks.detect.predicting import record_of

        boxes_by_sample, _ = predictor.decode(outputs)
        return [record_of(boxes, predictor.names, threshold_of(predictor.graph)) for boxes in boxes_by_sample]

    def csv_rows(self, record: Record) -> list[Cells]:
        """Return CSV rows of (heading, value) cells: one for each box of an image, or a blank one if it has none."""
        rows: list[Cells] = []
        for box in record["boxes"]:
            values = [box["label"], round(box["score"], 4), *(round(edge, 2) for edge in box["box"])]
            rows.append(list(zip(CSV_HEADINGS, values, strict=True)))
        rows = rows or [[(heading, None) for heading in CSV_HEADINGS]]
        return [[*row, ("doubt", record.get("doubt"))] for row in rows]

    def table_row(self, record: Record) -> Cells:
        """Return one (heading, text) cell with an image's objects by class, for `tipe predict` to print."""
        objects = ", ".join(f"{count:,} {name}" for name, count in record["counts"].items() if count)
        doubt = f" ({record['doubt']})" if "doubt" in record else ""
        return [("objects", (objects or "none") + doubt)]

    def web_export(self, predictor: Predictor) -> tuple[Path, dict[str, Any]]:
        """Return the script that decodes outputs in a browser, and the names, colours and threshold that it needs."""
        from tipe.tasks.drawing import colours

        script, _ = super().web_export(predictor)
        threshold = threshold_of(predictor.graph)
        facts = {"classes": predictor.names, "colours": colours(predictor.count), "threshold": threshold}
        return script, facts | {"imageSides": predictor.graph.card.image_sides}

    def preview(self, data: Dataset, augment: Augmentation | None) -> Preview:
        """Return some windows with their boxes, as a run with the default input would train on them.

        A window is one input of the network: a whole image, or a tile. They are augmented only if `augment` is an
        `Augment`, since any other function could not move the boxes too.
        """
        from tipe.tasks.detect.drawing import draw_boxes
        from tipe.tasks.drawing import as_planes, colours

        data = as_boxed(data)
        defaults = DetectDefaults(data)
        choices = Choices({}, {"image_size": None, "zoom": None})  # as if the user had given no settings
        defaults.choose_input(choices)
        preparation = defaults.preparation(choices["resize"], choices["image_size"], choices["zoom"])
        palette = colours(len(data.classes or ()))
        views = windows.training_views(data, preparation)  # each window's image, and its place in that image
        views = views[:: ceil_div(len(views), PREVIEWED_WINDOWS)]
        # Each window's targets are padded to `data.most`, the most boxes in any image. Classes keep their numbers.
        shown = windows.Windows(views, preparation, max(2, data.most), np.arange(len(palette)))
        images = shown.read(slice(None))
        targets = shown.labels
        if isinstance(augment, Augment):
            warp = Warp.at(augment, seed=0, step=0)
            images = warp.images(images)
            targets = windows.warp_targets(targets, warp, preparation.shape)
        panels = []
        for image, boxes in zip(images, targets, strict=True):
            # A target is four corners and a class, which is negative for padding and ignored boxes.
            marks = [(box, palette[int(box[4])], "") for box in boxes.reshape(-1, 5) if box[4] >= 0]
            panels.append(
                as_planes(draw_boxes(image, (preparation.width, preparation.height), marks, PREVIEWED_SIDE)) / 255
            )
        return Preview("Training images, with their boxes", panels, [])

    def illustration(self, predictor: Predictor, evaluation: Any, data: Dataset, row: int) -> Illustration:
        """Return the image at `row` with its found, false and missed boxes. Each has a caption that says which."""
        from tipe.tasks.detect.drawing import draw_boxes
        from tipe.tasks.drawing import as_planes

        names = evaluation.classes
        marks = []
        for outcome, colour, prefix in [(TRUE_POSITIVE, FOUND, ""), (FALSE_POSITIVE, FALSE_ALARM, "false: ")]:
            for box in evaluation.predictions[row][evaluation.has_outcome(outcome)[row]]:
                marks.append((box, colour, f"{prefix}{names[int(box[PREDICTED_CLASS])]} {box[SCORE]:.2f}"))
        for box in evaluation.labels[row][evaluation.is_missed[row]]:
            marks.append((box, MISSED, f"missed: {names[int(box[OBJECT_CLASS])]}"))
        item = as_boxed(data).items[row]
        return Illustration({"": as_planes(draw_boxes(item.pixels, item.size, marks, ILLUSTRATED_SIDE))})

    def legend(self, evaluation: Any) -> str:
        """Return a sentence on the boxes' captions and their threshold."""
        return (
            f"Predicted boxes are shown from a score of {evaluation.confidence[0]:.2f}, with their class and score. "
            "A box that overlaps its object too little, or has the wrong class, is both a false alarm and a miss."
        )

    def colour_key(self, predictor: Predictor) -> dict[str, tuple[int, ...]]:
        """Return the colour of each outcome."""
        return {"found": FOUND, "false alarm": FALSE_ALARM, "missed": MISSED}

    def overlays(self, predictor: Predictor, evaluation: Any, data: Dataset, path: PathLike | None) -> "Figure":
        """Return a figure of the worst images with their found, false and missed boxes, and save it to any `path`."""
        from tipe.support.canvas import gallery

        worst = evaluation.mistakes(OVERLAID_IMAGES)
        captions = [f"{mistake['missed']} missed, {mistake['false alarms']} false" for mistake in worst]
        images = [
            self.illustration(predictor, evaluation, data, mistake["index"]).panels[""] / 255 for mistake in worst
        ]
        title = "Blue boxes were found, yellow ones are false alarms, and orange ones were missed"
        return gallery(path, title if worst else "No mistakes", images, captions, side=2.8)
