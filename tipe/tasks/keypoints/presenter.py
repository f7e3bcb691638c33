"""Shows keypoints: those of the data, and those that a model predicts."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tipe.augment import Augment, Warp
from tipe.data.dataset import Dataset
from tipe.data.labels.points.dataset import as_posed
from tipe.support.files import PathLike
from tipe.support.text import printable
from tipe.tasks.keypoints.defaults import KeypointDefaults
from tipe.tasks.keypoints.feed import as_inputs
from tipe.tasks.keypoints.loss import as_points
from tipe.tasks.keypoints.metrics import threshold_of
from tipe.tasks.keypoints.symmetry import partners_of, warped_points
from tipe.tasks.predictor import Predictor
from tipe.tasks.presenter import Augmentation, Illustration, OverlayPresenter, Preview
from tipe.tasks.records import Cells, PredictOptions, Record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PREVIEWED_IMAGES = 16
PREVIEWED_SIDE = 128
OVERLAID_IMAGES = 8
ILLUSTRATED_SIDE = 512
DIGITS = {"x": 2, "y": 2, "score": 4}  # in CSV


class KeypointPresenter(OverlayPresenter):
    """A record has the `points` by name, each with its x, y and score, or None if it is not visible."""

    purpose = "finds keypoints in an image"
    web_script = Path(__file__).with_name("answer.js")

    def predict(self, predictor: Predictor, files: Any, options: PredictOptions) -> Iterator[Record]:
        """Yield a record for each image or frame in the `files`."""
        from tipe.tasks.keypoints.predicting import point_records

        return point_records(predictor, files, options)

    def records(self, predictor: Predictor, outputs: np.ndarray, options: PredictOptions) -> list[Record]:
        """Return a record for each row of outputs, in the input's pixels."""
        from tipe.tasks.keypoints.predicting import record_of

        points, _ = predictor.decode(outputs)
        return [record_of(rows, predictor.names, threshold_of(predictor.graph)) for rows in points]

    def csv_rows(self, record: Record) -> list[Cells]:
        """Return one row with the columns NAME_x, NAME_y and NAME_score, which are blank for a hidden point."""
        row: Cells = []
        for name, point in record["points"].items():
            row += [(f"{name}_{key}", round(point[key], digits) if point else None) for key, digits in DIGITS.items()]
        return [row]

    def table_row(self, record: Record) -> Cells:
        """Return a cell with each point's x and y, for `tipe predict` to print."""
        points = record["points"].items()
        return [(name, f"{point['x']:.1f}, {point['y']:.1f}" if point else "hidden") for name, point in points]

    def web_export(self, predictor: Predictor) -> tuple[Path, dict[str, Any]]:
        """Return the script that reads outputs in a browser, and the names, colours and threshold that it needs."""
        from tipe.tasks.drawing import colours

        script, _ = super().web_export(predictor)
        threshold = threshold_of(predictor.graph)
        return script, {"classes": predictor.names, "colours": colours(predictor.count), "threshold": threshold}

    def preview(self, data: Dataset, augment: Augmentation | None) -> Preview:
        """Return some images with their points. They are augmented only by an `Augment`, which can move those too."""
        from tipe.tasks.keypoints.drawing import close_up

        sample = as_posed(data).evenly_spaced(PREVIEWED_IMAGES)
        defaults = KeypointDefaults.measure(sample, None)
        height, width = defaults.input_size()
        inputs = as_inputs(sample.items, sample.labels, defaults.preparation("pad", (height, width), None))
        images = inputs.images
        points = as_points(inputs.labels)
        if isinstance(augment, Augment):
            warp = Warp.at(augment, seed=0, step=0)
            images = warp.images(images)
            points = warped_points(points, warp, inputs.shape, partners_of(defaults.names))
        panels = [
            close_up(image, (width, height), PREVIEWED_SIDE, its_points) / 255
            for image, its_points in zip(images, points, strict=True)
        ]
        return Preview("Training images, with their points", panels, [])

    def illustration(self, predictor: Predictor, evaluation: Any, data: Dataset, row: int) -> Illustration:
        """Return a close-up of the image at `row`, with its labels, and the predictions that count in the metrics."""
        from tipe.tasks.keypoints.drawing import close_up

        item = as_posed(data).items[row]
        is_drawn = evaluation.is_visible[row] | evaluation.is_shown[row]
        points = np.where(is_drawn[:, None], evaluation.predictions[row, :, :2], np.nan)
        return Illustration({"": close_up(item.pixels, item.size, ILLUSTRATED_SIDE, points, evaluation.labels[row])})

    def legend(self, evaluation: Any) -> str:
        """Return a sentence on the rings and the dots."""
        return "Each is a close-up. A ring is a label, and the dot of its colour is the prediction."

    def colour_key(self, predictor: Predictor) -> dict[str, tuple[int, ...]]:
        """Return each point's colour."""
        from tipe.tasks.drawing import colours

        return dict(zip(predictor.names, colours(predictor.count), strict=True))

    def overlays(self, predictor: Predictor, evaluation: Any, data: Dataset, path: PathLike | None) -> "Figure":
        """Return a figure of the worst images with their labels and predictions, and save it to any `path`."""
        from tipe.support.canvas import gallery

        worst = evaluation.mistakes(OVERLAID_IMAGES)
        captions = [
            f"{printable(mistake['point'])[:24]}: {mistake['distance']:.1f} pixels" if "point" in mistake else "empty"
            for mistake in worst
        ]
        images = [
            self.illustration(predictor, evaluation, data, mistake["index"]).panels[""] / 255 for mistake in worst
        ]
        return gallery(path, self.legend(evaluation) if worst else "No mistakes", images, captions, side=2.8)
