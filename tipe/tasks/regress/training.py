"""The parts of `regress` that training uses: its head, its objective and its defaults."""

from dataclasses import dataclass

import numpy as np

from tipe.augment import Augment
from tipe.graph import Graph
from tipe.graph.ends import UNITS, producers_of, rescaling_nodes
from tipe.network import editing
from tipe.nn.losses import MeanSquaredError
from tipe.ops import op_of
from tipe.ops.activation import Activation
from tipe.ops.arithmetic import Add, Mul
from tipe.ops.loss import Loss
from tipe.tasks.choices import Choices
from tipe.tasks.defaults import Defaults, Situation
from tipe.tasks.feed import Feed, ImageFeed
from tipe.tasks.head import Head
from tipe.tasks.objective import Objective
from tipe.tasks.predictor import Predictor
from tipe.tasks.regress.metrics import safe_std

TRIED_IMAGES = 64  # on which a network is run, to see whether it predicts in the targets' units already


class RegressionHead(Head):
    """A dense layer that learns numbers of about 1, and two fixed layers that take those to the targets' units."""

    def completed(self, feed: Feed) -> tuple[Graph, Loss]:
        """Return the graph to train in a new run, ending in the targets' units, and the loss for it.

        Fixed layers multiply the output by the targets' standard deviation and add their mean, so that the head learns
        numbers of about 1. They are not added if the network has them, if it predicts well already, or if it ends in an
        activation, such as a sigmoid, by which its author chose the outputs' range. A plain squared error is scaled by
        the same deviations, so that all targets count alike.
        """
        feed = feed.for_export()  # the same feed, typed as one that holds `labels`
        predictor = feed.predictor
        # The output is a row if one axis holds all its values, as in (4,) or (4, 1, 1). Each of those targets has its
        # own units, and so its own mean and deviation. Otherwise the output is an image, whose pixels share theirs.
        is_row = feed.labels.shape[1] in predictor.shape
        columns = feed.labels if is_row else feed.labels.reshape(-1, 1)
        mean = columns.mean(axis=0, dtype=np.float64)
        deviation = safe_std(columns)
        loss = MeanSquaredError(tuple(deviation)) if feed.loss == MeanSquaredError() else feed.loss
        if rescaling_nodes(predictor.graph) or ends_in_activation(predictor) or beats_the_mean(feed, mean):
            return predictor.graph, loss
        return with_units(predictor, deviation, mean), loss


def ends_in_activation(predictor: Predictor) -> bool:
    """Return whether the last layer before a network's output, reshapes aside, is a softmax or an activation."""
    producers = producers_of(predictor.graph)
    node = producers.get(predictor.graph.outputs[0])
    while node and node.op == "Reshape":
        node = producers.get(node.inputs[0])
    return bool(predictor.ending.op or (node and isinstance(op_of(node), Activation)))


def beats_the_mean(feed: ImageFeed, mean: np.ndarray) -> bool:
    """Return whether a network's squared error is under half of that of always predicting the labels' `mean`.

    This is a heuristic sign that it is trained already. Only the first few images of the `feed`, which holds the
    network and its data, are tried.
    """
    outputs = feed.predictor.network.first_output(min(len(feed), TRIED_IMAGES), feed.images.read)
    labels = feed.labels[: len(outputs)]
    return bool(np.square(outputs - labels, dtype=np.float64).mean() < np.square(mean - labels).mean() / 2)


def with_units(predictor: Predictor, scale: np.ndarray, offset: np.ndarray) -> Graph:
    """Return the network's graph with `output * scale + offset` as its last layers."""
    builder, output = editing.builder_at_logits(predictor.graph)
    # UNITS names the two constants, by which these layers are later recognised.
    for name, op, values in zip(UNITS, (Mul(), Add()), (scale, offset), strict=True):
        constant = builder.store(name, values.reshape(predictor.shape if values.size > 1 else ()), "constant")
        output = builder.add(op, output, constant, name=f"units.{op.kind.lower()}")
    return editing.finish_with_output(builder, output, predictor.graph)


class RegressionObjective(Objective):
    """The mean squared error by default."""

    def augmentation_warnings(self, predictor: Predictor, augment: Augment) -> list[str]:
        """Return a warning if the augmentation moves pixels while the targets are a vector, which cannot follow."""
        if len(predictor.shape) == 1 and augment.moves:
            return ["augmentation leaves the targets as they are, which is wrong if they are places, sizes or angles"]
        return []


@dataclass(frozen=True)
class RegressionDefaults(Defaults):
    """No augmentation moves the images."""

    def choose(self, choices: Choices, situation: Situation) -> None:
        """Turn off shifts, flips and crops in `choices`, unless they are decided already. A crop of 1 keeps it all."""
        reason = "a target may be a place in the image, which moving the image would make wrong"
        choices.default("shift", 0, reason)
        choices.default("flip", False, reason)
        choices.default("crop", 1.0, reason)
