"""Cuts the images of a small batch into a grid of parts, to fill the SIMD lanes that the batch would leave idle.

The engine puts one sample in each lane, so a batch of a few large images wastes most lanes. The parts go through the
network as if they were samples. Before each convolution or max pooling, a part gets a *halo*: a border of pixels
copied from its neighbours. The parts are joined again where a layer needs the whole image, or where the sides no
longer divide by the grid.
"""

import math
from collections.abc import Collection
from dataclasses import replace

from tipe.engine.fusion import Step
from tipe.graph import Shape
from tipe.ops.activation import Activation
from tipe.ops.arithmetic import Arithmetic
from tipe.ops.base import Op, Pair
from tipe.ops.lanes import Cut, Join, Surround
from tipe.ops.linear import Conv, ConvTranspose
from tipe.ops.movement import Concat, Detach, Upsample
from tipe.ops.normalization import BatchNorm
from tipe.ops.pooling import MaxPool
from tipe.ops.window import Window
from tipe.support.records import LARGEST_FLOAT

SMALLEST_PART = 24  # pixels on a side, at the network's input: smaller parts would be mostly halo

Border = tuple[int, int, int, int]  # pixels at the top, left, bottom and right
NO_BORDER: Border = (0, 0, 0, 0)


def cut_up(
    steps: list[Step],
    shapes: dict[str, Shape],
    inputs: list[str],
    stored: Collection[str],
    outputs: Collection[str],
    lanes_per_sample: int,
) -> tuple[list[Step], dict[str, Shape], dict[str, int]]:
    """Rewrite a network's steps to work on parts of each image, if it takes images and there are spare lanes.

    The engine puts one sample in each SIMD lane, so a small batch leaves lanes idle. Cutting each image into a grid
    of parts, which run as if they were samples, fills them.

    Args:
        steps: The network's fused ops, in running order.
        shapes: The shape of every tensor for one sample, by name.
        inputs: The names of the network's inputs.
        stored: The names of its stored tensors. One of those may be an image too, as in style transfer.
        outputs: The names of the tensors that must be whole again at the end.
        lanes_per_sample: The lanes available to each image, which is the most parts that it may be cut into.

    Returns:
        The new steps, the shapes of all the tensors, and the number of parts per image of each tensor that is cut.
    """
    image_sizes = [shapes[name][1:] for name in inputs if len(shapes[name]) == 3]  # (channels, height, width)
    grid = choose_grid(max(image_sizes, key=math.prod, default=(1, 1)), lanes_per_sample)
    if grid == (1, 1):
        return steps, shapes, {}

    cutter = Cutter(shapes, grid, inputs, stored)
    for step in steps:
        cutter.rewrite(step)
    for name in outputs:
        cutter.join(name, "output")
    return cutter.steps, cutter.shapes, cutter.part_counts


