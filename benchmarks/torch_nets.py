"""The zoo's networks as a PyTorch user would write them, with parameters in the same order."""

import itertools
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

Maker = Callable[..., nn.Module]


def conv_bn(before: int, after: int, kernel: int = 3, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(before, after, kernel, stride, kernel // 2, groups=groups, bias=False), nn.BatchNorm2d(after)]


class Block(nn.Module):
    def __init__(self, before: int, after: int, act: Maker) -> None:
        super().__init__()
        stride = after // before
        self.body = nn.Sequential(*conv_bn(before, after, stride=stride), act(), *conv_bn(after, after))
        self.shortcut = nn.Sequential(*conv_bn(before, after, 1, stride)) if stride > 1 else nn.Identity()
        self.act = act()

    def forward(self, x: Tensor) -> Tensor:
        y = self.body(x)
        y += self.shortcut(x)
        return self.act(y)


class ChannelNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ConvNeXtBlock(nn.Module):
    """With dense layers on the last axis, as timm and torchvision have it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.gain = nn.Parameter(torch.full([width], 1e-6))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        return (self.mlp(self.mix(x).permute(0, 2, 3, 1)) * self.gain).permute(0, 3, 1, 2).add_(x)


class UNet(nn.Module):
    def __init__(self, before: int, widths: tuple[int, ...], act: Maker) -> None:
        super().__init__()

        def twice(inputs: int) -> nn.Module:
            return nn.Sequential(*conv_bn(inputs, widths[0]), act(), *conv_bn(widths[0], widths[0]), act())

        self.down, self.is_last = twice(before), len(widths) == 1
        if not self.is_last:
            up = nn.ConvTranspose2d(widths[1], widths[0], 2, 2, bias=False)
            self.below = nn.Sequential(nn.MaxPool2d(2), UNet(widths[0], widths[1:], act), up)
            self.up = twice(2 * widths[0])

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        return x if self.is_last else self.up(torch.cat([x, self.below(x)], 1))


def unet(channels: int, classes: int, act: Maker = partial(nn.ReLU, inplace=True)) -> nn.Module:  # noqa: B008
    return nn.Sequential(UNet(channels, (16, 32, 64, 128), act), nn.Conv2d(16, classes, 1))


def dice_cross_entropy(logits: Tensor, masks: Tensor) -> Tensor:
    logs, truth = logits.log_softmax(1), nn.functional.one_hot(masks, logits.shape[1]).permute(0, 3, 1, 2)
    chances = logs.exp()
    dice = (2 * (chances * truth).sum((2, 3)) + 1) / ((chances + truth).sum((2, 3)) + 1)
    return nn.functional.nll_loss(logs, masks) + 1 - dice.mean()


def build(name: str, act: Maker = partial(nn.ReLU, inplace=True), pool: Maker = nn.MaxPool2d) -> nn.Module:  # noqa: B008
    """`name` with ten classes, for the input shape that the benchmark gives it."""

    def dense(*sizes: int) -> list[nn.Module]:
        hidden = [layer for pair in itertools.pairwise(sizes) for layer in (nn.Linear(*pair), act())]
        return [nn.Flatten(), *hidden, nn.Linear(sizes[-1], 10)]

    def residual(*widths: int) -> list[nn.Module]:
        blocks = [Block(before, after, act) for before, after in itertools.pairwise(widths)]
        return [*blocks, nn.AdaptiveAvgPool2d(1), *dense(widths[-1])]

    if name == "mlp":
        layers = dense(784, 256, 128)
    elif name == "lenet5":
        layers = [nn.Conv2d(1, 6, 5, padding=2), act(), pool(2), nn.Conv2d(6, 16, 5), act(), pool(2)]
        layers += dense(400, 120, 84)
    elif name == "mnist_cnn":
        layers = [nn.Conv2d(1, 32, 3), act(), nn.Conv2d(32, 64, 3), act(), pool(2), *dense(9216, 128)]
    elif name == "vgg7":
        layers = []
        for before, after in itertools.pairwise([3, 32, 64, 128]):
            layers += [*conv_bn(before, after), act(), *conv_bn(after, after), act(), pool(2)]
        layers += dense(2048)
    elif name == "odd":
        sizes = [(3, 20, 5), (20, 44, 3), (44, 70, 3)]
        layers = [*(layer for size in sizes for layer in (*conv_bn(*size), act(), pool(2))), *dense(1400, 90)]
    elif name == "resnet20":
        layers = [*conv_bn(3, 16), act(), *residual(*[16] * 4, *[32] * 3, *[64] * 3)]
    elif name == "resnet18":
        layers = [*conv_bn(3, 64, 7, 2), act(), pool(3, 2, 1), *residual(64, 64, 64, 128, 128, 256, 256, 512, 512)]
    elif name == "mobilenet":
        layers = [*conv_bn(3, 32), act()]
        widths = itertools.pairwise([32, 64, 128, 128, 256, 256, *[512] * 6, 1024, 1024])
        for (before, after), stride in zip(widths, [1, 2, 1, 2, 1, 2, 1, 1, 1, 1, 1, 2, 1], strict=True):
            layers += [*conv_bn(before, before, 3, stride, before), act(), *conv_bn(before, after, 1), act()]
        layers += [nn.AdaptiveAvgPool2d(1), *dense(1024)]
    elif name == "convnext_tiny":
        layers = [nn.Conv2d(3, 96, 4, 4), ChannelNorm(96)]
        for width, depth in [(96, 3), (192, 3), (384, 9), (768, 3)]:
            layers += [ChannelNorm(width // 2), nn.Conv2d(width // 2, width, 2, 2)] if width > 96 else []
            layers += [ConvNeXtBlock(width) for _ in range(depth)]
        layers += [nn.AdaptiveAvgPool2d(1), ChannelNorm(768), nn.Flatten(), nn.Linear(768, 1000)]
    else:
        raise ValueError(f"no PyTorch twin of {name}")
    return nn.Sequential(*layers)
