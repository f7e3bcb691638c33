"""The parts of `multilabel` that training uses: its head, its objective, and its teacher's targets."""

import numpy as np

from tipe.data.arrays import UNKNOWN
from tipe.data.dataset import Dataset
from tipe.errors import ArgumentError
from tipe.nn.losses import MeanSquaredError
from tipe.ops.activation import Sigmoid
from tipe.ops.loss import Loss
from tipe.tasks.feed import Feed
from tipe.tasks.head import ClassHead
from tipe.tasks.objective import Objective
from tipe.tasks.predictor import Predictor
from tipe.tasks.probe import ProbeTargets
from tipe.tasks.teaching import SoftLabels


class LabelProbeTargets(ProbeTargets):
    """Each label's column is standardised, and an unknown label becomes the column's mean."""

    def targets(self, train: Dataset) -> tuple[np.ndarray, np.ndarray]:
        """Return standardised labels as the targets of a ridge regression, and a weight of 1 for each sample.

        A negative label is unknown. It becomes 0, the column's mean, as does a label that never varies.
        """
        known = np.ma.masked_less(train.labels, 0)
        return ((known - known.mean(axis=0)) / known.std(axis=0)).filled(0), np.ones(len(train))


class MultilabelHead(ClassHead):
    """A dense layer and a sigmoid, with a probability for each label."""

    probe = LabelProbeTargets()
    last_op = Sigmoid()


class MultilabelObjective(Objective):
    """Binary cross-entropy by default."""

    losses = ("bce", "mse")

    def feed(self, predictor: Predictor, data: Dataset, loss: Loss) -> Feed:
        """Return the data in the form that the network takes, or refuse a loss that cannot skip its unknown labels."""
        if isinstance(loss, MeanSquaredError) and (data.labels == UNKNOWN).any():
            raise ArgumentError("some labels are unknown, which only the loss bce can leave out")
        return super().feed(predictor, data, loss)


class LabelProbabilities(SoftLabels):
    """The student trains on the teacher's probability of each label."""

    def targets(self, teacher: Predictor, outputs: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Return the teacher's probability of each of the student's labels, whose columns in `outputs` are `places`."""
        _, probabilities = teacher.decode(outputs)
        return probabilities[:, places]
