"""Shows masks: those of the data, and those that a network predicts."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tipe.data.dataset import Dataset
from tipe.data.labels.masks.dataset import as_masked
from tipe.support.files import PathLike
from tipe.support.text import percent
from tipe.tasks.predictor import Predictor
from tipe.tasks.presenter import Augmentation, Illustration, OverlayPresenter, Preview
from tipe.tasks.records import Cells, PredictOptions, Record
from tipe.tasks.segment import tiling

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class SegmentPresenter(OverlayPresenter):
    """A record has the paths of the `mask` and its `overlay`, and the `shares` of the image that each class covers."""

    purpose = "marks regions in an image"
    card_style = "rows"
    web_script = Path(__file__).with_name("answer.js")

    def predict(self, predictor: Predictor, files: Any, options: PredictOptions) -> Iterator[Record]:
        """Segment each image in the `files`, write its mask and overlay, and yield a dict that describes them."""
        from tipe.tasks.segment.predicting import mask_records

        return mask_records(predictor, files, options)

    def records(self, predictor: Predictor, outputs: np.ndarray, options: PredictOptions) -> list[Record]:
        """Return a dict for each flat row of outputs, with the "shares" of the pixels that each class covers."""
        masks, _ = predictor.decode(outputs)
        return [{"shares": tiling.shares_of(mask, predictor.names)} for mask in masks]

    def csv_rows(self, record: Record) -> list[Cells]:
        """Return one image's result as a row of (heading, value) cells: its two files, and each class's share of it."""
        return [[("mask", record["mask"]), ("overlay", record["overlay"]), *record["shares"].items()]]

    def table_row(self, record: Record) -> Cells:
        """Return (heading, text) cells for `tipe predict` to print: the mask's file, and the classes that it shows."""
        shares = ", ".join(f"{name}: {percent(share)}" for name, share in record["shares"].items() if share)
        return [("mask", record["mask"]), ("shares of the image", shares)]

    def web_export(self, predictor: Predictor) -> tuple[Path, dict[str, Any]]:
        """Return the script that decodes outputs in a browser, and the classes' names and RGB colours that it needs."""
        from tipe.tasks.segment.overlays import colours

        script, _ = super().web_export(predictor)
        return script, {"classes": predictor.names, "colours": colours(predictor.names).tolist()}

    def preview(self, data: Dataset, augment: Augmentation | None) -> Preview:
        """Return some patches as training sees them, each followed by a copy that its mask tints, without captions."""
        from tipe.tasks.segment.comparing import previewed_patches

        title = "Training patches, and the same under their masks"
        return Preview(title, previewed_patches(as_masked(data), augment), [])

    def illustration(self, predictor: Predictor, evaluation: Any, data: Dataset, row: int) -> Illustration:
        """Return an image under its true mask, under the predicted one, and marked where the two differ.

        The network is run again, because the `evaluation` keeps no masks.
        """
        from tipe.tasks.segment.comparing import compared

        return compared(predictor, data, row)

    def legend(self, evaluation: Any) -> str:
        """Return a sentence on the panels."""
        return (
            f'Each class has a colour, apart from "{evaluation.classes[0]}". The last panel is red where they differ.'
        )

    def colour_key(self, predictor: Predictor) -> dict[str, tuple[int, ...]]:
        """Return the colour of each class after the first, which is the background."""
        from tipe.tasks.segment.overlays import colours

        return dict(zip(predictor.names[1:], map(tuple, colours(predictor.names)[1:].tolist()), strict=True))

    def overlays(self, predictor: Predictor, evaluation: Any, data: Dataset, path: PathLike | None) -> "Figure":
        """Return a figure of the worst images with their true and predicted masks, and save it to any `path`."""
        from tipe.tasks.segment.plots import overlays

        return overlays(predictor, evaluation, data, path)
