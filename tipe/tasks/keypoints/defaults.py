"""The defaults of `keypoints`. docs/keypoints.md has the measurements behind them."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from tipe.data.dataset import Dataset
from tipe.data.labels.points.dataset import as_posed, subject_sides
from tipe.errors import ArgumentError
from tipe.graph.preparation import Preparation
from tipe.network import Network
from tipe.support.chunks import ceil_div
from tipe.tasks.choices import Choices
from tipe.tasks.defaults import Defaults, Situation, choose_adaptive_length, choose_usual_learning_rate
from tipe.tasks.keypoints.crops import BATCH, CROPS_AN_EPOCH
from tipe.tasks.keypoints.head import STRIDE, gives_points
from tipe.tasks.keypoints.symmetry import partners_of, unpaired_sides, usual_turn
from tipe.tasks.pyramid import COARSEST_STRIDE

SUBJECT_SIDE = 400  # pixels that the subject's diagonal is shrunk to, if it is longer
MOST_SIDE = 1024  # of the input
MOST_STEPS = 600
LEAST_EPOCHS = 4
FREE_TURN = 45  # degrees. Subjects that differ by more are taken to be seen from above
LEAST_TURN = 10


@dataclass(frozen=True)
class KeypointDefaults(Defaults):
    """An input that shows the whole image, many steps on crops, and the flips and turns that the labels allow.

    Attributes:
        names: The points' names.
        channels: Those of the images.
        size: The height and width that suffice for most of the images.
        scale: The pixel values that become 0 and 1, if the images have over 8 bits.
        subject_side: The diagonal of a typical subject's points, in an image of that `size`.
        turn: The degrees within which most subjects are turned.
        trained_preparation: The preparation of a starting model that gives points already.
    """

    unused = ("class_weights", "label_smoothing", "average_flips", "dropout", "stages", "peaks", "views")
    own = ("stride",)
    folds_replace_few_groups = False

    names: tuple[str, ...]
    channels: int
    size: tuple[float, ...]
    scale: tuple[float, float] | None = None
    subject_side: float = 0
    turn: float = 0
    trained_preparation: Preparation | None = None

    @classmethod
    def measure(cls, train: Dataset, start: Network | None) -> Self:
        """Return an instance with the facts about the training images from which the defaults are chosen."""
        data = as_posed(train)
        sizes = np.array([item.size[::-1] for item in data.items])
        longer_sides = sizes.max(axis=1)
        typical_side = np.median(longer_sides)
        return cls(
            names=data.classes or (),
            channels=data.shape[0],
            size=tuple(typical_side * np.quantile(sizes / longer_sides[:, None], 0.8, axis=0)),
            scale=data.scale,
            subject_side=float(typical_side * np.median(subject_sides(data.labels) / longer_sides)),
            turn=usual_turn(data.labels),
            trained_preparation=start.graph.preparation if start and gives_points(start) else None,
        )

    def choose(self, choices: Choices, situation: Situation) -> None:
        """Decide the input, the length of training and the augmentation, where they are still open."""
        choices.default("model", None)  # no architecture from the zoo: the head has a backbone of its own
        if self.trained_preparation:
            choices.default("resize", self.trained_preparation.resize, "the model was trained so")
            choices.default("image_size", self.trained_preparation.shape[1:], "the model was trained so")
        else:
            choices.default("stride", STRIDE)
        choices.default("resize", "pad", "it keeps the image's aspect ratio")
        choices.default("image_size", self.input_size(), f"the subject gets up to about {SUBJECT_SIDE} pixels")

        choices.default("batch_size", BATCH)
        choose_adaptive_length(choices, ceil_div(CROPS_AN_EPOCH, choices["batch_size"]), MOST_STEPS, LEAST_EPOCHS)
        if situation.has_start:  # pretrained layers get a lower rate of their own, so the usual rate is safe
            choose_usual_learning_rate(choices)
        choices.default("warmup", 0.1)
        choices.default("clip_norm", 10.0)
        choices.default("views", None)
        self.choose_augmentation(choices)

    def choose_augmentation(self, choices: Choices) -> None:
        """Decide the flips by the points' names, and the turns by how the subjects lie."""
        has_pairs = partners_of(self.names) != list(range(len(self.names)))
        if has_pairs and not unpaired_sides(self.names):
            choices.default("flip", True, "the points' names pair up, so a mirror swaps left and right")
        choices.default("flip", False, "the points' names do not pair up as left and right")
        if self.turn > FREE_TURN:
            choices.default("rotate", 180.0, "the subjects point every way, as if seen from above")
        turn = float(max(LEAST_TURN, round(self.turn)))
        choices.default("rotate", turn, "the subjects keep one way up, as if seen from the side")
        choices.default("scale", 0.15)
        choices.default("shift", 0, "crops are cut at random places already")

    def input_size(self) -> tuple[int, ...]:
        """Return the input's height and width: those of the images, shrunk if the subject or the images are large."""
        zoom = min(1, SUBJECT_SIDE / max(1, self.subject_side), MOST_SIDE / max(self.size))
        return tuple(COARSEST_STRIDE * max(2, math.ceil(zoom * side / COARSEST_STRIDE - 0.25)) for side in self.size)

    def preparation(self, resize: str | None, image_size: tuple[int, int] | None, zoom: float | None) -> Preparation:
        """Return how images become the input, given the `resize` method and the input's height and width."""
        assert image_size
        if resize not in ("pad", "stretch"):
            raise ArgumentError(f"a {resize} could lose points; for keypoints, --resize is pad or stretch")
        return Preparation(self.channels, *image_size, resize, scale=self.scale)
