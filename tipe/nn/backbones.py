"""The architectures that pretrained weights can be loaded into: ResNet, ConvNeXt, MobileNet and EfficientNet.

Layers get the names that they have in timm. An *alias* is the same layer's name in torchvision. Building a backbone
also records both libraries' names for each tensor, so that a weights file from either can be read.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

from tipe import nn
from tipe.graph import Shape
from tipe.nn.symbol import Symbol

RELU = nn.ReLU()
RELU6 = nn.Clip(0, 6)
HARD_SWISH = nn.HardSwish()
SILU = nn.SiLU()

# From this width on (ConvNeXt-Tiny's), timm stores the MLPs as linear layers. Below it, they are 1x1 convolutions.
SMALLEST_WIDTH_WITH_LINEAR_MLP = 96


class FileNames(NamedTuple):
    """A tensor's names in timm's and in torchvision's weights files, and the shape that timm stores it in."""

    timm: str
    torchvision: str
    shape: Shape


@dataclass
class Layers:
    """A helper that adds layers under timm's names, and records how weights files store their tensors.

    Attributes:
        eps: The epsilon of every BatchNorm.
        pads_same: Whether `conv_bn` uses TensorFlow's "same" padding, rather than half the kernel on each side.
        files: For each tensor added so far, by its name in the graph, how the files store it.
    """

    eps: float = 1e-5
    pads_same: bool = False
    files: dict[str, FileNames] = field(default_factory=dict)

    def add(
        self, make_layer: Callable[..., nn.Layer], x: Symbol, name: str, alias: str | None = None, rank: int = 4
    ) -> Symbol:
        """Apply a new layer to `x`, record its tensors in `files`, and return its output.

        Args:
            make_layer: A layer's class, or a `partial` of it, that lacks only `name=`.
            x: The layer's input.
            name: The layer's name in timm, and in the graph.
            alias: The layer's name in torchvision, if that differs.
            rank: How many leading axes of its tensors the files keep. 1 stores (channels, 1, 1) as (channels,).
        """
        tensors_before = len(x.net.tensors)
        y = make_layer(name=name)(x)
        new_tensors = list(x.net.tensors.items())[tensors_before:]  # the dict is in the order of adding
        for tensor_name, tensor in new_tensors:
            suffix = tensor_name.removeprefix(name)  # such as ".weight"
            self.files[tensor_name] = FileNames(tensor_name, (alias or name) + suffix, tensor.shape[:rank])
        return y

    def rename(self, tensor_name: str, timm: str, torchvision: str | None = None) -> None:
        """Correct the keys under which a tensor is looked up in weights files, where they are not its layer's name.

        `tensor_name` is its name in the graph. `timm` and `torchvision` are its keys in those libraries' weights files,
        and `torchvision` defaults to `timm`.
        """
        self.files[tensor_name] = FileNames(timm, torchvision or timm, self.files[tensor_name].shape)

    def conv_bn(
        self,
        x: Symbol,
        names: tuple[str, str],
        aliases: tuple[str, str] | None,
        channels: int,
        kernel: int = 1,
        stride: int = 1,
        groups: int = 1,
    ) -> Symbol:
        """Apply a padded convolution without a bias, and then a BatchNorm.

        `names` are the two layers' names in timm. `aliases` are those in torchvision, or None if they are the same.
        """
        conv_name, norm_name = names
        conv_alias, norm_alias = aliases or names
        padding = "same" if self.pads_same else kernel // 2  # weights from TensorFlow need its "same" padding
        conv = partial(nn.Conv2d, channels, kernel, stride=stride, padding=padding, groups=groups, bias=False)
        x = self.add(conv, x, conv_name, conv_alias)
        return self.add(partial(nn.BatchNorm, self.eps), x, norm_name, norm_alias)


def global_average(x: Symbol) -> Symbol:
    """Return the mean of each channel, as (channels, 1, 1)."""
    return nn.GlobalAvgPool2d()(x)


