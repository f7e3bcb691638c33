"""The parts of `classify` that training uses: its head, its objective, and its teacher's targets."""

import numpy as np

from tipe.augment import Augment
from tipe.data.arrays import class_numbers_of, dense_targets
from tipe.data.dataset import Dataset
from tipe.data.labels.kinds import ClassLabels
from tipe.graph.card import Calibration
from tipe.tasks.classify.predictor import class_probabilities
from tipe.tasks.classify.suspects import suspect_labels
from tipe.tasks.head import ClassHead
from tipe.tasks.objective import Objective, TargetMover
from tipe.tasks.predictor import Predictor
from tipe.tasks.probe import ProbeTargets, Suspect
from tipe.tasks.teaching import SoftLabels

SHARPENING = 2.0  # the power of a teacher's probabilities that its student trains on, which gains a point on photos


class ClassProbeTargets(ProbeTargets):
    """One-hot targets, with weights by which each class counts as much as any other."""

    def targets(self, train: Dataset) -> tuple[np.ndarray, np.ndarray]:
        """Return one-hot targets for a ridge regression, and weights for the samples that balance the classes."""
        labels = class_numbers_of(train.labels)
        return dense_targets(labels, ClassLabels().output_count(train)), 1 / np.bincount(labels)[labels]

    def suspects(self, train: Dataset, features: list[np.ndarray]) -> list[Suspect]:
        """Return the training images that look like another class than their label's, the clearest case first.

        `features` has arrays of (images, features) from a pretrained backbone. A suspect has the image's row, its
        label, the class that it looks like, and that class's lead in score.
        """
        targets, weights = self.targets(train)
        labels = class_numbers_of(train.labels)
        classes = train.classes or range(targets.shape[1])
        return [
            Suspect(row, classes[labels[row]], classes[other], round(margin, 2))
            for row, other, margin in suspect_labels(features, targets, weights)
        ]


class ClassifyHead(ClassHead):
    """A dense layer with a logit for each class."""

    probe = ClassProbeTargets()


class ClassifyObjective(Objective):
    """Cross-entropy by default."""

    losses = ("cross-entropy", "mse", "bce")

    def target_mover(self, predictor: Predictor, augment: Augment) -> TargetMover | None:
        """Return the function that shifts, turns or flips the targets as augmentation does their images, or None.

        Targets are moved only if the model's output for one image, of shape `predictor.shape`, is a map with the
        image's height and width.
        """
        # A vector of class scores is never a map, even if it has as many values as the image has pixels.
        if len(predictor.shape) == 1:
            return None
        return super().target_mover(predictor, augment)


class SharpenedLabels(SoftLabels):
    """The student trains on the teacher's sharpened probabilities. Its temperature then undoes the sharpening."""

    student_calibration = Calibration(temperature=SHARPENING)

    def targets(self, teacher: Predictor, outputs: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Return the student's soft labels: the teacher's probabilities, raised to a power and normalised again.

        The student is a model that trains on the `teacher` model's `outputs`. The power, which is above 1, makes them
        more confident. `places` has the teacher's column for each of the student's classes.
        """
        sharpened = class_probabilities(teacher, outputs)[:, places] ** SHARPENING + 1e-24  # so that no row sums to 0
        return sharpened / sharpened.sum(axis=1, keepdims=True)
