"""A backbone's layers without their values, and what each tensor is called in the two libraries."""

from typing import NamedTuple

import numpy as np

from tipe import nn
from tipe.graph import Shape
from tipe.nn.backbones import BACKBONES, Layers
from tipe.nn.symbol import Net, Symbol

IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
TIMM_EPS, TORCHVISION_V3_EPS = 1e-5, 1e-3


class Blank(Net):
    """Draws no weights, since all will be replaced."""

    def draw(self, name: str, shape: Shape, bound: float) -> np.ndarray:
        return np.broadcast_to(np.float32(0), shape)


class Outline(NamedTuple):
    net: Net
    output: str
    aliases: dict[str, str]  # of every learned tensor: timm's name, and torchvision's


def outline(
    architecture: str,
    classes: int,
    shape: Shape = (3, 224, 224),
    normalize: nn.Normalize | None = None,
    eps: float = TIMM_EPS,
) -> Outline:
    net, layers = Blank(), Layers(eps)
    x = Symbol(net, net.input("input", shape))
    output = BACKBONES[architecture](layers, classes, normalize(x) if normalize else x).name
    parts = [name.rpartition(".") for name, tensor in net.tensors.items() if tensor.role != "constant"]
    return Outline(net, output, {f"{layer}.{part}": f"{layers.aliases[layer]}.{part}" for layer, _, part in parts})
