"""Named architectures, for any input shape and number of classes; and pretrained models."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from tipe import nn
from tipe.errors import one_of, real, whole
from tipe.model import Model
from tipe.zoo.hub import pretrained as pretrained

Layers = list[Any]


def _dropout(rate: float) -> Layers:
    return [nn.Dropout(rate)] if rate else []


def _classifier(classes: int, dropout: float) -> Layers:
    return [_dropout(dropout), nn.Dense(classes, init="glorot", name="head")]


def _halve(x: nn.Symbol) -> nn.Symbol:
    """Max pooling by 2 that keeps an odd last row or column."""
    return nn.MaxPool2d([min(2, size) for size in x.shape[1:]], ceil_mode=True)(x)


def _conv_bn(channels: int, kernel: int = 3, stride: int = 1, groups: int = 1) -> Layers:
    return [nn.Conv2d(channels, kernel, stride, kernel // 2, groups=groups, bias=False), nn.BatchNorm()]


def _is_small(x: nn.Symbol) -> bool:
    """Whether ImageNet's strided stem would leave too little of an image."""
    return min(x.shape[1:]) <= 64


def _mlp(classes: int, dropout: float) -> Layers:
    return [nn.Flatten(), nn.Dense(256), nn.ReLU(), nn.Dense(128), nn.ReLU(), _classifier(classes, dropout)]


def _lenet5(classes: int, dropout: float, activation: Any = None) -> Layers:
    act = activation or nn.ReLU()
    features = [nn.Conv2d(6, 5, padding=2), act, nn.MaxPool2d(2), nn.Conv2d(16, 5), act, nn.MaxPool2d(2)]
    return [features, nn.Flatten(), nn.Dense(120), act, nn.Dense(84), act, _classifier(classes, dropout)]


def _lenet5_classic(classes: int, dropout: float) -> Layers:
    return [_lenet5(classes, dropout, nn.Clip(0, 15)), nn.Softmax()]


def _mnist_cnn(classes: int, dropout: float) -> Layers:
    features = [nn.Conv2d(32, 3), nn.ReLU(), nn.Conv2d(64, 3), nn.ReLU(), nn.MaxPool2d(2)]
    return [features, nn.Flatten(), nn.Dense(128), nn.ReLU(), _classifier(classes, dropout)]


def _fashion_cnn(classes: int, dropout: float, widths: Sequence[int] = (16, 48, 64, 64, 128, 128)) -> Layers:
    """Takes 28x28 pixels to 24, 12 and 4, which Winograd's patches cover exactly. Pooling first spares BatchNorm."""
    plan = [(0, False), (0, True), (1, False), (1, True), (0, False), (1, False)]
    stages: Layers = [
        [nn.Conv2d(channels, 3, padding=padding, bias=False), _halve if pooled else [], nn.BatchNorm(), nn.ReLU()]
        for channels, (padding, pooled) in zip(widths, plan, strict=True)
    ]
    return [stages, nn.GlobalAvgPool2d(), nn.Flatten(), _classifier(classes, dropout)]


def _vgg7(classes: int, dropout: float) -> Layers:
    stages = [[[_conv_bn(channels), nn.ReLU()] * 2, _halve] for channels in (32, 64, 128)]
    return [stages, nn.Flatten(), _classifier(classes, dropout)]


def _vgg16(classes: int, dropout: float) -> Layers:
    plan = [(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)]
    stages = [[[nn.Conv2d(channels, 3, padding=1), nn.ReLU()] * count, _halve] for channels, count in plan]
    return [stages, _imagenet_head(classes, dropout)]


def _alexnet(classes: int, dropout: float) -> Layers:
    def stem(x: nn.Symbol) -> nn.Symbol:
        return (nn.Conv2d(64, 5, padding=2) if _is_small(x) else nn.Conv2d(64, 11, stride=4, padding=2))(x)

    def pool(x: nn.Symbol) -> nn.Symbol:
        return nn.MaxPool2d([min(3, size) for size in x.shape[1:]], stride=2)(x)

    low = [[conv, nn.ReLU(), nn.LocalResponseNorm(k=2), pool] for conv in (stem, nn.Conv2d(192, 5, padding=2))]
    high = [[nn.Conv2d(channels, 3, padding=1), nn.ReLU()] for channels in (384, 256, 256)]
    return [low, high, pool, _imagenet_head(classes, dropout)]


def _imagenet_head(classes: int, dropout: float) -> Layers:
    hidden = [nn.Dense(4096), nn.ReLU()]
    return [nn.Flatten(), hidden, _dropout(dropout), hidden, _classifier(classes, dropout)]


def _resnet(widths: Sequence[int], depth: int, classes: int, dropout: float) -> Layers:
    def block(channels: int, stride: int, name: str) -> nn.Layer:
        body = [_conv_bn(channels, stride=stride), nn.ReLU(), _conv_bn(channels)]
        shortcut = _conv_bn(channels, 1, stride) if stride > 1 else []
        return nn.Sequential(nn.Residual(body, shortcut), nn.ReLU(), name=name)

    blocks = [
        block(channels, 2 if stage and not i else 1, f"stage{stage + 1}.{i + 1}")
        for stage, channels in enumerate(widths)
        for i in range(depth)
    ]
    return [blocks, nn.GlobalAvgPool2d(), nn.Flatten(), _classifier(classes, dropout)]


