"""The layers that people write.

A model is a list of layers. Anything in the list may also be another list, or a function of a
`Symbol`, which is how branches and reusable blocks are written:

    def gated(x):
        return x * nn.Sigmoid()(nn.Conv2d(x.shape[0], 1)(x))
"""

from tipe.nn.activations import (
    ELU,
    GELU,
    Clip,
    HardSigmoid,
    HardSwish,
    L2Normalize,
    LeakyReLU,
    LogSoftmax,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Tanh,
)
from tipe.nn.layers import (
    AvgPool2d,
    Bias,
    Conv2d,
    ConvTranspose2d,
    Dense,
    Dropout,
    GlobalAvgPool2d,
    GlobalMaxPool2d,
    MaxPool2d,
    Normalize,
    PReLU,
    Scale,
)
from tipe.nn.normalization import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, LocalResponseNorm
from tipe.nn.structure import (
    Concat,
    Flatten,
    Pad,
    Reshape,
    Residual,
    Resize,
    Sequential,
    Transpose,
    Upsample,
    concat,
    split,
)
from tipe.nn.symbol import Layer, Symbol

__all__ = sorted(name for name, value in globals().items() if callable(value))  # all of the above
