"""The parts that predictions' records are made of."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tipe.errors import ArgumentError

Record = dict[str, Any]


@dataclass(frozen=True)
class PredictOptions:
    """Those of `Model.predict_files`."""

    top: int = 3
    digit: bool | None = None
    save_inputs: Path | None = None
    explain: Path | None = None
    out: Path | None = None
    threshold: float | None = None

    def refuse_threshold(self, task: str) -> None:
        if self.threshold is not None:
            raise ArgumentError(f"--threshold is not for the task {task}")


def largest(rows: np.ndarray, count: int) -> np.ndarray:
    """The places of each row's `count` largest values, in falling order. Only those are sorted."""
    if count >= rows.shape[1]:
        return np.argsort(-rows, axis=1, kind="stable")
    places = np.argpartition(-rows, count - 1, axis=1)[:, :count]
    first, missed = rows.argmax(axis=1), np.arange(len(rows))
    missed = missed[(places != first[:, None]).all(axis=1)]  # among many equals, the first must win, as in `eval`
    places[missed, 0] = first[missed]
    places.sort(axis=1)
    return np.take_along_axis(places, np.argsort(-np.take_along_axis(rows, places, 1), axis=1, kind="stable"), 1)


def ranked(names: tuple[str, ...], chances: np.ndarray, count: int) -> list[list[Record]]:
    """The likeliest names of each row, with their probabilities."""
    places = largest(chances, count)
    rows = zip(places.tolist(), np.take_along_axis(chances, places, 1).tolist(), strict=True)
    return [[{"label": names[i], "probability": p} for i, p in zip(*row, strict=True)] for row in rows]
