"""`Presenter`: shows a task's data, predictions and mistakes to people.

Pillow and matplotlib take time to import, so what reads or draws images is imported where it is used.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tipe.data.arrays import visible
from tipe.data.dataset import Dataset
from tipe.data.splitting import shuffled
from tipe.errors import ArgumentError, FormatError
from tipe.evaluation import Evaluation
from tipe.support.files import PathLike
from tipe.support.text import show_number
from tipe.tasks.predictor import Predictor
from tipe.tasks.records import Cells, PredictOptions, Record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PREVIEWED_IMAGES = 32

Augmentation = Callable[..., Any]  # an `Augment`, or any other function of a batch of images


class Preview(NamedTuple):
    """Some training `images` from 0 to 1, with their `captions` and a `title`."""

    title: str
    images: list[np.ndarray] | np.ndarray
    captions: list[str]


class Illustration(NamedTuple):
    """The CHW images that show one mistake, as `panels` by their titles, and any `remark` on what they show."""

    panels: dict[str, np.ndarray]
    remark: str = ""


class Presenter:
    """Shows a task that has a row of numbers for each image.

    Attributes:
        purpose: What a model does, in words that can follow "a model that".
        card_style: How the report shows mistakes: as thumbnails, as "large" images, or in "rows" of panels.
        most_illustrations: How many mistakes the report shows, if fewer than usual.
        web_script: The JavaScript that turns outputs into records in a web export. None if there can be none.
    """

    purpose = "estimates numbers from an image"
    card_style = ""
    most_illustrations: int | None = None
    web_script: Path | None = None

    def predict(self, predictor: Predictor, files: Any, options: PredictOptions) -> Iterator[Record]:
        """Run the network on each image in the `files`, and yield its prediction as a dict for `tipe predict`."""
        from tipe.tasks.predicting import image_records

        return image_records(predictor, files, options, self.records)

    def records(self, predictor: Predictor, outputs: np.ndarray, options: PredictOptions) -> list[Record]:
        """Return {"values": {output name: number}} for each row of `outputs`, which has one image's flat outputs.

        Plain values have no use for a threshold, so one in `options` raises an error.
        """
        options.refuse_threshold(predictor.task)
        names = predictor.names
        return [{"values": dict(zip(names, row, strict=True))} for row in outputs.tolist()]

    def csv_rows(self, record: Record) -> list[Cells]:
        """Return one image's predicted "values" as a single row of CSV, whose cells are (heading, value) pairs."""
        return [list(record["values"].items())]

    def table_row(self, record: Record) -> Cells:
        """Return one image's predicted "values" as (heading, text) cells, for the table of `tipe predict`."""
        return [(name, show_number(value)) for name, value in record["values"].items()]

    def web_export(self, predictor: Predictor) -> tuple[Path, dict[str, Any]]:
        """Return the JavaScript file that turns outputs into predictions in a browser, and the facts that it needs."""
        if not self.web_script:
            raise FormatError(f"the task {predictor.task} cannot be exported to the web: it has no script")
        return self.web_script, {"classes": predictor.graph.classes}

    def preview(self, data: Dataset, augment: Augmentation | None) -> Preview:
        """Return a fixed random choice of the images, after any augmentation, with their labels as captions."""
        rows = shuffled(len(data), 0, 0)[:PREVIEWED_IMAGES]  # seed 0 and epoch 0
        images = data.read(rows).reshape(len(rows), *(1, *data.shape)[-3:])  # grey images may lack the channel axis
        captions = [self.caption(label, data) for label in data.labels[rows]]
        if augment:
            return Preview("Training images, augmented", visible(augment(images)), captions)
        return Preview("Training images", visible(images), captions)

    def caption(self, label: np.ndarray, data: Dataset) -> str:
        """Return one sample's label as a short caption: its first four numbers. Only subclasses use `data`."""
        return ", ".join(map(show_number, label.ravel()[:4].tolist()))

    def illustration(self, predictor: Predictor, evaluation: Any, data: Dataset, row: int) -> Illustration | None:
        """Return the drawing of the mistake on one sample for the report, or None if the plain image will do."""
        return None

    def legend(self, evaluation: Any) -> str:
        """Return a sentence on what the marks in an illustration mean."""
        return ""

    def colour_key(self, predictor: Predictor) -> dict[str, tuple[int, ...]]:
        """Return the RGB colours in an illustration, by what they stand for."""
        return {}

    def draw_results(
        self, predictor: Predictor | None, evaluation: Evaluation, data: Dataset, folder: Path, explain: bool
    ) -> list[str]:
        """Write the task's chart and its worst mistakes into a folder, and return the files' names."""
        return [*self.draw_chart(evaluation, folder), self.draw_mistakes(predictor, evaluation, data, folder, explain)]

    def draw_chart(self, evaluation: Evaluation, folder: Path) -> list[str]:
        """Write the task's chart of an evaluation into a folder, if it has one. Return the files' names."""
        return []

    def draw_mistakes(
        self, predictor: Predictor | None, evaluation: Evaluation, data: Dataset, folder: Path, explain: bool
    ) -> str:
        """Write an image of the worst mistakes into a folder, with Grad-CAM maps to `explain` them. Return its name.

        `data` is the data set that was evaluated. The maps are left out if there is no `predictor` to run, or if its
        network is not convolutional.
        """
        from tipe.tasks.mistakes import can_explain

        explainer = predictor if explain and predictor and can_explain(predictor, data) else None
        self.gallery(explainer, evaluation, data, folder / "mistakes.png")
        return "mistakes.png"

    def gallery(
        self, predictor: Predictor | None, evaluation: Evaluation, data: Dataset, path: PathLike | None
    ) -> "Figure":
        """Return a figure of the worst mistakes, each beside its Grad-CAM map if there is a `predictor`.

        `data` is the data set that was evaluated. The figure is also saved to `path`, if one is given.
        """
        from tipe.tasks.mistakes import mistakes_gallery

        return mistakes_gallery(predictor, evaluation, data, path)

    def overlays(self, predictor: Predictor, evaluation: Any, data: Dataset, path: PathLike | None) -> "Figure":
        """Return a figure of the worst images with their labels and predictions drawn on them.

        Only tasks with masks or boxes have one, so by default this raises an ArgumentError.
        """
        raise ArgumentError(f"the task {predictor.task} has nothing to lay over an image")


class OverlayPresenter(Presenter):
    """Shows a task whose labels have places in the image, by drawing on the images."""

    card_style = "large"
    most_illustrations = 12

    def draw_mistakes(
        self, predictor: Predictor | None, evaluation: Evaluation, data: Dataset, folder: Path, explain: bool
    ) -> str:
        """Write the worst images, with their masks or boxes drawn on them, into a folder. Return the file's name.

        `explain`, which asks other tasks for Grad-CAM maps, is ignored.
        """
        if not predictor:
            raise ArgumentError("overlays are drawn by running the model, so give it as model=")
        self.overlays(predictor, evaluation, data, folder / "overlays.png")
        return "overlays.png"

    def gallery(
        self, predictor: Predictor | None, evaluation: Evaluation, data: Dataset, path: PathLike | None
    ) -> "Figure":
        """Refuse to make a gallery of captioned mistakes, because a caption cannot show a mask or boxes."""
        raise ArgumentError(f"the mistakes of the task {evaluation.task} are drawn on their images, by `report`")
