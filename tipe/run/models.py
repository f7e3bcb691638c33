"""The steps that fit a model to a run's data: its size, its normalisation and its head."""

import math
from dataclasses import dataclass

import numpy as np

from tipe import nn, zoo
from tipe.data import Dataset
from tipe.data.splitting import shuffled
from tipe.errors import ArgumentError
from tipe.formats.safetensors.architectures import IMAGENET
from tipe.graph.ends import head_of
from tipe.model import Model
from tipe.network import Images, Network
from tipe.network.insight import as_feature_vectors
from tipe.network.ridge import mean_and_deviation
from tipe.ops.loss import LOSSES
from tipe.run.config import Recipe
from tipe.run.start import Start, at_size
from tipe.support.text import listed
from tipe.tasks import Task, task_of
from tipe.training.feature_cache import FeatureStore

MEASURED_PIXELS = 10**7  # from which the data's mean and deviation are taken


@dataclass(frozen=True)
class HeadPlan:
    """What becomes of the head of the model that a run starts from.

    Attributes:
        is_kept: Whether it stays as it is. Otherwise a new one takes its place.
        known_classes: Those of the data's classes that it knows already. A new head keeps their weights.
        is_dense: Whether it is a dense layer on a row of features, and not a convolution.
    """

    is_kept: bool
    known_classes: tuple[str, ...]
    is_dense: bool

    @property
    def is_blank(self) -> bool:
        """Whether the head starts afresh: the old one is replaced, and has no weights for any of the data's classes."""
        return not self.is_kept and not self.known_classes

    @property
    def is_free(self) -> bool:
        """Whether the run may choose which of the backbone's features the head takes as input.

        It may if the head is a dense layer that inherits no weights from the old head (`is_blank`).
        """
        return self.is_blank and self.is_dense


def plan_head(start: Start, task: Task, train: Dataset, wants_new_head: bool | None) -> HeadPlan:
    """Decide whether the starting model's head serves the data, in whole or in part.

    The plan says whether the head is kept, which of the data's classes it knows already, and whether it is a dense
    layer. A head that is replaced passes on its weights for the known classes. `wants_new_head` is --new-head.
    """
    assert start.model
    network = start.model.network
    both_have_classes = task.labels.has_classes and task_of(network).labels.has_classes
    classes = train.classes if both_have_classes else None
    known = tuple(name for name in classes or () if name in (network.graph.classes or ()) and not wants_new_head)
    is_kept = not wants_new_head and task.head.fits(network, task.labels.output_count(train), classes)
    # `is_dense` matters only if a linear probe (a ridge regression on a pretrained backbone's features) will choose the
    # head's inputs. Without a probe it is left False.
    if not start.is_probed_for(task):
        return HeadPlan(is_kept, known, is_dense=False)
    # ImageNet's head is of no use for other classes, even if there are as many of them.
    was_trained_for_this = network.graph.task == task.name or bool(known)
    head_input = head_of(network.graph)[0].inputs[0]
    return HeadPlan(is_kept and was_trained_for_this, known, is_dense=len(network.shapes[head_input]) == 1)


def new_model(recipe: Recipe, task: Task, input_shape: tuple[int, ...], output_count: int) -> Model:
    """Return an untrained model: the task's head on a backbone, or else a whole network from the zoo."""
    if task.head.default_backbone:
        layers = zoo.layers(recipe.model) if recipe.model else list(task.head.default_backbone)
        backbone = Model(layers, input_shape, seed=recipe.seed)
        return Model.of(task.head.with_stride(recipe.stride).replaced(backbone.network, output_count, recipe.seed))
    # The zoo has the built-in architectures. A task without any of its own takes the general ones.
    made_for_task = [name for name in zoo.NAMES if zoo.TASK_BY_ARCHITECTURE.get(name) == task.name]
    suitable = made_for_task or [name for name in zoo.NAMES if name not in zoo.TASK_BY_ARCHITECTURE]
    if recipe.model not in suitable:
        raise ArgumentError(f"{recipe.model} is not for the task {task.name}, which takes {listed(suitable)}")
    layers = zoo.layers(recipe.model, output_count, dropout=recipe.dropout)
    # `under` names the final ops that a loss skips, to work on the logits before them. If it can skip a sigmoid, one is
    # appended, so that the model gives probabilities.
    ending = [nn.Sigmoid()] if "Sigmoid" in LOSSES[str(recipe.loss)].under else []
    return Model([layers, ending], input_shape, seed=recipe.seed)


def sized(model: Model, images: Dataset) -> Model:
    """Return the model adapted to take the height and width of the `images`, with the same weights."""
    return at_size(model, images.shape[1:])


def normalizes(model: Model) -> bool:
    """Return whether a model's first layer normalises its input, going by that layer's name."""
    return model.network.graph.nodes[0].name.startswith("normalize")


def with_normalization(model: Model, normalize: object, images: Dataset) -> Model:
    """Return the model with a first layer that normalises each channel, unless it has one already.

    `normalize` says whose mean and deviation to use: "data" for those of the `images`, or "imagenet". With "none" or
    None, no layer is added.
    """
    if normalize in (None, "none") or normalizes(model):
        return model
    mean, deviation = channel_statistics(images) if normalize == "data" else IMAGENET
    return model.with_normalization(mean, deviation)


def channel_statistics(data: Dataset) -> tuple[list[float], list[float]]:
    """Return each channel's mean and standard deviation, for pixels from 0 to 1. A deviation of 0 becomes 1.

    They are measured on a random sample of the images, which is always the same: its seed and epoch are 0.
    """
    count = 1 + MEASURED_PIXELS // math.prod(data.shape)
    images = data.read(np.sort(shuffled(len(data), 0, 0)[:count]))
    values = images / (255 if images.dtype == np.uint8 else 1)
    return values.mean(axis=(0, 2, 3)).tolist(), [deviation or 1.0 for deviation in values.std(axis=(0, 2, 3)).tolist()]


def features_of(network: Network, names: tuple[str, ...], data: Dataset, store: FeatureStore) -> list[np.ndarray]:
    """Return each of those tensors for every image, as an array of (images, features).

    `names` are activations of the network. `store` computes them, or has them already from an earlier call.
    """
    return [as_feature_vectors(array) for array in store.outputs(network, names, len(data), Images(network, data).read)]


def head_inputs(features: list[np.ndarray], standardised: bool) -> np.ndarray:
    """Join arrays of (images, features), one from each pooled stage of a backbone, into a head's float32 input.

    If `standardised`, each feature has its mean over these images subtracted, and is divided by its deviation.
    """
    joined = np.concatenate(features, axis=1)
    mean, deviation = mean_and_deviation(features) if standardised else (0, 1)
    return ((joined - mean) / deviation).astype(np.float32)
