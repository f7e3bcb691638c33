"""The first stage of a run: load the model that it starts from, and its teacher."""

import copy
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from tipe import formats, zoo
from tipe.errors import ArgumentError, OpenShapeError, check_choice
from tipe.graph.preparation import SMALLEST_PHOTO_SIDE
from tipe.model import Model
from tipe.run.config import Recipe, check_combination
from tipe.run.facts import StartSummary
from tipe.run.request import IN_PYTHON, Request
from tipe.run.resolve import LARGE_MODEL
from tipe.tasks import Task
from tipe.tasks.choices import Choice
from tipe.zoo.hub import PRESETS

IMAGENET_CLASSES = 1000


@dataclass(frozen=True)
class Start:
    """What a run starts from. No stage changes these models; each works on copies.

    Attributes:
        model: The model to train further. None if the run builds a new one from the zoo.
        is_pretrained: Whether that is a large network whose features serve any photo.
        assumed: The settings that follow from a pretrained model, such as its image size.
        teacher: The model whose predictions are trained on, if there is one.
    """

    model: Model | None = None
    is_pretrained: bool = False
    assumed: Mapping[str, Choice] = field(default_factory=dict)
    teacher: Model | None = None

    @property
    def summary(self) -> StartSummary:
        """The starting model's input shape, parameter count and implied settings, from which defaults are chosen."""
        if not self.model:
            return StartSummary()
        network = self.model.network
        # `ends["parameter"]` is the length of the flat parameter buffer: the parameter count, with a little padding.
        return StartSummary(network.input_shape, network.graph.ends["parameter"], self.assumed)

    def is_probed_for(self, task: Task) -> bool:
        """Return whether the run starts from a pretrained backbone, and the `task` supports a linear probe.

        The probe is a ridge regression on the backbone's features. It stands in for the head while settings are chosen.
        """
        return self.is_pretrained and task.head.probe is not None


def load_start(request: Request) -> Start:
    """Check the settings, and load the models that they name.

    The result has the model to start from, or None if a new one is to be built, and any teacher to distil from.
    `request.model_object` is a `Model` that was passed in Python, in place of a name or a path.
    """
    given = Recipe(**request.settings)
    check_combination(given, request.settings)
    if request.model_object and (given.input_shape or given.dropout is not None):
        raise ArgumentError("input_shape and dropout are for a model that is named, not for one that is built")
    model = copy.deepcopy(request.model_object) or model_in_file(given)
    teacher = load_teacher(given.teacher, request)
    if not model:
        return Start(teacher=teacher)

    is_pretrained = takes_images(model) and (given.pretrained is not None or is_large_photo_model(model))
    # The defaults that a pretrained model implies, such as its image size.
    assumed = assumed_settings(model, is_named=given.pretrained is not None) if is_pretrained else {}
    # A model without a stored `preparation` does not say how images are to be resized for it.
    if is_pretrained and model.network.graph.preparation is None:
        model.preparation = replace(model.expectations.image_preparation(), resize="crop")  # the usual way
    return Start(at_size(model, given.image_size), is_pretrained, assumed, teacher)


def load_teacher(name: str | None, request: Request) -> Model | None:
    """Return the teacher that the setting `teacher` names, or that the request holds as an object."""
    if request.teacher_object or not name:
        return request.teacher_object
    # The placeholder that a run stores in place of a path, if its teacher was an object.
    if name == IN_PYTHON:
        raise ArgumentError("this run was given its teacher as a Model, so give it again to resume it")
    return formats.load(name)


def model_in_file(given: Recipe) -> Model | None:
    """Return the model that `pretrained` or `model` names; or None, for a name in the zoo.

    The zoo has the built-in architectures. One of those is built later, once the data's shape is known.
    """
    if given.pretrained is not None:
        if given.input_shape or given.dropout is not None:
            raise ArgumentError("--input-shape and --dropout are not for --pretrained; --image-size changes its size")
        preset = PRESETS.get(given.pretrained)
        # A preset is a named choice of weights, such as "fast". It is told whether only the head will be trained.
        return preset.model(given.freeze is True) if preset else zoo.pretrained(given.pretrained)
    if given.model is None or given.model in zoo.NAMES:
        if given.input_shape or given.new_head:
            raise ArgumentError("--input-shape and --new-head are for a model file; a zoo model takes the data's shape")
        return None
    looks_like_a_path = os.path.exists(given.model) or Path(given.model).suffix or os.sep in given.model
    if not looks_like_a_path:
        check_choice("model", given.model, zoo.NAMES)  # which suggests the nearest name
    if given.dropout is not None:
        raise ArgumentError("--dropout is for zoo models")
    try:
        return formats.load(given.model, input_shape=given.input_shape)
    except OpenShapeError:
        # The file leaves its input's size open, so try the size that the images are to have.
        if given.input_shape or not given.image_size:
            raise
        return formats.load(given.model, input_shape=(given.channels or 3, *given.image_size))


def takes_images(model: Model) -> bool:
    """Return whether a model has one input, which is an image with its height and width."""
    return len(model.network.graph.inputs) == 1 and len(model.input_shape) == 3 and model.preparation is not None


def is_large_photo_model(model: Model) -> bool:
    """Guess whether a model is pretrained, by the heuristic that it is large and takes large colour images."""
    preparation = model.expectations.image_preparation()
    is_large = model.network.graph.ends["parameter"] > LARGE_MODEL  # the parameter count, with a little padding
    return is_large and preparation.channels == 3 and preparation.height >= SMALLEST_PHOTO_SIDE


def assumed_settings(model: Model, is_named: bool) -> dict[str, Choice]:
    """Return the defaults that a pretrained model implies, each with its reason, by the setting's name.

    `is_named` is True if `--pretrained` gave the model, and False if it is a file that only looks pretrained. A
    `Choice` is a value and its reason. With `is_risky`, the run prints the reason at once.
    """
    graph = model.network.graph
    preparation = model.expectations.image_preparation()
    assumed = {}
    if is_named:
        reason = "the pretrained network expects it"
        assumed["image_size"] = Choice(preparation.shape[1:], reason)
        assumed["channels"] = Choice(preparation.channels, reason)
    first_layer = next(node for node in graph.nodes if node.op not in ("Transpose", "Pad"))
    # An ImageNet classifier from elsewhere, which starts with a convolution and so does not normalise its own input.
    if graph.preparation is None and first_layer.op == "Conv" and model.network.output_size == IMAGENET_CLASSES:
        reason = "the model is taken to need ImageNet's normalisation; --normalize none leaves it out"
        assumed["normalize"] = Choice("imagenet", reason, is_risky=True)
    # `trained_on` is set once tipe has trained the model on files. Such a model keeps its own way of resizing.
    if graph.card.trained_on is None:
        reason = "a crop could cut off what matters, and did no better; --resize crop makes one"
        assumed["resize"] = Choice("stretch", reason)
    return assumed


def at_size(model: Model, size: tuple[int, ...] | None) -> Model:
    """Return the model for images of that height and width. One that takes no images stays as it is."""
    if size and takes_images(model) and model.expectations.image_preparation().shape[1:] != size:
        return model.with_image_size(size)
    return model
