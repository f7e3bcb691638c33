"""The layers that models are built from.

A model is a list of layers. An item of the list may also be another list, or a function of a `Symbol` (a placeholder
for a batch), which is how branches and reusable blocks are written.

These things differ from PyTorch:

- Input sizes are inferred. PyTorch's `Conv2d(1, 16, 3)` is `Conv2d(16, 3)` here.
- A layer is only a description, and the `tipe.Model` holds the weights. A layer that is used twice gets two
  separate sets of weights.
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

# Every class and function that is imported above.
__all__ = sorted(name for name, value in globals().items() if callable(value))
