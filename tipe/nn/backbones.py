"""The families that pretrained weights come in, with timm's names for their layers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from tipe import nn
from tipe.graph import Shape
from tipe.nn.symbol import Symbol

RELU, RELU6, HARD_SWISH, SILU = nn.ReLU(), nn.Clip(0, 6), nn.HardSwish(), nn.SiLU()


class FileNames(NamedTuple):
    """What the two libraries call a tensor, and the shape that timm stores it in."""

    timm: str
    torchvision: str
    shape: Shape


@dataclass
class Layers:
    """Adds layers under timm's names, and notes in `files` how the libraries store each of their tensors."""

    eps: float = 1e-5  # of BatchNorm
    pads_same: bool = False  # as TensorFlow does
    files: dict[str, FileNames] = field(default_factory=dict)

    def add(self, kind: Callable[..., Any], x: Symbol, name: str, alias: str | None = None, rank: int = 4) -> Symbol:
        """The libraries keep only the first `rank` axes of its tensors."""
        known = len(x.net.tensors)
        y = kind(name=name)(x)
        for own, tensor in list(x.net.tensors.items())[known:]:
            self.files[own] = FileNames(own, (alias or name) + own.removeprefix(name), tensor.shape[:rank])
        return y

    def rename(self, own: str, timm: str, torchvision: str | None = None) -> None:
        """For a tensor that the libraries do not name after its layer."""
        self.files[own] = FileNames(timm, torchvision or timm, self.files[own].shape)

    def unit(
        self,
        x: Symbol,
        names: tuple[str, str],
        aliases: tuple[str, str] | None,
        channels: int,
        kernel: int = 1,
        stride: int = 1,
        groups: int = 1,
    ) -> Symbol:
        """A convolution and its BatchNorm."""
        padding = "same" if self.pads_same else kernel // 2
        conv = partial(nn.Conv2d, channels, kernel, stride=stride, padding=padding, groups=groups, bias=False)
        aliases = aliases or names
        return self.add(partial(nn.BatchNorm, self.eps), self.add(conv, x, names[0], aliases[0]), names[1], aliases[1])


def pooled(x: Symbol) -> Symbol:
    return nn.GlobalAvgPool2d()(x)


@dataclass(frozen=True)
class ConvNeXt:
    """V2 has a global response norm in place of V1's gain. timm stores the small nets' MLPs as convolutions."""

    width: int
    depths: tuple[int, ...]
    is_v2: bool

    def __call__(self, layers: Layers, classes: int, x: Symbol) -> Symbol:
        def norm(x: Symbol, name: str, alias: str) -> Symbol:
            return layers.add(partial(nn.LayerNorm, 1e-6, 1), x, name, alias, rank=1)

        x = layers.add(partial(nn.Conv2d, self.width, 4, stride=4), x, "stem.0", "features.0.0")
        x = norm(x, "stem.1", "features.0.1")
        for stage, depth in enumerate(self.depths):
            if stage:
                names, aliases = pair(f"stages.{stage}.downsample"), pair(f"features.{2 * stage}")
                halving = partial(nn.Conv2d, 2 * x.shape[0], 2, stride=2)
                x = layers.add(halving, norm(x, names[0], aliases[0]), names[1], aliases[1])
            for block in range(depth):
                name, alias, width = f"stages.{stage}.blocks.{block}", f"features.{2 * stage + 1}.{block}", x.shape[0]
                depthwise = partial(nn.Conv2d, width, 7, padding=3, groups=width)
                y = norm(
                    layers.add(depthwise, x, f"{name}.conv_dw", f"{alias}.block.0"), f"{name}.norm", f"{alias}.block.2"
                )
                x = self.mlp(layers, y, name, alias) + x
        x = norm(nn.Flatten()(pooled(x)), "head.norm", "classifier.0")
        return layers.add(partial(nn.Dense, classes, init="glorot"), x, "head.fc", "classifier.2")

    def mlp(self, layers: Layers, x: Symbol, name: str, alias: str) -> Symbol:
        width, rank = x.shape[0], 4 if self.width < CONVNEXT["tiny"][0] else 2
        x = nn.GELU()(layers.add(partial(nn.Conv2d, 4 * width, 1), x, f"{name}.mlp.fc1", f"{alias}.block.3", rank))
        if self.is_v2:
            size = ((x * x).sum(2).sum(3) + 1e-20).sqrt()
            gain = layers.add(partial(nn.Scale, value=0), size / (size.mean(1) + 1e-6), f"{name}.mlp.grn", rank=1)
            x = layers.add(nn.Bias, x * (gain + 1), f"{name}.mlp.grn.shift", rank=1)
            layers.rename(f"{name}.mlp.grn.shift.bias", f"{name}.mlp.grn.bias")
        x = layers.add(partial(nn.Conv2d, width, 1), x, f"{name}.mlp.fc2", f"{alias}.block.5", rank)
        if not self.is_v2:
            x = layers.add(partial(nn.Scale, value=1e-6), x, f"{name}.gamma", rank=1)
            layers.rename(f"{name}.gamma.weight", f"{name}.gamma", f"{alias}.layer_scale")
        return x


