"""A whole task in one file: find the one point of interest in a picture."""

import numpy as np

from tipe.evaluation import Evaluation
from tipe.rules import Choice
from tipe.tasks import Task


class PointEvaluation(Evaluation):
    main_metric = "distance"

    def score(self, rows=slice(None)):
        return float(np.linalg.norm(self.predictions[rows] - self.labels[rows], axis=1).mean())


class Point(Task):
    """A label is (x, y), as shares of the picture's width and height."""

    name, evaluation = "point", PointEvaluation
    defaults = {"flip": Choice(True, "the point is mirrored with its picture"), "shift": Choice(2)}  # noqa: RUF012

    def mover(self, augment):
        shape = self.network.input_shape
        sides = np.float32(shape[:0:-1])
        return lambda targets, warp: {"target": warp.points(targets["target"][:, None] * sides, shape)[:, 0] / sides}

    def records(self, outputs, options):
        return [{"values": {"x": x, "y": y}} for x, y in outputs.tolist()]