def first_two_children(name: str) -> tuple[str, str]:
    """Return the names that PyTorch gives to the first two layers of a `Sequential` called `name`."""
    return f"{name}.0", f"{name}.1"


@dataclass(frozen=True)
class ConvNeXt:
    """A builder of ConvNeXt networks.

    Attributes:
        width: The channels of the first stage. Each later stage doubles them.
        depths: The number of blocks in each stage.
        is_v2: Whether this is ConvNeXt V2, which has a global response norm in place of V1's layer scale.
    """

    width: int
    depths: tuple[int, ...]
    is_v2: bool

    def __call__(self, layers: Layers, classes: int, x: Symbol) -> Symbol:
        """Apply the whole network to the images `x`, and return a logit for each class.

        `layers` adds each layer, and records its name in timm and then its name in torchvision, for loading weights.
        """
        x = layers.add(partial(nn.Conv2d, self.width, 4, stride=4), x, "stem.0", "features.0.0")
        x = channel_norm(layers, x, "stem.1", "features.0.1")
        for stage, depth in enumerate(self.depths):
            if stage > 0:
                x = self.downsample(layers, x, f"stages.{stage}.downsample", f"features.{2 * stage}")
            for block in range(depth):
                x = self.block(layers, x, f"stages.{stage}.blocks.{block}", f"features.{2 * stage + 1}.{block}")
        features = nn.Flatten()(global_average(x))
        features = channel_norm(layers, features, "head.norm", "classifier.0")
        return layers.add(partial(nn.Dense, classes, init="glorot"), features, "head.fc", "classifier.2")

    def downsample(self, layers: Layers, x: Symbol, name: str, alias: str) -> Symbol:
        """Apply the norm and convolution between two stages, which halve the image and double the channels.

        `name` and `alias` start the layers' names in timm and torchvision. `layers` records both, for loading weights.
        """
        x = channel_norm(layers, x, f"{name}.0", f"{alias}.0")
        return layers.add(partial(nn.Conv2d, 2 * x.shape[0], 2, stride=2), x, f"{name}.1", f"{alias}.1")

    def block(self, layers: Layers, x: Symbol, name: str, alias: str) -> Symbol:
        """Apply one residual block: a 7x7 depthwise convolution, a norm and an MLP.

        `name` and `alias` start the layers' names in timm and torchvision. `layers` records both, for loading weights.
        """
        channels = x.shape[0]
        depthwise = partial(nn.Conv2d, channels, 7, padding=3, groups=channels)
        y = layers.add(depthwise, x, f"{name}.conv_dw", f"{alias}.block.0")
        y = channel_norm(layers, y, f"{name}.norm", f"{alias}.block.2")
        y = self.mlp(layers, y, name, alias)
        with x.net.inside(name):
            return y + x

    def mlp(self, layers: Layers, x: Symbol, name: str, alias: str) -> Symbol:
        """Apply a block's MLP to each pixel: two 1x1 convolutions, with four times the channels between them.

        `name` and `alias` start the layers' names in timm and torchvision. `layers` records both, for loading weights.
        """
        channels = x.shape[0]
        # timm's files hold these weights as 1x1 convolutions (4 axes) in narrow models, and else as linear layers.
        stored_rank = 4 if self.width < SMALLEST_WIDTH_WITH_LINEAR_MLP else 2
        x = layers.add(partial(nn.Conv2d, 4 * channels, 1), x, f"{name}.mlp.fc1", f"{alias}.block.3", stored_rank)
        x = nn.GELU()(x)
        if self.is_v2:
            x = global_response_norm(layers, x, f"{name}.mlp.grn")
        x = layers.add(partial(nn.Conv2d, channels, 1), x, f"{name}.mlp.fc2", f"{alias}.block.5", stored_rank)
        if not self.is_v2:
            # This is V1's layer scale, which the files hold as a vector, under a name without ".weight".
            x = layers.add(partial(nn.Scale, value=1e-6), x, f"{name}.gamma", rank=1)
            layers.rename(f"{name}.gamma.weight", f"{name}.gamma", f"{alias}.layer_scale")
        return x


