"""A backbone's layers without their values, and how the two libraries store each tensor."""

from typing import NamedTuple

import numpy as np

from tipe import nn
from tipe.graph import Shape
from tipe.nn.backbones import BACKBONES, FROM_TENSORFLOW, FileNames, Layers
from tipe.nn.symbol import Net, Symbol

ARCHITECTURES = (*BACKBONES, *FROM_TENSORFLOW)
IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
TIMM_EPS, TENSORFLOW_EPS = 1e-5, 1e-3  # of BatchNorm


class Blank(Net):
    """Draws no weights, since all will be replaced."""

    def draw(self, name: str, shape: Shape, bound: float) -> np.ndarray:
        return np.broadcast_to(np.float32(0), shape)


class Outline(NamedTuple):
    net: Net
    output: str
    files: dict[str, FileNames]  # for every learned tensor, the head's weight and bias last


def layers_for(architecture: str) -> Layers:
    return Layers(TENSORFLOW_EPS, pads_same=True) if architecture in FROM_TENSORFLOW else Layers(TIMM_EPS)


def outline(
    architecture: str,
    classes: int,
    shape: Shape = (3, 224, 224),
    normalize: nn.Normalize | None = None,
    layers: Layers | None = None,
) -> Outline:
    net, layers = Blank(), layers or layers_for(architecture)
    x = Symbol(net, net.input("input", shape))
    build = BACKBONES[FROM_TENSORFLOW.get(architecture, architecture)]
    return Outline(net, build(layers, classes, normalize(x) if normalize else x).name, layers.files)
