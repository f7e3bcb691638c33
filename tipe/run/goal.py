"""What a run's calibration is to achieve."""

import numpy as np

from tipe.data import Dataset
from tipe.data.arrays import class_numbers_of
from tipe.model import Model
from tipe.run.config import Recipe
from tipe.tasks import task_of
from tipe.tasks.calibration import Goal


def goal_of(recipe: Recipe, model: Model, train: Dataset) -> Goal:
    """Return the goal that a run's settings state, for its model and its training split."""
    class_sizes = None
    if recipe.class_weights == "corrected":
        predictor = task_of(model.network).bind(model.network)
        labels = class_numbers_of(predictor.matched_labels(train))
        class_sizes = tuple(np.bincount(labels, minlength=predictor.count).tolist())
    return Goal(class_sizes, recipe.recall, recipe.positive)