def channel_norm(layers: Layers, x: Symbol, name: str, alias: str) -> Symbol:
    """Apply ConvNeXt's LayerNorm, which runs over the channels.

    `name` and `alias` are its names in timm and in torchvision, which `layers` records for loading weights. `rank=1`
    notes that their files hold its weight and bias as vectors.
    """
    return layers.add(partial(nn.LayerNorm, eps=1e-6, axis=1), x, name, alias, rank=1)


def global_response_norm(layers: Layers, x: Symbol, name: str) -> Symbol:
    """Apply ConvNeXt V2's global response norm: `x * (weight * relative_norm + 1) + bias`.

    `relative_norm` is each channel's L2 norm over the image, divided by the mean of all the channels' norms.

    `layers` records how timm's files hold the weight and the bias: as vectors (`rank=1`), both under `name`.
    """
    sum_of_squares = (x * x).sum(2).sum(3)  # axes count the batch, and summed ones stay at size 1
    norm = (sum_of_squares + 1e-20).sqrt()  # a square root has no finite gradient at zero
    relative_norm = norm / (norm.mean(1) + 1e-6)
    gain = layers.add(partial(nn.Scale, value=0), relative_norm, name, rank=1)  # the weight starts at 0
    x = layers.add(nn.Bias, x * (gain + 1), f"{name}.shift", rank=1)
    layers.rename(f"{name}.shift.bias", f"{name}.bias")  # from the bias's name in the graph to its key in the files
    return x


def resnet(depths: tuple[int, ...], bottleneck: bool, layers: Layers, classes: int, x: Symbol) -> Symbol:
    """Apply an ImageNet ResNet to the images `x`, and return a logit for each class.

    `depths` is the number of blocks in each stage. `bottleneck` chooses ResNet-50's blocks over ResNet-18's.
    timm and torchvision name a ResNet's layers alike, so `layers`, which records both names, gets None for the second.
    """
    x = layers.conv_bn(x, ("conv1", "bn1"), None, 64, kernel=7, stride=2)
    x = nn.MaxPool2d(3, stride=2, padding=1)(RELU(x))
    for stage, depth in enumerate(depths):
        width = 64 * 2**stage
        for block in range(depth):
            stride = 2 if stage > 0 and block == 0 else 1
            x = resnet_block(layers, x, f"layer{stage + 1}.{block}", width, stride, bottleneck)
    features = nn.Flatten()(global_average(x))
    return layers.add(partial(nn.Dense, classes, init="glorot"), features, "fc")


def resnet_block(layers: Layers, x: Symbol, name: str, width: int, stride: int, bottleneck: bool) -> Symbol:
    """Apply one ResNet block. A basic block gives `width` channels, and a bottleneck four times as many.

    `name` starts its layers' names, which `layers` records for loading weights. The None says that torchvision's names
    are the same as timm's. The shortcut is a 1x1 convolution if the block changes the shape.
    """

    def names(number: int) -> tuple[str, str]:
        """Return the names of the block's convolution and BatchNorm that have this number."""
        return f"{name}.conv{number}", f"{name}.bn{number}"

    if bottleneck:
        y = RELU(layers.conv_bn(x, names(1), None, width))
        y = RELU(layers.conv_bn(y, names(2), None, width, kernel=3, stride=stride))
        y = layers.conv_bn(y, names(3), None, 4 * width)
    else:
        y = RELU(layers.conv_bn(x, names(1), None, width, kernel=3, stride=stride))
        y = layers.conv_bn(y, names(2), None, width, kernel=3)
    shortcut = x
    if y.shape[0] != x.shape[0] or stride > 1:
        shortcut = layers.conv_bn(x, first_two_children(f"{name}.downsample"), None, y.shape[0], stride=stride)
    with x.net.inside(name):  # so that the block's name stands for its output
        return RELU(y + shortcut)


