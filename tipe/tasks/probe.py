"""What a linear probe needs of a task. A probe is a ridge regression on a frozen backbone's features."""

import msgspec
import numpy as np

from tipe.data.dataset import Dataset


class Suspect(msgspec.Struct, frozen=True):
    """A training image, by its `row`, whose `label` looks wrong: it `looks_like` another class, by a `margin`."""

    row: int = msgspec.field(name="picture")  # as checkpoints and suspect_labels.csv call it
    label: str | int
    looks_like: str | int
    margin: float


class ProbeTargets:
    """Turns a task's labels into the targets of a probe. This class does so for measurements."""

    def targets(self, train: Dataset) -> tuple[np.ndarray, np.ndarray]:
        """Return a row of targets for each sample, whose columns have a like spread; and each sample's weight.

        They are for a linear probe: a ridge regression on a frozen backbone's features.
        """
        rows = train.labels.reshape(len(train), -1).astype(np.float64)
        return rows / (rows.std(axis=0) + 1e-30), np.ones(len(rows))

    def suspects(self, train: Dataset, features: list[np.ndarray]) -> list[Suspect]:
        """Return the training images whose labels look wrong. By default there are none, as that takes classes.

        `features` has an array of (images, features) from each pooling layer of a pretrained backbone.
        """
        return []
