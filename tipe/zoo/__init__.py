"""Ready-made architectures for any input shape and number of classes, and pretrained models.

`build(name)` makes a model with random weights, for any name in `NAMES`, and `lenet5()` and its like are short for it.
`layers(name)` gives only the list of layers. `pretrained(source)` loads a model with trained weights.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tipe import nn
from tipe.errors import check_choice, check_float, check_int
from tipe.model import Model
from tipe.nn.layer import Block
from tipe.zoo.hub import pretrained as pretrained

Layers = list[Block]

_LARGEST_SMALL_SIDE = 64  # up to this many pixels, ImageNet's strided first convolution leaves too little of an image


def _dropout(probability: float) -> Layers:
    """Return a dropout layer, or no layers if the probability is 0."""
    return [nn.Dropout(probability)] if probability else []


def _classifier(classes: int, dropout: float) -> Layers:
    """Return the end of a classifier: any dropout, and then a dense layer named "head" that gives the logits."""
    return [_dropout(dropout), nn.Dense(classes, init="glorot", name="head")]


def _halve(x: nn.Symbol) -> nn.Symbol:
    """Halve the height and width by max pooling. An odd last row or column is kept, and a side of 1 stays 1."""
    window = [min(2, side) for side in x.shape[1:]]  # x.shape is (channels, height, width)
    return nn.MaxPool2d(window, ceil_mode=True)(x)


def _conv_bn(channels: int, kernel: int = 3, stride: int = 1, groups: int = 1) -> Layers:
    """Return a convolution that is padded by half its kernel and has no bias, followed by a BatchNorm."""
    return [nn.Conv2d(channels, kernel, stride, padding=kernel // 2, groups=groups, bias=False), nn.BatchNorm()]


def _double_conv(channels: int) -> Layers:
    """Return two 3x3 convolutions, each with a BatchNorm and a ReLU."""
    return [_conv_bn(channels), nn.ReLU(), _conv_bn(channels), nn.ReLU()]


def _is_small(x: nn.Symbol) -> bool:
    """Return whether the images are too small for a strided first convolution."""
    return min(x.shape[1:]) <= _LARGEST_SMALL_SIDE  # x.shape is (channels, height, width)


def _mlp(classes: int, dropout: float) -> Layers:
    """Return the layers of a perceptron with two hidden layers."""
    return [nn.Flatten(), nn.Dense(256), nn.ReLU(), nn.Dense(128), nn.ReLU(), _classifier(classes, dropout)]


def _lenet5(classes: int, dropout: float, activation: nn.Layer | None = None) -> Layers:
    """Return the layers of LeNet-5, with max pooling. The default activation is ReLU."""
    activation = activation or nn.ReLU()
    return [
        [nn.Conv2d(6, 5, padding=2), activation, nn.MaxPool2d(2)],
        [nn.Conv2d(16, 5), activation, nn.MaxPool2d(2)],
        nn.Flatten(),
        [nn.Dense(120), activation],
        [nn.Dense(84), activation],
        _classifier(classes, dropout),
    ]


def _lenet5_classic(classes: int, dropout: float) -> Layers:
    """Return the layers of LeNet-5 with clipped ReLUs and a softmax, so that the classic format can hold it.

    That is the .bin format, with the magic number 1013, of the C program from which tipe descends.
    """
    return [_lenet5(classes, dropout, nn.Clip(0, 15)), nn.Softmax()]


def _mnist_cnn(classes: int, dropout: float) -> Layers:
    """Return the layers of a small network with two convolutions, a max pooling and a hidden dense layer."""
    features = [nn.Conv2d(32, 3), nn.ReLU(), nn.Conv2d(64, 3), nn.ReLU(), nn.MaxPool2d(2)]
    return [features, nn.Flatten(), nn.Dense(128), nn.ReLU(), _classifier(classes, dropout)]


def _fashion_cnn(classes: int, dropout: float, widths: Sequence[int] = (16, 48, 64, 64, 128, 128)) -> Layers:
    """Return the layers of a network of six 3x3 convolutions with BatchNorm, whose channels are `widths`."""
    # These take a side of 28 pixels to 24, 12 and 4. Winograd's convolution computes its output in 4x4 tiles, so it
    # wastes no work on such sizes.
    paddings = (0, 0, 1, 1, 0, 1)
    is_pooled = (False, True, False, True, False, False)
    features: Layers = []
    for channels, padding, pools in zip(widths, paddings, is_pooled, strict=True):
        features.append(
            [
                nn.Conv2d(channels, 3, padding=padding, bias=False),
                _halve if pools else [],  # before the BatchNorm, which then has less to do
                nn.BatchNorm(),
                nn.ReLU(),
            ]
        )
    return [features, nn.GlobalAvgPool2d(), nn.Flatten(), _classifier(classes, dropout)]


def _vgg7(classes: int, dropout: float) -> Layers:
    """Return the layers of a small VGG: three pooled stages, each of two convolutions with BatchNorm."""
    stages: Layers = []
    for channels in (32, 64, 128):
        stages.append([_double_conv(channels), _halve])
    return [stages, nn.Flatten(), _classifier(classes, dropout)]


def _vgg16(classes: int, dropout: float) -> Layers:
    """Return the layers of VGG-16, without BatchNorm."""
    stages: Layers = []
    for channels, repeats in [(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)]:
        convolutions: Layers = [[nn.Conv2d(channels, 3, padding=1), nn.ReLU()] for _ in range(repeats)]
        stages.append([convolutions, _halve])
    return [stages, _imagenet_head(classes, dropout)]


def _alexnet(classes: int, dropout: float) -> Layers:
    """Return the layers of AlexNet, with local response normalisation."""

    def stem(x: nn.Symbol) -> nn.Symbol:
        """Apply the first convolution, which for small images has a smaller kernel and no stride."""
        if _is_small(x):
            return nn.Conv2d(64, 5, padding=2)(x)
        return nn.Conv2d(64, 11, stride=4, padding=2)(x)

    def pool(x: nn.Symbol) -> nn.Symbol:
        """Apply 3x3 max pooling at stride 2, with a smaller window if the image is smaller than that."""
        window = [min(3, side) for side in x.shape[1:]]
        return nn.MaxPool2d(window, stride=2)(x)

    return [
        [stem, nn.ReLU(), nn.LocalResponseNorm(k=2), pool],
        [nn.Conv2d(192, 5, padding=2), nn.ReLU(), nn.LocalResponseNorm(k=2), pool],
        [nn.Conv2d(384, 3, padding=1), nn.ReLU()],
        [nn.Conv2d(256, 3, padding=1), nn.ReLU()],
        [nn.Conv2d(256, 3, padding=1), nn.ReLU(), pool],
        _imagenet_head(classes, dropout),
    ]


def _imagenet_head(classes: int, dropout: float) -> Layers:
    """Return the end of AlexNet and VGG-16: two dense layers of 4096, each with dropout, and then the classifier."""
    hidden: Layers = [nn.Dense(4096), nn.ReLU(), _dropout(dropout), nn.Dense(4096), nn.ReLU()]
    return [nn.Flatten(), hidden, _classifier(classes, dropout)]


def _residual_block(channels: int, stride: int, name: str) -> nn.Layer:
    """Return ResNet's basic block of two 3x3 convolutions. With a stride, its shortcut is a 1x1 convolution."""
    body: Layers = [_conv_bn(channels, stride=stride), nn.ReLU(), _conv_bn(channels)]
    shortcut = _conv_bn(channels, kernel=1, stride=stride) if stride > 1 else []
    return nn.Sequential(nn.Residual(body, shortcut), nn.ReLU(), name=name)