class MobileStage(NamedTuple):
    """A run of inverted residual blocks in a MobileNet or an EfficientNet.

    Attributes:
        kernel: The size of the depthwise convolutions.
        channels: The output channels of each block.
        stride: The stride of the first block. The others have none.
        activation: The activation function.
        squeeze_excite: Whether the blocks have a squeeze-and-excitation gate.
        expansions: For each block, the factor by which it widens its input.
    """

    kernel: int
    channels: int
    stride: int
    activation: nn.Layer
    squeeze_excite: bool
    expansions: tuple[float, ...]


@dataclass(frozen=True)
class Mobile:
    """A builder of MobileNetV2, MobileNetV3 and EfficientNet, which are all stacks of inverted residual blocks.

    Attributes:
        family: Which of the three this is. It decides the squeeze-and-excitation gates, and torchvision's names.
        stem_channels: The output channels of the first convolution.
        activation: The activation function outside the stages.
        stages: The stages, in order.
        last_channels: The channels just before the global pooling.
        hidden_channels: The channels of MobileNetV3's extra layer after the pooling, or 0 if there is none.
    """

    family: Literal["v2", "v3", "efficient"]
    stem_channels: int
    activation: nn.Layer
    stages: list[MobileStage]
    last_channels: int
    hidden_channels: int = 0

    def __call__(self, layers: Layers, classes: int, x: Symbol) -> Symbol:
        """Apply the whole network to the images `x`, and return a logit for each class.

        `layers` adds each layer, and records its name in timm and its alias in torchvision, for loading weights.
        `self.family` is "v2" or "v3" for those MobileNets, or "efficient" for EfficientNet.
        """
        stem_aliases = first_two_children("features.0")
        x = layers.conv_bn(x, ("conv_stem", "bn1"), stem_aliases, self.stem_channels, kernel=3, stride=2)
        x = self.activation(x)
        # torchvision numbers EfficientNet's blocks within their stage, and the MobileNets' straight through.
        is_efficientnet = self.family == "efficient"
        container = "conv" if self.family == "v2" else "block"
        block_count = 0
        for stage_index, stage in enumerate(self.stages):
            for block_index, expansion in enumerate(stage.expansions):
                block_count += 1
                position = f"{stage_index + 1}.{block_index}" if is_efficientnet else str(block_count)
                name = f"blocks.{stage_index}.{block_index}"
                stride = stage.stride if block_index == 0 else 1
                x = self.block(layers, x, stage, stride, expansion, name, f"features.{position}.{container}")
        last_position = len(self.stages) if is_efficientnet else block_count
        return self.head(layers, classes, x, f"features.{last_position + 1}")

    def head(self, layers: Layers, classes: int, x: Symbol, conv_alias: str) -> Symbol:
        """Apply what follows the stages: a 1x1 convolution, global pooling, any hidden layer, and the classifier.

        Only MobileNetV3 has a hidden layer, and its other layers are named differently too. For loading weights,
        `layers` records each layer's name in timm and its alias, which is its name in torchvision. `conv_alias` is
        torchvision's name for the `Sequential` of the 1x1 convolution and its BatchNorm.
        """
        if self.hidden_channels:
            last_block = f"blocks.{len(self.stages)}.0"
            conv_names = (f"{last_block}.conv", f"{last_block}.bn1")
            classifier_alias = "classifier.3"
        else:
            conv_names = ("conv_head", "bn2")
            classifier_alias = "classifier.1"
        x = layers.conv_bn(x, conv_names, first_two_children(conv_alias), self.last_channels)
        x = global_average(self.activation(x))
        if self.hidden_channels:
            x = layers.add(partial(nn.Conv2d, self.hidden_channels, 1), x, "conv_head", "classifier.0")
            x = self.activation(x)
        return layers.add(partial(nn.Dense, classes, init="glorot"), nn.Flatten()(x), "classifier", classifier_alias)

    def block(
        self, layers: Layers, x: Symbol, stage: MobileStage, stride: int, expansion: float, name: str, alias: str
    ) -> Symbol:
        """Apply one inverted residual block: widen, convolve depthwise, gate, project, and add `x` if it fits.

        `name` and `alias` start the layers' names in timm and torchvision. `layers` records both, for loading weights.
        """
        input_channels = x.shape[0]
        width = round_channels(input_channels * expansion)
        # timm numbers a block's BatchNorms, and torchvision its steps. A step that is left out takes no number.
        norm_names = (f"{name}.bn{i}" for i in range(1, 4))
        step_aliases = (f"{alias}.{i}" for i in range(4))

        y = x
        if expansion != 1:
            names = (f"{name}.conv_pw", next(norm_names))
            aliases = first_two_children(next(step_aliases))
            y = stage.activation(layers.conv_bn(y, names, aliases, width))

        names = (f"{name}.conv_dw", next(norm_names))
        aliases = first_two_children(next(step_aliases))
        y = stage.activation(layers.conv_bn(y, names, aliases, width, stage.kernel, stride, groups=width))

        if stage.squeeze_excite:
            y = self.squeeze_excite(layers, y, input_channels, f"{name}.se", next(step_aliases))

        projection = "conv_pw" if expansion == 1 else "conv_pwl"  # timm's names: pointwise, and pointwise linear
        names = (f"{name}.{projection}", next(norm_names))
        if self.family == "v2":  # torchvision does not wrap this convolution and its BatchNorm in a Sequential
            aliases = (next(step_aliases), next(step_aliases))
        else:
            aliases = first_two_children(next(step_aliases))
        y = layers.conv_bn(y, names, aliases, stage.channels)

        keeps_shape = stride == 1 and stage.channels == input_channels
        with x.net.inside(name):
            return y + x if keeps_shape else y

    def squeeze_excite(self, layers: Layers, x: Symbol, block_input_channels: int, name: str, alias: str) -> Symbol:
        """Multiply each channel of `x` by a gate from 0 to 1, which a small MLP computes from the channels' means.

        `name` and `alias` start the layers' names in timm and torchvision. `layers` records both, for loading weights.
        """
        channels = x.shape[0]
        activation: nn.Layer
        to_gate: nn.Layer
        # EfficientNet sizes the MLP by the block's input, before widening. MobileNetV3 sizes it by `x`.
        if self.family == "efficient":
            squeezed_channels = block_input_channels // 4
            activation = SILU
            to_gate = nn.Sigmoid()
        else:
            squeezed_channels = round_channels(channels / 4)
            activation = RELU
            to_gate = nn.HardSigmoid()
        y = global_average(x)
        y = layers.add(partial(nn.Conv2d, squeezed_channels, 1), y, f"{name}.conv_reduce", f"{alias}.fc1")
        y = layers.add(partial(nn.Conv2d, channels, 1), activation(y), f"{name}.conv_expand", f"{alias}.fc2")
        return x * to_gate(y)


