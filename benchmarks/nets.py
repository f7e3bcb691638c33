"""The networks that are timed, and their batches. Nothing here imports tipe before it is needed."""

import functools
from typing import Any

import numpy as np

# name: (input shape, batch size)
NETS = {
    "mlp": ((1, 28, 28), 64),
    "lenet5": ((1, 28, 28), 64),
    "mnist_cnn": ((1, 28, 28), 64),
    "vgg7": ((3, 32, 32), 64),
    "resnet20": ((3, 32, 32), 64),
    "mobilenet": ((3, 32, 32), 64),
    "resnet18": ((3, 128, 128), 32),
    "odd": ((3, 45, 37), 50),  # not in the zoo, with no round size anywhere
}
PHOTO = (3, 224, 224)
# These are named as NET@SIDE, and then perhaps xBATCH.
LARGE = ["resnet18@224x32", "resnet50@224x16", "mobilenetv3_large_100@224x32", "efficientnet_b0@224x32"]
LARGE += ["convnext_tiny@160x16", "regnety_400mf@160x24", "resnet18@224x4", "unet@256x2", "detector@256x16"]
BOXES, KINDS = 16, 3  # in a detector's image


def sizes_of(net: str) -> tuple[tuple[int, ...], int]:
    """The input's shape, and the batch size."""
    side, _, batch = net.partition("@")[2].partition("x")
    return NETS.get(net) or ((3, int(side), int(side)) if side else PHOTO, int(batch or 1))


def batch_of(net: str, size: int | None = None, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    random, (shape, usual) = np.random.default_rng(seed), sizes_of(net)
    images = random.random((size or usual, *shape), np.float32)
    if net.startswith("detector"):
        corners, sides = (random.uniform(0.05, most, (len(images), BOXES, 2)) * shape[1] for most in (0.75, 0.25))
        boxes = [corners, corners + sides, random.integers(0, KINDS, (len(images), BOXES, 1))]
        return images, np.concatenate(boxes, axis=2, dtype=np.float32)
    classes, plane = (2, shape[1:]) if net.startswith("unet") else (10, ())
    return images, random.integers(0, classes, (len(images), *plane))


def regnety_400mf(x: Any) -> Any:
    """torchvision's, whose convolutions are in groups of eight channels."""
    from tipe import nn

    def unit(width: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> nn.Layer:
        return nn.Sequential(nn.Conv2d(width, kernel, stride, kernel // 2, groups=groups, bias=False), nn.BatchNorm())

    x = nn.ReLU()(unit(32, 3, 2)(x))
    for width, depth in [(48, 1), (104, 3), (208, 6), (440, 6)]:
        for stride in [2] + [1] * (depth - 1):
            y = nn.Sequential(unit(width), nn.ReLU(), unit(width, 3, stride, width // 8), nn.ReLU())(x)
            gate = [nn.GlobalAvgPool2d(), nn.Conv2d(x.shape[0] // 4, 1), nn.ReLU(), nn.Conv2d(width, 1), nn.Sigmoid()]
            x = nn.ReLU()(unit(width)(y * nn.Sequential(*gate)(y)) + (unit(width, 1, 2)(x) if stride > 1 else x))
    return nn.Sequential(nn.GlobalAvgPool2d(), nn.Flatten(), nn.Dense(1000))(x)


def tipe_model(net: str) -> Any:
    import tipe
    from tipe import nn
    from tipe.nn.backbones import BACKBONES, Layers
    from tipe.tasks.detect.head import detector_over

    name, shape = net.partition("@")[0], sizes_of(net)[0]
    if name == "unet":
        return tipe.zoo.unet(shape, 2)
    if name == "regnety_400mf":
        return tipe.Model(regnety_400mf, shape)
    if name == "detector":
        backbone = tipe_model(net.replace(name, "efficientnet_b0"))
        return tipe.Model.of(detector_over(backbone.network.graph, KINDS, 0), 0)
    if net not in NETS:
        return tipe.Model(functools.partial(BACKBONES[name], Layers(), 1000), shape)
    if net != "odd":
        return tipe.zoo.build(net, shape)
    convs = [nn.Conv2d(after, kernel, padding=kernel // 2, bias=False) for after, kernel in [(20, 5), (44, 3), (70, 3)]]
    stages = [[conv, nn.BatchNorm(), nn.ReLU(), nn.MaxPool2d(2)] for conv in convs]
    return tipe.Model([stages, nn.Flatten(), nn.Dense(90), nn.ReLU(), nn.Dense(10)], shape)


def tipe_trainer(net: str, precision: str = "fp32") -> Any:
    import tipe
    from tipe.tasks.detect.loss import BoxLoss

    loss = BoxLoss(BOXES) if net.startswith("detector") else None
    return tipe.Trainer(tipe_model(net), loss=loss, precision=precision)
