"""Records, which are predictions as `tipe predict --json` prints them, and the options for making them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tipe.errors import ArgumentError

Record = dict[str, Any]
Cells = list[tuple[str, object]]  # one row of a table: each cell with its column's heading


@dataclass(frozen=True)
class PredictOptions:
    """The options of `Model.predict_files`, which describes them."""

    top: int = 3
    digit: bool | None = None
    save_inputs: Path | None = None
    explain: Path | None = None
    out: Path | None = None
    threshold: float | None = None

    def refuse_threshold(self, task: str) -> None:
        """Raise an error if a threshold was given, for a task that has no use for one."""
        if self.threshold is not None:
            raise ArgumentError(f"--threshold is not for the task {task}")


def largest(rows: np.ndarray, count: int) -> np.ndarray:
    """Return the columns of each row's `count` largest values, largest first. Only those are sorted."""
    if count >= rows.shape[1]:
        return np.argsort(-rows, axis=1, kind="stable")
    columns = np.argpartition(-rows, count - 1, axis=1)[:, :count]
    # Among many equal values the first must win, as it does in `tipe eval`, but the partition may have left it out.
    winners = rows.argmax(axis=1)
    lacks_winner = (columns != winners[:, None]).all(axis=1)
    columns[lacks_winner, 0] = winners[lacks_winner]
    columns.sort(axis=1)
    order = np.argsort(-np.take_along_axis(rows, columns, axis=1), axis=1, kind="stable")
    return np.take_along_axis(columns, order, axis=1)


def top_labels(names: tuple[str, ...], probabilities: np.ndarray, count: int) -> list[list[Record]]:
    """Return the `count` likeliest labels of each row of probabilities, each with its probability."""
    columns = largest(probabilities, count)
    values = np.take_along_axis(probabilities, columns, axis=1)
    return [
        [{"label": names[column], "probability": value} for column, value in zip(row_columns, row_values, strict=True)]
        for row_columns, row_values in zip(columns.tolist(), values.tolist(), strict=True)
    ]
