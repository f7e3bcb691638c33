"""The layers that models are built from.

A model is a list of layers. An item of the list may also be another list, a model, or a function of a `Symbol` (a
placeholder for a batch), which is how branches and reusable blocks are written.

These things differ from PyTorch:

- Input sizes are inferred. PyTorch's `Conv2d(1, 16, 3)` is `Conv2d(16, 3)` here.
- A layer is only a description, and the `tipe.Model` holds the weights. Within one model, a layer object that is used
  twice is one set of weights, as in PyTorch.
- Shapes leave out the batch, as in `(channels, height, width)`. Axis numbers do count it, so the channels are `axis=1`.

Example:
    >>> def gated(x):
    ...     gate = nn.Conv2d(x.shape[0], 1)(x)
    ...     return x * nn.Sigmoid()(gate)
    >>> model = tipe.Model([nn.Conv2d(8, 3), gated, nn.Flatten(), nn.Dense(10)], input_shape=(1, 28, 28))
    >>> model.output_shape
    (10,)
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
from tipe.nn.functions import constant, noise, pairwise, parameter, where
from tipe.nn.layer import Layer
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
    PixelShuffle,
    Reshape,
    Residual,
    Resize,
    Sequential,
    Transpose,
    Upsample,
    concat,
    split,
)
from tipe.nn.symbol import Symbol
from tipe.nn.volumes import (
    AvgPool1d,
    AvgPool3d,
    Conv1d,
    Conv3d,
    GlobalAvgPool1d,
    GlobalAvgPool3d,
    GlobalMaxPool1d,
    GlobalMaxPool3d,
    MaxPool1d,
    MaxPool3d,
)

# Every class and function that is imported above.
__all__ = sorted(name for name, value in globals().items() if callable(value))