def round_channels(channels: float) -> int:
    """Return the nearest multiple of 8, or the next one up if the nearest would lose over a tenth of the channels."""
    nearest = max(8, 8 * math.floor(channels / 8 + 0.5))
    return nearest + 8 if nearest < 0.9 * channels else nearest


# Each row is: kernel, channels, stride, activation, squeeze-and-excitation, and each block's expansion.
MOBILENET_V2_STAGES = [
    MobileStage(3, 16, 1, RELU6, False, (1,)),
    MobileStage(3, 24, 2, RELU6, False, (6, 6)),
    MobileStage(3, 32, 2, RELU6, False, (6, 6, 6)),
    MobileStage(3, 64, 2, RELU6, False, (6, 6, 6, 6)),
    MobileStage(3, 96, 1, RELU6, False, (6, 6, 6)),
    MobileStage(3, 160, 2, RELU6, False, (6, 6, 6)),
    MobileStage(3, 320, 1, RELU6, False, (6,)),
]
EFFICIENTNET_B0_STAGES = [
    MobileStage(3, 16, 1, SILU, True, (1,)),
    MobileStage(3, 24, 2, SILU, True, (6, 6)),
    MobileStage(5, 40, 2, SILU, True, (6, 6)),
    MobileStage(3, 80, 2, SILU, True, (6, 6, 6)),
    MobileStage(5, 112, 1, SILU, True, (6, 6, 6)),
    MobileStage(5, 192, 2, SILU, True, (6, 6, 6, 6)),
    MobileStage(3, 320, 1, SILU, True, (6,)),
]
MOBILENET_V3_SMALL_STAGES = [
    MobileStage(3, 16, 2, RELU, True, (1,)),
    MobileStage(3, 24, 2, RELU, False, (4.5, 3.67)),
    MobileStage(5, 40, 2, HARD_SWISH, True, (4, 6, 6)),
    MobileStage(5, 48, 1, HARD_SWISH, True, (3, 3)),
    MobileStage(5, 96, 2, HARD_SWISH, True, (6, 6, 6)),
]
MOBILENET_V3_LARGE_STAGES = [
    MobileStage(3, 16, 1, RELU, False, (1,)),
    MobileStage(3, 24, 2, RELU, False, (4, 3)),
    MobileStage(5, 40, 2, RELU, True, (3, 3, 3)),
    MobileStage(3, 80, 2, HARD_SWISH, False, (6, 2.5, 2.3, 2.3)),
    MobileStage(3, 112, 1, HARD_SWISH, True, (6, 6)),
    MobileStage(5, 160, 2, HARD_SWISH, True, (6, 6, 6)),
]

