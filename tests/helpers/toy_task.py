"""A task that tipe has never heard of: one point in each image. CONTRIBUTING.md shows this file."""

import numpy as np

from tipe.evaluation import Evaluation
from tipe.tasks import Task, register
from tipe.tasks.defaults import Defaults
from tipe.tasks.objective import Objective
from tipe.tasks.presenter import Presenter


class PointEvaluation(Evaluation):
    """A label is (x, y), as shares of the image's width and height."""

    main_metric = "distance"

    def score(self, rows=slice(None)):
        return float(np.linalg.norm(self.predictions[rows] - self.labels[rows], axis=1).mean())


class PointObjective(Objective):
    def target_mover(self, predictor, augment):
        shape = predictor.network.input_shape
        sides = np.float32([shape[2], shape[1]])

        def move(targets, warp):
            points = targets["target"][:, None] * sides
            return {"target": warp.points(points, shape)[:, 0] / sides}

        return move


class PointDefaults(Defaults):
    def choose(self, choices, situation):
        choices.default("flip", True, "the point is mirrored with its image")
        choices.default("shift", 2)


class PointPresenter(Presenter):
    def records(self, predictor, outputs, options):
        return [{"values": {"x": x, "y": y}} for x, y in outputs.tolist()]


register(Task("point", PointEvaluation, objective=PointObjective(), defaults=PointDefaults, presenter=PointPresenter()))
