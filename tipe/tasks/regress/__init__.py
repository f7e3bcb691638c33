"""Numbers for each picture, in the user's own units."""

import numpy as np

from tipe.augment import Augment
from tipe.data.dataset import Dataset
from tipe.graph import Graph
from tipe.graph.ends import UNITS, unit_nodes
from tipe.network import editing
from tipe.ops.arithmetic import Add, Mul
from tipe.ops.loss import Loss, MeanSquaredError
from tipe.rules import Choice, Rules
from tipe.tasks.base import Task
from tipe.tasks.feed import Feed
from tipe.tasks.regress.metrics import RegressionEvaluation, spread

PROBED = 64  # images on which a network is tried, to see whether it knows the units already
STILL = "a target may be a place in the picture, which moving the picture would falsify"
DEFAULTS: Rules = {"shift": Choice(0, STILL), "flip": Choice(False, STILL), "crop": Choice(1.0, STILL)}


class Regress(Task):
    name, evaluation, defaults = "regress", RegressionEvaluation, DEFAULTS
    chart = "scatter"

    @property
    def names(self) -> tuple[str, ...]:
        return ("value",) if self.size == 1 and not self.graph.classes else super().names

    def matched_labels(self, data: Dataset) -> np.ndarray:
        are_numbers = data.classes and all(name.removeprefix("-").isdecimal() for name in data.classes)
        if are_numbers and data.labels.ndim == 1 and self.size == 1:  # whole numbers that were read as classes
            return np.array(data.classes, float)[data.labels]
        return super().matched_labels(data)

    def adapted(self, feed: Feed) -> tuple[Graph, Loss]:
        """The network learns numbers of about 1, and two fixed layers take them to the targets' mean and spread."""
        feed = feed.for_export()
        # A column for each target that has units of its own. The pixels of a picture share theirs.
        columns = feed.labels if feed.labels.shape[1] in self.shape else feed.labels.reshape(-1, 1)
        mean, deviation = columns.mean(axis=0, dtype=np.float64), spread(columns)
        loss = MeanSquaredError(tuple(deviation)) if feed.loss == self.default_loss() else feed.loss
        if unit_nodes(self.graph):
            return self.graph, loss
        found = self.network.first_output(min(len(feed), PROBED), feed.images.read)
        known = feed.labels[: len(found)]
        is_trained = np.square(found - known, dtype=np.float64).mean() < np.square(mean - known).mean() / 2
        return self.graph if is_trained and not self.ending.op else self._with_units(deviation, mean), loss

    def _with_units(self, scale: np.ndarray, offset: np.ndarray) -> Graph:
        builder, x = editing.bare(self.graph)
        for name, op, values in zip(UNITS, (Mul(), Add()), (scale, offset), strict=True):
            stored = builder.store(name, values.reshape(self.shape if values.size > 1 else ()), "constant")
            x = builder.add(op, x, stored, name=f"units.{op.kind.lower()}")
        return editing.finished(builder, x, self.graph)

    def doubts(self, augment: Augment) -> list[str]:
        are_left = len(self.shape) == 1 and augment.moves
        doubt = "augmentation leaves the targets as they are, which is wrong if they are places, sizes or angles"
        return [doubt] if are_left else []
