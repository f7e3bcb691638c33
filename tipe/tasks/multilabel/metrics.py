"""How a model of several labels did."""

import functools
from typing import Any

import numpy as np

from tipe.evaluation import Evaluation, known_mean

THRESHOLD = 0.5


class MultilabelEvaluation(Evaluation):
    """`labels`, `predictions` and `confidence` have a column for each label. `accuracy` counts labels, not samples."""

    main_metric = "f1"

    @functools.cached_property
    def _truth(self) -> np.ndarray:
        return self.labels > THRESHOLD

    @functools.cached_property
    def _known(self) -> np.ndarray:
        return self.labels >= 0

    @functools.cached_property
    def _found(self) -> np.ndarray:
        return self.predictions & self._known

    def _ratio(self, total: np.ndarray, rows: Any = slice(None)) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return (self._truth & self.predictions)[rows].sum(axis=0) / total

    @property
    def precision(self) -> np.ndarray:
        return self._ratio(self._found.sum(axis=0))

    @property
    def recall(self) -> np.ndarray:
        return self._ratio(self._truth.sum(axis=0))

    def _f1(self, rows: Any) -> np.ndarray:
        return self._ratio((self._truth[rows].sum(axis=0) + self._found[rows].sum(axis=0)) / 2, rows)

    @property
    def f1(self) -> np.ndarray:
        """For each label, the harmonic mean of precision and recall; NaN if it is neither present nor predicted."""
        return self._f1(slice(None))

    def curve(self, label: int) -> tuple[np.ndarray, np.ndarray]:
        """A label's recall and precision, as the threshold falls through each of its probabilities."""
        order = np.argsort(-self.confidence[:, label], kind="stable")
        order = order[self._known[order, label]]
        ends = np.flatnonzero(np.diff(self.confidence[order, label], append=-1))  # equal ones pass together
        found = np.cumsum(self._truth[order, label])[ends]
        with np.errstate(invalid="ignore"):
            return found / found[-1:], found / (ends + 1)

    @functools.cached_property
    def average_precision(self) -> np.ndarray:
        """For each label, the mean of the precisions at which its samples are found; NaN if it has none."""
        curves = map(self.curve, range(len(self.classes)))
        return np.array(
            [np.diff(recall, prepend=0) @ precision if len(recall) else np.nan for recall, precision in curves]
        )

    @property
    def metrics(self) -> dict[str, float]:
        return {"f1": known_mean(self.f1), "average_precision": known_mean(self.average_precision)}

    @property
    def baseline(self) -> float:
        shares = self._truth.sum(axis=0) / self._known.sum(axis=0).clip(1)
        return known_mean(np.where(shares > 0, 2 * shares / (1 + shares), np.nan))

    @property
    def trivial(self) -> str:
        return "always giving every label"

    @property
    def per_class(self) -> list[dict[str, Any]]:
        figures = {name: getattr(self, name) for name in ("precision", "recall", "f1", "average_precision")}
        return self.rows_of("class", images=self._truth.sum(axis=0), **figures)

    def wrong_rows(self) -> np.ndarray:
        rows = np.flatnonzero((self._truth != self._found).any(axis=1))
        return rows[
            np.argsort(
                -(np.abs(self.confidence - self._truth) * self._known)[rows].max(axis=1, initial=0), kind="stable"
            )
        ]

    def mistake(self, row: int) -> dict[str, Any]:
        return {
            "label": named(self.classes, self._truth[row]),
            "prediction": named(self.classes, self.predictions[row]),
        }

    def score(self, rows: Any = slice(None)) -> float:
        return known_mean(self._f1(rows))

    @property
    def error(self) -> float:
        return max(1 / (self.group_count + 2), super().error)  # never surer than one sample's worth


def named(names: tuple[str, ...], flags: np.ndarray) -> list[str]:
    return [names[i] for i in np.flatnonzero(flags)]