def _resnet_after_stem(widths: Sequence[int], blocks_per_stage: int, classes: int, dropout: float) -> Layers:
    """Return a ResNet's stages, one for each of `widths`, and its classifier. Later stages halve the image."""
    blocks = []
    for stage, channels in enumerate(widths, start=1):
        for block in range(1, blocks_per_stage + 1):
            stride = 2 if stage > 1 and block == 1 else 1
            blocks.append(_residual_block(channels, stride, f"stage{stage}.{block}"))
    return [blocks, nn.GlobalAvgPool2d(), nn.Flatten(), _classifier(classes, dropout)]


def _resnet20(classes: int, dropout: float) -> Layers:
    """Return the layers of ResNet-20, the residual network for CIFAR."""
    return [_conv_bn(16), nn.ReLU(), _resnet_after_stem((16, 32, 64), 3, classes, dropout)]


def _resnet18(classes: int, dropout: float) -> Layers:
    """Return the layers of ResNet-18, the residual network for ImageNet."""
    stem: Layers = [_conv_bn(64, kernel=7, stride=2), nn.ReLU(), nn.MaxPool2d(3, stride=2, padding=1)]
    return [stem, _resnet_after_stem((64, 128, 256, 512), 2, classes, dropout)]


def _mobilenet(classes: int, dropout: float) -> Layers:
    """Return the layers of MobileNet v1: a stem, and 13 blocks of a depthwise and a 1x1 convolution."""

    def stem(x: nn.Symbol) -> nn.Symbol:
        """Apply the first convolution, which for small images has no stride."""
        stride = 1 if _is_small(x) else 2
        return nn.Sequential(_conv_bn(32, stride=stride), nn.ReLU())(x)

    widths = [32, 64, 128, 128, 256, 256, 512, 512, 512, 512, 512, 512, 1024, 1024]
    blocks = []
    for number, (in_channels, out_channels) in enumerate(itertools.pairwise(widths), start=1):
        # Each block that widens also halves the image, except the first.
        stride = 2 if out_channels > in_channels and number > 1 else 1
        depthwise = _conv_bn(in_channels, stride=stride, groups=in_channels)
        pointwise = _conv_bn(out_channels, kernel=1)
        blocks.append(nn.Sequential(depthwise, nn.ReLU(), pointwise, nn.ReLU(), name=f"block{number}"))
    return [stem, blocks, nn.GlobalAvgPool2d(), nn.Flatten(), _classifier(classes, dropout)]


