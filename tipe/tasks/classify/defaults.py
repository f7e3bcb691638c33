"""Where a classifier's defaults differ from the general ones. docs/pretrained.md has the measurements."""

import numpy as np

from tipe.rules import Choice, Draft, Rules
from tipe.tasks.classify.metrics import UNEVEN

FEW_EACH = 20  # pictures a class, under which only the head learns


def freeze(draft: Draft) -> Choice | None:
    is_tiny = len(draft.train) < FEW_EACH * len(draft.train.classes or ())
    if not (draft.is_pretrained and is_tiny) or draft.given.keys() & {"epochs", "lr"}:
        return None
    why = f"with under {FEW_EACH} pictures a class, training only the head does best; --epochs N trains the rest too"
    return Choice(True, why, is_risky=True)


def class_weights(draft: Draft) -> Choice | None:
    labels = draft.train.labels
    sizes = np.unique(labels if labels.ndim == 1 else labels.argmax(axis=1), return_counts=True)[1]
    if not (draft.is_pretrained and sizes.max() > UNEVEN * sizes.min() and draft["loss"] == "cross-entropy"):
        return None
    why = "the classes are uneven, so each is given the same weight in all; --class-weights none turns that off"
    return Choice("balanced", why, is_risky=True)


DEFAULTS: Rules = {"freeze": freeze, "class_weights": class_weights}