def choose_grid(image_size: Shape, max_parts: int) -> Pair:
    """Return the number of parts, down and across, to cut an image of (height, width) into.

    The parts' longer side is halved repeatedly, while it divides evenly and stays at least SMALLEST_PART.
    """
    grid = [1, 1]

    def can_halve(axis: int) -> bool:
        """Return True if twice as many parts along this axis would be equal, and not too small."""
        parts = 2 * grid[axis]
        return image_size[axis] % parts == 0 and image_size[axis] >= parts * SMALLEST_PART

    while 2 * grid[0] * grid[1] <= max_parts:
        axes = [axis for axis in (0, 1) if can_halve(axis)]
        if not axes:
            break
        longer_axis = max(axes, key=lambda axis: image_size[axis] // grid[axis])
        grid[longer_axis] *= 2
    return grid[0], grid[1]


class Cutter:
    """A rewriter that takes a network's steps one at a time, and makes each work on parts of the image if it can.

    Attributes:
        shapes: The shape of every tensor. For a cut tensor, this is the shape of one part.
        grid: The number of parts, down and across.
        stored: The names of the network's stored tensors.
        sources: The names of its inputs and its stored tensors, which are cut when a step first needs that.
        steps: The rewritten steps so far.
        cut_names: The name of each tensor's cut version, for those that have one.
        joined: The tensors that need no Join step, because they have had one or are sources.
        part_counts: The number of parts per image, by the name of each cut tensor.
    """

    def __init__(self, shapes: dict[str, Shape], grid: Pair, inputs: Collection[str], stored: Collection[str]) -> None:
        self.shapes = dict(shapes)
        self.grid = grid
        self.stored = stored
        self.sources = {*inputs, *stored}
        self.steps: list[Step] = []
        self.cut_names: dict[str, str] = {}
        self.joined = set(self.sources)
        self.part_counts: dict[str, int] = {}

    def rewrite(self, step: Step) -> None:
        """Append a version of the step that works on parts; or, if it has none, join its inputs and append it as is.

        Each image is cut into a grid of parts, which run as separate samples. A sliding window needs a halo around each
        part: a border of its neighbours' pixels, which takes the place of the op's padding.
        """
        halo = self.halo_for(step)
        if halo is None:
            for name in step.reads:  # its inputs, and any residual that it adds to its result
                self.join(name, step.name)
            self.steps.append(step)
            return

        inputs = [self.cut_version(name, step) for name in step.inputs]
        if any(halo):
            inputs[0] = self.add_halo(inputs[0], halo, step)
        residual = self.cut_version(step.residual, step) if step.residual else None
        step_on_parts = replace(step, op=without_padding(step.op), inputs=tuple(inputs), residual=residual)
        self.cut_names[step.output] = self.append_cut_step(step_on_parts, self.part_shape(step.output))

    def part_shape(self, name: str) -> Shape | None:
        """Return the shape of one part of a tensor, or None if it is not an image whose sides divide by the grid.

        Each image is cut into `self.grid` equal parts, (down, across), which run as separate samples.
        """
        if len(self.shapes[name]) != 3:
            return None
        channels, height, width = self.shapes[name]
        down, across = self.grid
        if height % down or width % across:
            return None
        return channels, height // down, width // across

    def append_cut_step(self, step: Step, part_shape: Shape | None) -> str:
        """Append a step whose output is in parts of `part_shape`, and return the new name that its output gets.

        The parts are the cells of the grid that each image is cut into. The old name is left for the whole tensor.
        """
        assert part_shape
        name = f"\0{len(self.steps)}"  # the NUL keeps it apart from every name in the graph
        self.steps.append(replace(step, output=name))
        self.shapes[name] = part_shape
        self.part_counts[name] = self.grid[0] * self.grid[1]
        return name

    def cut_version(self, name: str, reader: Step) -> str:
        """Return the name of a tensor's cut version. For a tensor without one, such as a weight, return `name`.

        The cut version holds each image as a grid of parts. An input or a stored image is cut here, when the first step
        that reads it, the `reader`, needs it.
        """
        if name in self.sources and name not in self.cut_names and self.part_shape(name):
            # It is no node of the graph, so it has number 0. `append_cut_step` names its output.
            cut = Step(reader.name, 0, Cut(self.grid), (name,), "")
            self.cut_names[name] = self.append_cut_step(cut, self.part_shape(name))
        return self.cut_names.get(name, name)

    def add_halo(self, name: str, halo: Border, reader: Step) -> str:
        """Append a step that pads each part of a tensor with its neighbours' pixels, and return its output's name.

        The tensor holds each image as a grid of parts. `halo` is the padding, as (top, left, bottom, right), that the
        sliding window of the step `reader` needs. At the image's own edges the padding is zero for a convolution, and
        the lowest float for max pooling.
        """
        channels, height, width = self.shapes[name]
        top, left, bottom, right = halo
        edge_value = 0 if isinstance(reader.op, Conv) else -LARGEST_FLOAT
        # It is no node of the graph, so it has number 0. `append_cut_step` names its output.
        surround = Step(reader.name, 0, Surround(self.grid, (top, left), edge_value), (name,), "")
        return self.append_cut_step(surround, (channels, top + height + bottom, left + width + right))

    def join(self, name: str, layer: str) -> None:
        """Append a step, labelled `layer`, that reassembles a tensor if so far it exists only in parts.

        The parts are the cells of the grid that each image was cut into. `cut_names` gives the tensor that holds them.
        The new step writes the whole tensor under `name`, and has number 0 because it is no node of the graph.
        """
        if name in self.cut_names and name not in self.joined:
            self.joined.add(name)
            self.steps.append(Step(layer, 0, Join(self.grid), (self.cut_names[name],), name))

    def halo_for(self, step: Step) -> Border | None:
        """Return the border that each part needs from its neighbours for a step, or None if it cannot work on parts.

        The parts are the cells of the grid that each image is cut into. The border is (top, left, bottom, right).
        """
        op = step.op
        input_part = self.input_part_shape(step)
        output_part = self.part_shape(step.output)
        if input_part is None or output_part is None:
            return None

        if isinstance(op, Conv):
            # Input 1 is the weight, whose shape gives the window's size.
            return window_halo(op.window(self.shapes[step.inputs[1]]), input_part, output_part)
        if isinstance(op, MaxPool):
            return window_halo(op.window, input_part, output_part)
        if isinstance(op, ConvTranspose):
            window = op.window(self.shapes[step.inputs[1]])
            windows_abut = (window.extent(0), window.extent(1)) == op.stride
            needs_no_neighbours = windows_abut and not any(op.padding + op.output_padding)
        else:
            # Each output pixel of these ops depends on one position of the input. Concat(0) joins along the channels.
            needs_no_neighbours = isinstance(
                op, Activation | Arithmetic | BatchNorm | Upsample | Detach
            ) or op == Concat(0)
        return NO_BORDER if needs_no_neighbours else None

    def input_part_shape(self, step: Step) -> Shape | None:
        """Return the shape of one part of a step's first cut input, or None if its inputs are not available in parts.

        A cut tensor holds each image as a grid of parts. Apart from weights, every input must be cut, or be one of
        the `sources`, which can be cut on demand. Arithmetic may also take a constant that is the same for all
        pixels, such as one number per channel.
        """
        cut_inputs = []
        for position, name in enumerate(step.reads):
            # `reads` is the op's inputs and then any residual, a tensor that is added to its result. `stored` lists the
            # positions of weights. In a layer without a bias, the residual has the bias's position.
            is_weight = position in step.op.stored and name != step.residual
            if is_weight:
                continue
            if name in self.cut_names or (name in self.sources and self.part_shape(name)):
                cut_inputs.append(name)
                continue
            is_same_for_all_pixels = all(size == 1 for size in self.shapes[name][-2:])
            if not (isinstance(step.op, Arithmetic) and is_same_for_all_pixels and name in self.stored):
                return None
        return self.part_shape(cut_inputs[0]) if cut_inputs else None


def without_padding(op: Op) -> Op:
    """Return a convolution or max pooling with its padding removed, since the halo replaces that; or any op as is.

    The halo is the border that is added beforehand to each part of an image that has been cut into a grid.
    """
    if isinstance(op, Conv):
        return replace(op, padding=NO_BORDER)
    if isinstance(op, MaxPool):
        return replace(op, padding=NO_BORDER, ceil_mode=False)
    return op


def window_halo(window: Window, input_part: Shape, output_part: Shape) -> Border | None:
    """Return the border that a sliding window needs around each part, or None if it cannot slide over parts.

    The parts are the cells of the grid that an image is cut into. Each must start at a multiple of the stride, and need
    pixels from its nearest neighbours only. The shapes are (channels, height, width) of one part, and the border is
    (top, left, bottom, right).
    """
    top, left = window.padding[:2]
    # `extent` is the pixels that the window spans along an axis, including its dilation. A part's last window starts
    # stride + top pixels before the part's end, so the rest of it reaches into the next part.
    bottom = max(0, window.extent(0) - window.stride[0] - top)
    right = max(0, window.extent(1) - window.stride[1] - left)
    halo = (top, left, bottom, right)

    _, height, width = input_part
    _, out_height, out_width = output_part
    if height != out_height * window.stride[0] or width != out_width * window.stride[1]:
        return None
    if max(top, bottom) > height or max(left, right) > width:
        return None
    window_on_part = replace(window, padding=halo, ceil_mode=False)
    return halo if window_on_part.output(input_part) == (out_height, out_width) else None