def resnet(depths: tuple[int, ...], bottleneck: bool, layers: Layers, classes: int, x: Symbol) -> Symbol:
    x = nn.MaxPool2d(3, 2, 1)(RELU(layers.unit(x, ("conv1", "bn1"), None, 64, 7, 2)))
    for stage, depth in enumerate(depths):
        for block in range(depth):
            name, width, stride = f"layer{stage + 1}.{block}", 64 << stage, 2 if stage and not block else 1
            plain = [(width, 3, stride), (width, 3, 1)]
            y = x
            for i, sizes in enumerate([(width, 1, 1), plain[0], (4 * width, 1, 1)] if bottleneck else plain, 1):
                y = layers.unit(RELU(y) if i > 1 else y, (f"{name}.conv{i}", f"{name}.bn{i}"), None, *sizes)
            if y.shape[0] != x.shape[0] or stride > 1:
                x = layers.unit(x, (f"{name}.downsample.0", f"{name}.downsample.1"), None, y.shape[0], 1, stride)
            x = RELU(y + x)
    return layers.add(partial(nn.Dense, classes, init="glorot"), nn.Flatten()(pooled(x)), "fc")


class BlockGroup(NamedTuple):
    """Inverted residual blocks: one for each of `expansions`, the factor by which it widens its input."""

    kernel: int
    channels: int
    stride: int
    activation: nn.Layer
    excites: bool
    expansions: tuple[float, ...]


@dataclass(frozen=True)
class Mobile:
    """MobileNetV2, MobileNetV3 and EfficientNet differ in their tables, and in small matters of their `kind`."""

    kind: str  # "v2", "v3" or "efficient"
    stem: int
    activation: nn.Layer
    stages: list[BlockGroup]
    last: int  # channels before the pool
    hidden: int = 0  # and after it

    def __call__(self, layers: Layers, classes: int, x: Symbol) -> Symbol:
        x = self.activation(layers.unit(x, ("conv_stem", "bn1"), pair("features.0"), self.stem, 3, 2))
        count = 0
        for number, stage in enumerate(self.stages):
            for i, expansion in enumerate(stage.expansions):
                count += 1
                place = f"{number + 1}.{i}" if self.kind == "efficient" else count
                alias = f"features.{place}.{'conv' if self.kind == 'v2' else 'block'}"
                x = self.block(
                    layers, x, stage._replace(stride=1) if i else stage, expansion, f"blocks.{number}.{i}", alias
                )
        end = f"blocks.{len(self.stages)}.0"
        names = (f"{end}.conv", f"{end}.bn1") if self.hidden else ("conv_head", "bn2")
        place = (len(self.stages) if self.kind == "efficient" else count) + 1
        x = pooled(self.activation(layers.unit(x, names, pair(f"features.{place}"), self.last)))
        if self.hidden:
            x = self.activation(layers.add(partial(nn.Conv2d, self.hidden, 1), x, "conv_head", "classifier.0"))
        head = partial(nn.Dense, classes, init="glorot")
        return layers.add(head, nn.Flatten()(x), "classifier", "classifier.3" if self.hidden else "classifier.1")

    def block(self, layers: Layers, x: Symbol, stage: BlockGroup, expansion: float, name: str, alias: str) -> Symbol:
        """timm numbers a block's BatchNorms, and torchvision its parts."""
        y, width, parts = x, by_eights(x.shape[0] * expansion), (f"{alias}.{i}" for i in range(4))
        norms = (f"{name}.bn{i}" for i in range(1, 4))
        if expansion != 1:
            y = stage.activation(layers.unit(y, (f"{name}.conv_pw", next(norms)), pair(next(parts)), width))
        depthwise = (width, stage.kernel, stage.stride, width)
        y = stage.activation(layers.unit(y, (f"{name}.conv_dw", next(norms)), pair(next(parts)), *depthwise))
        if stage.excites:
            efficient, part = self.kind == "efficient", next(parts)
            squeezed = x.shape[0] // 4 if efficient else by_eights(width / 4)
            gate = layers.add(partial(nn.Conv2d, squeezed, 1), pooled(y), f"{name}.se.conv_reduce", f"{part}.fc1")
            gate = (SILU if efficient else RELU)(gate)
            gate = layers.add(partial(nn.Conv2d, width, 1), gate, f"{name}.se.conv_expand", f"{part}.fc2")
            y = y * (nn.Sigmoid() if efficient else nn.HardSigmoid())(gate)
        names = (f"{name}.conv_pw" if expansion == 1 else f"{name}.conv_pwl", next(norms))
        y = layers.unit(
            y, names, (next(parts), next(parts)) if self.kind == "v2" else pair(next(parts)), stage.channels
        )
        return y + x if stage.stride == 1 and stage.channels == x.shape[0] else y


