"""Shows the data and the predictions of a multilabel network."""

from pathlib import Path
from typing import Any

import numpy as np

from tipe.data.dataset import Dataset
from tipe.evaluation import Evaluation
from tipe.support.text import percent
from tipe.tasks.multilabel.metrics import THRESHOLD, selected_names
from tipe.tasks.multilabel.predictor import thresholds_of
from tipe.tasks.predictor import Predictor
from tipe.tasks.presenter import Presenter
from tipe.tasks.records import Cells, PredictOptions, Record, top_labels


class MultilabelPresenter(Presenter):
    """A record has the `labels` that apply, and the `top` few with their probabilities."""

    purpose = "finds the labels that fit an image"
    web_script = Path(__file__).with_name("answer.js")

    def records(self, predictor: Predictor, outputs: np.ndarray, options: PredictOptions) -> list[Record]:
        """Return a dict for each row of outputs, with the "labels" that apply and the "top" few by probability.

        A threshold in the `options` replaces the model's own threshold for every label.
        """
        names = predictor.names
        applies, probabilities = predictor.decode(outputs)
        if options.threshold is not None:
            applies = probabilities > options.threshold
        tops = top_labels(names, probabilities, options.top)
        return [{"labels": selected_names(names, flags), "top": top} for flags, top in zip(applies, tops, strict=True)]

    def csv_rows(self, record: Record) -> list[Cells]:
        """Return one image's prediction as a row of (heading, value) cells: its labels, and then the likeliest few."""
        cells: Cells = [("labels", "; ".join(record["labels"]))]
        for rank, top in enumerate(record["top"], 1):
            cells += [(f"label{rank}", top["label"]), (f"probability{rank}", top["probability"])]
        return [cells]

    def table_row(self, record: Record) -> Cells:
        """Return one image's prediction as (heading, text) cells, for the table that `tipe predict` prints."""
        likeliest = ", ".join(f"{top['label']} {percent(top['probability'])}" for top in record["top"])
        return [("labels", ", ".join(record["labels"]) or "-"), ("likeliest", likeliest)]

    def web_export(self, predictor: Predictor) -> tuple[Path, dict[str, Any]]:
        """Return the script that decodes outputs in a browser, and the labels' names and thresholds that it needs."""
        script, facts = super().web_export(predictor)
        return script, facts | {"thresholds": thresholds_of(predictor).tolist()}

    def caption(self, label: np.ndarray, data: Dataset) -> str:
        """Return the names of the labels that a sample has, joined by commas. Unnamed labels show as their numbers.

        `label` has the sample's target for every label, and one above THRESHOLD (0.5) means that the label is present.
        """
        return ", ".join(selected_names(data.classes or tuple(map(str, range(label.size))), label > THRESHOLD))

    def draw_chart(self, evaluation: Evaluation, folder: Path) -> list[str]:
        """Write the evaluation's precision-recall curves into a folder, and return a list of that file's name."""
        from tipe.tasks.multilabel.plots import precision_recall

        precision_recall(evaluation, folder / "precision_recall.png")
        return ["precision_recall.png"]