def _unet_levels(x: nn.Symbol, widths: Sequence[int]) -> nn.Symbol:
    """Apply one level of a U-Net, of `widths[0]` channels, and by recursion those below it. The size is kept."""
    channels = widths[0]
    skip = nn.Sequential(_double_conv(channels))(x)
    if len(widths) == 1:
        return skip
    below = _unet_levels(_halve(skip), widths[1:])
    upsampled = nn.ConvTranspose2d(channels, 2, stride=2, bias=False)(below)
    _, height, width = skip.shape
    upsampled = upsampled[:, :, :height, :width]  # an odd side comes back one pixel longer
    return nn.Sequential(_double_conv(channels))(nn.concat([skip, upsampled]))


def _unet(classes: int, dropout: float) -> Layers:
    """Return the layers of a U-Net of four levels, which gives a logit for each class and pixel."""
    levels = functools.partial(_unet_levels, widths=(16, 32, 64, 128))
    head = nn.Conv2d(classes, 1, init="glorot", name="head")
    return [levels, _dropout(dropout), head]


class _Architecture(NamedTuple):
    """An entry of the zoo.

    Attributes:
        make_layers: A function of the number of classes and the dropout probability.
        input_shape: The default input shape.
        description: The sentences that describe it in `help`.
        dropout: The default dropout probability.
    """

    make_layers: Callable[[int, float], Layers]
    input_shape: tuple[int, ...]
    description: str
    dropout: float = 0


_MNIST_SHAPE = (1, 28, 28)
_CIFAR_SHAPE = (3, 32, 32)
_IMAGENET_SHAPE = (3, 224, 224)

_ZOO = {
    "mlp": _Architecture(_mlp, _MNIST_SHAPE, "It has hidden dense layers of 256 and 128."),
    "lenet5": _Architecture(
        _lenet5,
        _MNIST_SHAPE,
        "It has two pooled 5x5 convolutions (6, 16) and two dense layers (120, 84). It needs at least 12x12 pixels.",
    ),
    "lenet5_classic": _Architecture(
        _lenet5_classic,
        _MNIST_SHAPE,
        "It is `lenet5` with clipped ReLUs and a last softmax, so that the classic .bin format can hold it.",
    ),
    "mnist_cnn": _Architecture(
        _mnist_cnn,
        _MNIST_SHAPE,
        "It has two 3x3 convolutions (32, 64), a max pooling and a dense layer of 128. It needs at least 6x6 pixels.",
    ),
    "fashion_cnn": _Architecture(
        _fashion_cnn,
        _MNIST_SHAPE,
        "It has six 3x3 convolutions (16 to 128) with BatchNorm, and a global average. It needs at least 13x13 pixels.",
    ),
    "wide_cnn": _Architecture(
        functools.partial(_fashion_cnn, widths=(24, 64, 96, 96, 192, 192)),
        _MNIST_SHAPE,
        "It is `fashion_cnn` with about half as many channels again (24 to 192).",
    ),
    "vgg7": _Architecture(
        _vgg7, _CIFAR_SHAPE, "It has three pooled stages (32, 64, 128) of two 3x3 convolutions with BatchNorm."
    ),
    "resnet20": _Architecture(
        _resnet20, _CIFAR_SHAPE, "It is the residual network for CIFAR: three stages (16, 32, 64) of three blocks."
    ),
    "mobilenet": _Architecture(
        _mobilenet, _CIFAR_SHAPE, "It is MobileNet v1. For up to 64 pixels, its first convolution has no stride."
    ),
    "resnet18": _Architecture(
        _resnet18, _IMAGENET_SHAPE, "It is the residual network for ImageNet: four stages (64 to 512) of two blocks."
    ),
    "alexnet": _Architecture(
        _alexnet, _IMAGENET_SHAPE, "For up to 64 pixels, its first convolution has no stride.", dropout=0.5
    ),
    "vgg16": _Architecture(
        _vgg16, _IMAGENET_SHAPE, "It has 13 convolutions and three dense layers, without BatchNorm.", dropout=0.5
    ),
    "unet": _Architecture(
        _unet,
        (3, 128, 128),
        "It has four levels (16 to 128) with BatchNorm, and segments: its output is (classes, height, width).",
    ),
}

