"""The parts of `restore` that training uses: its head, its objective and its defaults."""

import math
from dataclasses import dataclass

from tipe import nn
from tipe.errors import ShapeError
from tipe.graph import Graph
from tipe.graph.ends import head_of, only_input
from tipe.network import editing
from tipe.nn.symbol import Symbol
from tipe.ops import shapes_of
from tipe.tasks.choices import Choices
from tipe.tasks.defaults import Defaults, Situation
from tipe.tasks.head import Head
from tipe.tasks.objective import Objective

WIDTH = 32  # channels in each layer of the default network
DEPTH = 4  # its 3x3 convolutions before the head


class RestorationHead(Head):
    """A convolution that gives a correction to the enlarged input, on a network that keeps the image's size."""

    probe = None
    default_backbone = (*([nn.Conv2d(WIDTH, 3, padding=1), nn.ReLU()] for _ in range(DEPTH)), nn.Conv2d(1, 1))

    def new_head(self, graph: Graph, count: int, seed: int) -> Graph:
        """Return a copy of a graph whose output is an image of `count` values, of the input's size or a multiple."""
        image_name, (image_channels, *size) = only_input(graph)
        if list(shapes_of(graph)[head_of(graph)[0].inputs[0]][1:]) != size:
            raise ShapeError("to restore images, a model's last layer must work at the images' own size")
        # No square is three times another, so the number of values for each input pixel tells grey from colour.
        values_per_pixel = count / math.prod(size)
        channels = 1 if math.sqrt(values_per_pixel).is_integer() else 3
        scale = math.isqrt(int(values_per_pixel) // channels)
        if channels * scale**2 != values_per_pixel:
            raise ShapeError("a target image must be grey or RGB, and have its input's size or a multiple of that")

        def head(features: Symbol) -> Symbol:
            correction = nn.Conv2d(channels * scale**2, 3, padding=1, init="glorot")(features)
            image = Symbol(features.net, image_name)
            if scale > 1:
                correction = nn.PixelShuffle(scale)(correction)
                image = nn.Upsample(scale, "bilinear")(image)
            return image + correction if image_channels == channels else correction

        return editing.with_head_of_layers(graph, head, seed)


class RestorationObjective(Objective):
    """The mean squared error by default, which is what PSNR measures."""

    losses = ("mse", "l1", "huber", "bce")


@dataclass(frozen=True)
class RestorationDefaults(Defaults):
    """A small convolutional network, without augmentation or normalisation."""

    unused = ("class_weights", "label_smoothing", "views", "average_flips", "stages", "peaks")
    gains_from_pretraining = False
    folds_replace_few_groups = False

    def choose(self, choices: Choices, situation: Situation) -> None:
        """Choose the task's own network and small batches, and turn off what would change the pixels."""
        choices.default("model", None)
        choices.default("batch_size", 16, "an image has many pixels to train on")
        choices.default("normalize", "none", "the output is in the input's units")
        reason = "the noise or blur to undo may depend on the place and the direction"
        choices.default("shift", 0, reason)
        choices.default("flip", False, reason)
        choices.default("crop", 1.0, reason)
