"""The defaults of `classify`. docs/pretrained.md has the measurements behind them."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tipe.data.arrays import class_numbers_of
from tipe.data.dataset import Dataset
from tipe.errors import ArgumentError, check_choice
from tipe.network import Network
from tipe.tasks.choices import Choices
from tipe.tasks.classify.metrics import IMBALANCE_RATIO
from tipe.tasks.defaults import Defaults, Situation

FEW_IMAGES_A_CLASS = 20
CURES = {
    "corrected": "the logits are corrected to find a small one as often as a large one",
    "balanced": "each gets the same total weight",
}


@dataclass(frozen=True)
class ClassifyDefaults(Defaults):
    """`class_sizes` has the number of training images of each class that occurs, and `classes` their names."""

    own = ("recall", "positive")

    class_sizes: tuple[int, ...]
    classes: tuple[str, ...] = ()

    @classmethod
    def measure(cls, train: Dataset, start: Network | None) -> Self:
        """Return an instance with the number of training images in each class. The `start` network is not needed."""
        numbers, sizes = np.unique(class_numbers_of(train.labels), return_counts=True)
        names = [train.classes[number] if train.classes else str(number) for number in numbers]
        return cls(tuple(sizes.tolist()), tuple(names))

    def head_only_reason(self) -> str | None:
        """Return a reason to train only the head of a pretrained network if the classes are small, or else None."""
        if np.mean(self.class_sizes) < FEW_IMAGES_A_CLASS:
            return f"with under {FEW_IMAGES_A_CLASS} images a class, training only the head does best"
        return None

    def choose(self, choices: Choices, situation: Situation) -> None:
        """Decide which class a `recall` is of, and else make up for uneven classes when a network is pretrained."""
        if choices["recall"]:
            self.choose_positive(choices)
        elif choices["positive"]:
            raise ArgumentError("--positive needs --recall, the share of that class to catch")
        if choices["class_weights"] == "corrected" and not situation.holds_out:
            raise ArgumentError("--class-weights corrected needs held-out images; give --validation 0.2, or `balanced`")
        are_uneven = max(self.class_sizes) > IMBALANCE_RATIO * min(self.class_sizes)
        if situation.is_pretrained and are_uneven and choices["loss"] == "cross-entropy" and not choices["recall"]:
            method = "corrected" if situation.holds_out else "balanced"
            reason = f"the classes are uneven, so {CURES[method]}; --class-weights none turns that off"
            choices.default("class_weights", method, reason, is_risky=True)

    def choose_positive(self, choices: Choices) -> None:
        """Decide the class to catch: by default the clearly smaller of the two."""
        if len(self.classes) != 2 or choices["loss"] != "cross-entropy":
            raise ArgumentError("--recall is for a classifier of two classes, under the loss cross-entropy")
        if max(self.class_sizes) > IMBALANCE_RATIO * min(self.class_sizes):
            choices.default("positive", self.classes[np.argmin(self.class_sizes)], "it is the rare class")
        if choices["positive"] is None:
            first, second = self.classes
            raise ArgumentError(f"say which class --recall is to catch: --positive {first} or --positive {second}")
        check_choice("--positive", choices["positive"], self.classes)
