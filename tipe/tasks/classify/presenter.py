"""Shows a classifier's data and predictions."""

from pathlib import Path
from typing import Any

import numpy as np

from tipe.data.dataset import Dataset
from tipe.errors import ShapeError
from tipe.evaluation import Evaluation
from tipe.support.text import percent
from tipe.tasks.classify.predictor import ClassifyPredictor, class_probabilities
from tipe.tasks.predictor import Predictor
from tipe.tasks.presenter import Presenter
from tipe.tasks.records import Cells, PredictOptions, Record, top_labels


class ClassifyPresenter(Presenter):
    """A record has the `label`, its `probability`, and the `top` few labels."""

    purpose = "tells what an image shows"
    web_script = Path(__file__).with_name("answer.js")

    def records(self, predictor: Predictor, outputs: np.ndarray, options: PredictOptions) -> list[Record]:
        """Return a dict for each row of outputs, with the winning "label", its "probability", and the "top" few.

        Below `options.threshold`, the label becomes "unsure". "unfamiliar" starts as False, and the caller sets it for
        an image that is unlike the training images.
        """
        if predictor.size not in predictor.shape or predictor.size < 2:  # all the scores must lie along one axis
            raise ShapeError(f"the model is not a classifier: it gives {predictor.shape}, not a score for each class")
        records = []
        probabilities = class_probabilities(predictor, outputs)
        winners, _ = predictor.decode(outputs)
        for row, top in enumerate(top_labels(predictor.names, probabilities, options.top)):
            winner = {"label": predictor.names[winners[row]], "probability": float(probabilities[row, winners[row]])}
            record = {**winner, "top": top, "unfamiliar": False}
            if options.threshold is not None:
                record["unsure"] = record["probability"] < options.threshold
            if record.get("unsure"):
                record["label"] = "unsure"
            records.append(record)
        return records

    def csv_rows(self, record: Record) -> list[Cells]:
        """Return one image's prediction as a row of (heading, value) cells: the label, and then the runners-up."""
        cells: Cells = [("label", record["label"]), ("probability", record["probability"])]
        for rank, runner_up in enumerate(runners_up(record), 2):
            cells += [(f"label{rank}", runner_up["label"]), (f"probability{rank}", runner_up["probability"])]
        return [cells]

    def table_row(self, record: Record) -> Cells:
        """Return one image's prediction as (heading, text) cells, for the table that `tipe predict` prints.

        The last cell lists the runners-up. If the label is "unsure", it lists the likeliest class too.
        """
        others = record["top"] if record.get("unsure") else runners_up(record)
        listed = ", ".join(f"{other['label']} {percent(other['probability'])}" for other in others)
        probability = percent(record["probability"]).rjust(len("probability"))
        return [("label", record["label"]), ("probability", probability), ("then" if others else "", listed)]

    def web_export(self, predictor: Predictor) -> tuple[Path, dict[str, Any]]:
        """Return the script that decodes outputs in a browser, and the names and any thresholds that it needs."""
        assert isinstance(predictor, ClassifyPredictor)
        script, facts = super().web_export(predictor)
        return script, facts | {"thresholds": predictor.thresholds}

    def caption(self, label: np.ndarray, data: Dataset) -> str:
        """Return the name of a sample's class, from a `label` that is a class number or a row of probabilities."""
        number = label.argmax() if label.ndim else label
        return data.classes[number] if data.classes else str(number)

    def draw_chart(self, evaluation: Evaluation, folder: Path) -> list[str]:
        """Write the evaluation's confusion matrix into a folder, and return a list of that file's name."""
        from tipe.tasks.classify.plots import confusion

        confusion(evaluation, folder / "confusion.png")
        return ["confusion.png"]


def runners_up(record: Record) -> list[Record]:
    """Return a record's "top" labels without the winner. That is the likeliest, unless a threshold made another win."""
    winner = {"label": record["label"], "probability": record["probability"]}
    return [other for other in record["top"] if other != winner] if winner in record["top"] else record["top"][1:]
