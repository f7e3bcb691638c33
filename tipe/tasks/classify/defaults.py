"""The defaults of `classify`. docs/pretrained.md has the measurements behind them."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tipe.data.arrays import class_numbers_of
from tipe.data.dataset import Dataset
from tipe.network import Network
from tipe.tasks.choices import Choices
from tipe.tasks.classify.metrics import IMBALANCE_RATIO
from tipe.tasks.defaults import Defaults, Situation

FEW_IMAGES_A_CLASS = 20


@dataclass(frozen=True)
class ClassifyDefaults(Defaults):
    """`class_sizes` has the number of training images of each class that occurs."""

    class_sizes: tuple[int, ...]

    @classmethod
    def measure(cls, train: Dataset, start: Network | None) -> Self:
        """Return an instance with the number of training images in each class. The `start` network is not needed."""
        _, sizes = np.unique(class_numbers_of(train.labels), return_counts=True)
        return cls(tuple(sizes.tolist()))

    def head_only_reason(self) -> str | None:
        """Return a reason to train only the head of a pretrained network if the classes are small, or else None."""
        if np.mean(self.class_sizes) < FEW_IMAGES_A_CLASS:
            return f"with under {FEW_IMAGES_A_CLASS} images a class, training only the head does best"
        return None

    def choose(self, choices: Choices, situation: Situation) -> None:
        """Default to balanced class weights when a pretrained network is fine-tuned on classes of uneven sizes.

        `choices` holds the run's settings, and its `default` decides one that is still open. With `is_risky`, the run
        also prints the reason at once. Only cross-entropy takes class weights.
        """
        are_uneven = max(self.class_sizes) > IMBALANCE_RATIO * min(self.class_sizes)
        if situation.is_pretrained and are_uneven and choices["loss"] == "cross-entropy":
            reason = "the classes are uneven, so each gets the same total weight; --class-weights none turns that off"
            choices.default("class_weights", "balanced", reason, is_risky=True)