def pair(name: str) -> tuple[str, str]:
    return f"{name}.0", f"{name}.1"


def by_eights(channels: float) -> int:
    """The nearest multiple of 8, or the next if that would lose over a tenth."""
    nearest = max(8, 8 * math.floor(channels / 8 + 0.5))
    return nearest + 8 if nearest < 0.9 * channels else nearest


def stages(
    kernels: tuple[int, ...], widths: tuple[int, ...], depths: tuple[int, ...], activation: nn.Layer, excites: bool
) -> list[BlockGroup]:
    """The seven stages that MobileNetV2 and EfficientNet share. All but the first expand by 6."""
    rows = enumerate(zip(kernels, widths, (1, 2, 2, 2, 1, 2, 1), depths, strict=True))
    return [
        BlockGroup(k, width, stride, activation, excites, (6 if i else 1,) * depth)
        for i, (k, width, stride, depth) in rows
    ]


V2 = stages((3,) * 7, (16, 24, 32, 64, 96, 160, 320), (1, 2, 3, 4, 3, 3, 1), RELU6, False)
B0 = stages((3, 3, 5, 3, 5, 5, 3), (16, 24, 40, 80, 112, 192, 320), (1, 2, 2, 3, 3, 4, 1), SILU, True)
V3_SMALL = [
    BlockGroup(3, 16, 2, RELU, True, (1,)),
    BlockGroup(3, 24, 2, RELU, False, (4.5, 3.67)),
    BlockGroup(5, 40, 2, HARD_SWISH, True, (4, 6, 6)),
    BlockGroup(5, 48, 1, HARD_SWISH, True, (3, 3)),
    BlockGroup(5, 96, 2, HARD_SWISH, True, (6, 6, 6)),
]
V3_LARGE = [
    BlockGroup(3, 16, 1, RELU, False, (1,)),
    BlockGroup(3, 24, 2, RELU, False, (4, 3)),
    BlockGroup(5, 40, 2, RELU, True, (3, 3, 3)),
    BlockGroup(3, 80, 2, HARD_SWISH, False, (6, 2.5, 2.3, 2.3)),
    BlockGroup(3, 112, 1, HARD_SWISH, True, (6, 6)),
    BlockGroup(5, 160, 2, HARD_SWISH, True, (6, 6, 6)),
]
# The first stage's width, and the blocks of each stage.
CONVNEXT = {
    "atto": (40, (2, 2, 6, 2)),
    "femto": (48, (2, 2, 6, 2)),
    "pico": (64, (2, 2, 6, 2)),
    "nano": (80, (2, 2, 8, 2)),
}
CONVNEXT |= {"tiny": (96, (3, 3, 9, 3)), "small": (96, (3, 3, 27, 3)), "base": (128, (3, 3, 27, 3))}
CONVNEXT |= {"large": (192, (3, 3, 27, 3))}

# By timm's name: a function of (Layers, classes, the input).
BACKBONES: dict[str, Callable[[Layers, int, Symbol], Symbol]] = {
    "resnet18": partial(resnet, (2, 2, 2, 2), False),
    "resnet34": partial(resnet, (3, 4, 6, 3), False),
    "resnet50": partial(resnet, (3, 4, 6, 3), True),
    "mobilenetv2_100": Mobile("v2", 32, RELU6, V2, 1280),
    "mobilenetv3_small_100": Mobile("v3", 16, HARD_SWISH, V3_SMALL, 576, 1024),
    "mobilenetv3_large_100": Mobile("v3", 16, HARD_SWISH, V3_LARGE, 960, 1280),
    "efficientnet_b0": Mobile("efficient", 32, SILU, B0, 1280),
    **{f"convnext_{size}": ConvNeXt(*row, is_v2=False) for size, row in CONVNEXT.items()},
    **{f"convnextv2_{size}": ConvNeXt(*row, is_v2=True) for size, row in CONVNEXT.items()},
}
# Weights that were trained in TensorFlow have the same tensors, but another padding and epsilon.
FROM_TENSORFLOW = {f"tf_{name}": name for name in ("efficientnet_b0", "mobilenetv3_small_100", "mobilenetv3_large_100")}
