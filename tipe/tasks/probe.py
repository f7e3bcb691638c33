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
        """Return each sample's labels as a row, with each column divided by its deviation; and a weight of 1 for each.

        These are the targets and sample weights of a linear probe: a ridge regression on a frozen backbone's features.
        """
        rows = train.labels.reshape(len(train), -1).astype(np.float64)
        return rows / (rows.std(axis=0) + 1e-30), np.ones(len(rows))

    def suspects(self, train: Dataset, features: list[np.ndarray]) -> list[Suspect]:
        """Return the training images whose labels look wrong. This default finds none; classifiers override it.

        `features` has an array of (images, features) from each pooling layer of a pretrained backbone.
        """
        return []
