"""Builds a backbone's layers without their weights, and lists how timm and torchvision store each of its tensors."""

from typing import NamedTuple

import numpy as np

from tipe import nn
from tipe.graph import Shape
from tipe.nn.backbones import BACKBONES, FROM_TENSORFLOW, FileNames, Layers
from tipe.nn.net import Net
from tipe.nn.symbol import Symbol

ARCHITECTURES = (*BACKBONES, *FROM_TENSORFLOW)
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
IMAGENET = (IMAGENET_MEAN, IMAGENET_STD)
TIMM_BATCH_NORM_EPS = 1e-5
TENSORFLOW_BATCH_NORM_EPS = 1e-3


class Blank(Net):
    """A network builder that skips the random initialisation, since all the weights will be replaced."""

    def draw(self, name: str, shape: Shape, bound: float) -> np.ndarray:
        """Return zeros of `shape` that take no memory, in place of random weights.

        `name` and `bound`, the limit of the uniform distribution that would be drawn from, are not needed.
        """
        return np.broadcast_to(np.float32(0), shape)


class Outline(NamedTuple):
    """An architecture's layers, without real weights.

    Attributes:
        net: The builder that holds the nodes and tensors.
        output: The name of the logits.
        files: For every learned tensor, by tipe's name, its names in timm and torchvision and the shape that timm
            stores. The head's weight and bias are last.
    """

    net: Net
    output: str
    files: dict[str, FileNames]


def layers_for(architecture: str) -> Layers:
    """Return a layer factory with the BatchNorm epsilon and the padding rule that timm gives this architecture.

    timm's ports from TensorFlow keep that library's epsilon and its "same" padding.
    """
    if architecture in FROM_TENSORFLOW:
        return Layers(TENSORFLOW_BATCH_NORM_EPS, pads_same=True)
    return Layers(TIMM_BATCH_NORM_EPS)


def outline(
    architecture: str,
    classes: int,
    shape: Shape = (3, 224, 224),
    normalize: nn.Normalize | None = None,
    layers: Layers | None = None,
) -> Outline:
    """Build an architecture's layers without initialising their weights.

    Args:
        architecture: One of ARCHITECTURES.
        classes: The number of outputs of the head.
        shape: One input image's channels, height and width.
        normalize: A layer to apply to the input first.
        layers: The layer factory, if it is to differ from `layers_for(architecture)`.

    Returns:
        The builder that holds the layers, the name of the logits, and how timm and torchvision store each tensor.
    """
    net = Blank()
    layers = layers or layers_for(architecture)
    x = Symbol(net, net.input("input", shape))
    if normalize:
        x = normalize(x)
    # A port from TensorFlow has the same layers as the backbone that it maps to.
    build = BACKBONES[FROM_TENSORFLOW.get(architecture, architecture)]
    logits = build(layers, classes, x)
    return Outline(net, logits.name, layers.files)
