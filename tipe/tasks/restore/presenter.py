"""Shows the predictions of a network that gives images."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from tipe.data.arrays import visible
from tipe.data.dataset import Dataset
from tipe.errors import ArgumentError
from tipe.evaluation import Evaluation
from tipe.support.files import PathLike
from tipe.tasks.predictor import Predictor
from tipe.tasks.presenter import Illustration, OverlayPresenter
from tipe.tasks.records import Cells, PredictOptions, Record
from tipe.tasks.restore.predictor import RestorationPredictor

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHOWN = 8  # of the worst images


class RestorationPresenter(OverlayPresenter):
    """A record has the path of the `output` image. A mistake is shown as the input, the output and the target."""

    purpose = "restores or enlarges images"
    card_style = "rows"

    def predict(self, predictor: Predictor, files: Any, options: PredictOptions) -> Iterator[Record]:
        """Return an iterator that writes NAME_output.png for each image, and gives its record."""
        from tipe.data.images.samples import Sample, samples
        from tipe.tasks.predicting import unique_stem, write_image

        if options.save_inputs or options.explain or options.digit:
            raise ArgumentError("a model that restores images writes its output, and has no other image to show")
        options.refuse_threshold(predictor.task)
        preparation = predictor.image_preparation()
        folder = options.out or Path("predicted")
        taken_names: set[str] = set()

        def predict(sample: Sample) -> Record:
            path = folder / f"{unique_stem(sample, taken_names)}_output.png"
            write_image(cast(RestorationPredictor, predictor).restored(sample.image), path)
            return sample.source | {"output": str(path)}

        # The last argument lets the arrays in a data file pass unprepared, at any size that the model can take.
        return map(predict, samples(files, lambda: preparation, preparation.takes_as_it_is))

    def csv_rows(self, record: Record) -> list[Cells]:
        """Return the path of one image's output as a single row of CSV."""
        return [self.table_row(record)]

    def table_row(self, record: Record) -> Cells:
        """Return the path of one image's output, for the table of `tipe predict`."""
        return [("output", record["output"])]

    def caption(self, label: np.ndarray, data: Dataset) -> str:
        """Return no caption, since the label is an image."""
        return ""

    def illustration(self, predictor: Predictor, evaluation: Any, data: Dataset, row: int) -> Illustration:
        """Return the input, the output and the target of one sample, as RGB images of one size."""
        shape = cast(RestorationPredictor, predictor).image_shape
        output = evaluation.predictions[row].reshape(shape).clip(0, 1)
        panels = {"input": data.read(row), "output": output, "target": evaluation.labels[row].reshape(shape)}
        return Illustration({title: as_rgb(panel, shape[1], shape[2]) for title, panel in panels.items()})

    def overlays(self, predictor: Predictor, evaluation: Evaluation, data: Dataset, path: PathLike | None) -> "Figure":
        """Return a figure of the images with the lowest PSNR, each as its input, its output and its target."""
        from tipe.support.canvas import gallery

        worst = evaluation.mistakes(SHOWN)
        illustrations = [self.illustration(predictor, evaluation, data, mistake["index"]) for mistake in worst]
        images = [np.concatenate(list(one.panels.values()), axis=2) for one in illustrations]
        captions = [f"PSNR {mistake['psnr']:.1f} dB" for mistake in worst]
        return gallery(path, "The worst images: input, output and target", images, captions)


def as_rgb(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return a CHW image as three channels from 0 to 1, brought to that size by repeating or dropping pixels."""
    rows = np.arange(height) * image.shape[1] // height
    columns = np.arange(width) * image.shape[2] // width
    return np.broadcast_to(visible(image[None])[0][:, rows][:, :, columns], (3, height, width))