def _resnet20(classes: int, dropout: float) -> Layers:
    return [_conv_bn(16), nn.ReLU(), _resnet((16, 32, 64), 3, classes, dropout)]


def _resnet18(classes: int, dropout: float) -> Layers:
    stem = [_conv_bn(64, 7, stride=2), nn.ReLU(), nn.MaxPool2d(3, stride=2, padding=1)]
    return [stem, _resnet((64, 128, 256, 512), 2, classes, dropout)]


def _mobilenet(classes: int, dropout: float) -> Layers:
    def stem(x: nn.Symbol) -> nn.Symbol:
        return nn.Sequential(_conv_bn(32, stride=1 if _is_small(x) else 2), nn.ReLU())(x)

    widths = [32, 64, 128, 128, 256, 256, *[512] * 6, 1024, 1024]
    blocks = []
    for i, (before, after) in enumerate(itertools.pairwise(widths)):
        depthwise = _conv_bn(before, stride=2 if after > before > 32 else 1, groups=before)
        blocks.append(nn.Sequential(depthwise, nn.ReLU(), _conv_bn(after, 1), nn.ReLU(), name=f"block{i + 1}"))
    return [stem, blocks, nn.GlobalAvgPool2d(), nn.Flatten(), _classifier(classes, dropout)]


def _unet(classes: int, dropout: float) -> Layers:
    def level(x: nn.Symbol, widths: Sequence[int]) -> nn.Symbol:
        twice = nn.Sequential([_conv_bn(widths[0]), nn.ReLU()] * 2)
        skip = twice(x)
        if len(widths) == 1:
            return skip
        x = nn.ConvTranspose2d(widths[0], 2, stride=2, bias=False)(level(_halve(skip), widths[1:]))
        return twice(nn.concat([skip, x[:, :, : skip.shape[1], : skip.shape[2]]]))

    head = nn.Conv2d(classes, 1, init="glorot", name="head")
    return [functools.partial(level, widths=(16, 32, 64, 128)), _dropout(dropout), head]


# name: (layers, default input shape, default dropout)
_ZOO: dict[str, tuple[Callable[[int, float], Layers], tuple[int, ...], float]] = {
    "mlp": (_mlp, (1, 28, 28), 0),
    "lenet5": (_lenet5, (1, 28, 28), 0),
    "lenet5_classic": (_lenet5_classic, (1, 28, 28), 0),
    "mnist_cnn": (_mnist_cnn, (1, 28, 28), 0),
    "fashion_cnn": (_fashion_cnn, (1, 28, 28), 0),
    "wide_cnn": (functools.partial(_fashion_cnn, widths=(24, 64, 96, 96, 192, 192)), (1, 28, 28), 0),
    "vgg7": (_vgg7, (3, 32, 32), 0),
    "resnet20": (_resnet20, (3, 32, 32), 0),
    "mobilenet": (_mobilenet, (3, 32, 32), 0),
    "resnet18": (_resnet18, (3, 224, 224), 0),
    "alexnet": (_alexnet, (3, 224, 224), 0.5),
    "vgg16": (_vgg16, (3, 224, 224), 0.5),
    "unet": (_unet, (3, 128, 128), 0),
}

NAMES = tuple(_ZOO)
OWN_TASKS = {"unet": "segment"}  # of those that do not end in one dense layer


def layers(name: str, classes: int = 10, *, dropout: float | None = None) -> Layers:
    """An architecture's layers, to put in a `Model` beside others. `dropout` goes before the last."""
    build, _, usual_dropout = _ZOO[one_of("model", name, NAMES)]
    return build(whole("classes", classes), usual_dropout if dropout is None else real("dropout", dropout, 0, 1))


def build(
    name: str,
    input_shape: Sequence[int] | None = None,
    classes: int = 10,
    *,
    dropout: float | None = None,
    seed: int = 0,
) -> Model:
    """A new model of one of the architectures in `NAMES`. `zoo.lenet5(...)` is `zoo.build("lenet5", ...)`."""
    blocks = layers(name, classes, dropout=dropout)
    model = Model(blocks, _ZOO[name][1] if input_shape is None else input_shape, seed=seed)
    model.network.graph.task = OWN_TASKS.get(name)
    return model


def _builder(name: str) -> Callable[..., Model]:
    def named(
        input_shape: Sequence[int] | None = None, classes: int = 10, *, dropout: float | None = None, seed: int = 0
    ) -> Model:
        return build(name, input_shape, classes, dropout=dropout, seed=seed)

    named.__name__ = named.__qualname__ = name
    named.__doc__ = f"A new {name}, as `build` makes it."
    return named


mlp, mnist_cnn, fashion_cnn, wide_cnn = map(_builder, ["mlp", "mnist_cnn", "fashion_cnn", "wide_cnn"])
lenet5, lenet5_classic, alexnet, vgg7, vgg16 = map(_builder, ["lenet5", "lenet5_classic", "alexnet", "vgg7", "vgg16"])
resnet20, resnet18, mobilenet, unet = map(_builder, ["resnet20", "resnet18", "mobilenet", "unet"])
