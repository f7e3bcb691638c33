"""Small detectors."""

from tipe import nn
from tipe.nn.symbol import Symbol
from tipe.ops.boxes import Boxes


def two_maps(x):
    maps = nn.Conv2d(3, 1, name="a")(x).name, nn.Conv2d(4, 1, name="b")(x).name
    return Symbol(x.net, x.net.add(Boxes(4), *maps, name="boxes"))