# For each size: the first stage's width, and the number of blocks in each stage.
CONVNEXT_SIZES = {
    "atto": (40, (2, 2, 6, 2)),
    "femto": (48, (2, 2, 6, 2)),
    "pico": (64, (2, 2, 6, 2)),
    "nano": (80, (2, 2, 8, 2)),
    "tiny": (96, (3, 3, 9, 3)),
    "small": (96, (3, 3, 27, 3)),
    "base": (128, (3, 3, 27, 3)),
    "large": (192, (3, 3, 27, 3)),
}

# The builders, by timm's name. Each takes a `Layers`, the number of classes and the images, and returns the logits.
BACKBONES: dict[str, Callable[[Layers, int, Symbol], Symbol]] = {
    "resnet18": partial(resnet, (2, 2, 2, 2), False),
    "resnet34": partial(resnet, (3, 4, 6, 3), False),
    "resnet50": partial(resnet, (3, 4, 6, 3), True),
    "mobilenetv2_100": Mobile("v2", 32, RELU6, MOBILENET_V2_STAGES, 1280),
    "mobilenetv3_small_100": Mobile("v3", 16, HARD_SWISH, MOBILENET_V3_SMALL_STAGES, 576, hidden_channels=1024),
    "mobilenetv3_large_100": Mobile("v3", 16, HARD_SWISH, MOBILENET_V3_LARGE_STAGES, 960, hidden_channels=1280),
    "efficientnet_b0": Mobile("efficient", 32, SILU, EFFICIENTNET_B0_STAGES, 1280),
    **{f"convnext_{size}": ConvNeXt(width, depths, is_v2=False) for size, (width, depths) in CONVNEXT_SIZES.items()},
    **{f"convnextv2_{size}": ConvNeXt(width, depths, is_v2=True) for size, (width, depths) in CONVNEXT_SIZES.items()},
}

# Weights that were trained in TensorFlow have the same tensors as these backbones, but another padding and epsilon.
FROM_TENSORFLOW = {
    "tf_efficientnet_b0": "efficientnet_b0",
    "tf_mobilenetv3_small_100": "mobilenetv3_small_100",
    "tf_mobilenetv3_large_100": "mobilenetv3_large_100",
}