NAMES = tuple(_ZOO)

# The task of each architecture that does not end in one dense layer.
TASK_BY_ARCHITECTURE = {"unet": "segment"}


def layers(name: str, classes: int = 10, *, dropout: float | None = None) -> Layers:
    """Return an architecture's layers, to put in a `Model` together with others.

    Args:
        name: The architecture, one of `NAMES`.
        classes: The number of outputs.
        dropout: The probability of dropout before the last layer. "alexnet" and "vgg16" also apply it between their
            hidden layers, and by default use 0.5. The others by default use none.

    Returns:
        A nested list of layers and functions.

    Example:
        >>> model = tipe.Model([nn.Normalize(0.13, 0.31), tipe.zoo.layers("lenet5", classes=4)], (1, 28, 28))
        >>> model.output_shape
        (4,)
    """
    architecture = _ZOO[check_choice("model", name, NAMES)]
    classes = check_int("classes", classes)
    dropout = architecture.dropout if dropout is None else check_float("dropout", dropout, 0, 1)
    return architecture.make_layers(classes, dropout)


def build(
    name: str,
    input_shape: Sequence[int] | None = None,
    classes: int = 10,
    *,
    dropout: float | None = None,
    seed: int = 0,
) -> Model:
    """Build a model of a named architecture, with random weights. `zoo.lenet5(...)` is `zoo.build("lenet5", ...)`.

    Args:
        name: The architecture, one of `NAMES`.
        input_shape: One image's (channels, height, width). By default, the size that the architecture was designed for.
        classes: The number of outputs.
        dropout: The probability of dropout before the last layer. "alexnet" and "vgg16" also apply it between their
            hidden layers, and by default use 0.5. The others by default use none.
        seed: The seed of the initial weights, and the default seed for training.

    Returns:
        An untrained model.

    Raises:
        ArgumentError: The name is unknown, or another argument is out of range.
        ShapeError: The images are too small for the architecture.

    Example:
        >>> tipe.zoo.build("resnet20", (3, 48, 48), classes=5).output_shape
        (5,)
    """
    model_layers = layers(name, classes, dropout=dropout)
    if input_shape is None:
        input_shape = _ZOO[name].input_shape
    model = Model(model_layers, input_shape, seed=seed)
    model.network.graph.task = TASK_BY_ARCHITECTURE.get(name)  # "segment" for the U-Net, and otherwise None
    return model


def _shortcut_for(name: str) -> Callable[..., Model]:
    """Return a function that calls `build` for one architecture, and has that architecture's name and docstring."""
    architecture = _ZOO[name]

    def shortcut(
        input_shape: Sequence[int] | None = None, classes: int = 10, *, dropout: float | None = None, seed: int = 0
    ) -> Model:
        return build(name, input_shape, classes, dropout=dropout, seed=seed)

    shortcut.__name__ = name
    shortcut.__qualname__ = name
    shortcut.__doc__ = f"""Build the architecture "{name}", with random weights.

    {architecture.description}

    Args:
        input_shape: One image's (channels, height, width). By default, {architecture.input_shape}.
        classes: The number of outputs.
        dropout: The probability of dropout before the last layer. By default, {architecture.dropout}.
        seed: The seed of the initial weights, and the default seed for training.

    Returns:
        An untrained model.
    """
    return shortcut


mlp = _shortcut_for("mlp")
lenet5 = _shortcut_for("lenet5")
lenet5_classic = _shortcut_for("lenet5_classic")
mnist_cnn = _shortcut_for("mnist_cnn")
fashion_cnn = _shortcut_for("fashion_cnn")
wide_cnn = _shortcut_for("wide_cnn")
vgg7 = _shortcut_for("vgg7")
resnet20 = _shortcut_for("resnet20")
mobilenet = _shortcut_for("mobilenet")
resnet18 = _shortcut_for("resnet18")
alexnet = _shortcut_for("alexnet")
vgg16 = _shortcut_for("vgg16")
unet = _shortcut_for("unet")
