"""A few large pictures would leave most lanes idle, so they are cut into parts that fill them.

The parts go through the network as if they were samples, and take their neighbours' edges before each window.
They are joined again where a layer needs a whole picture, or its sides no longer divide.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from tipe.engine.fusion import Step
from tipe.graph import Shape
from tipe.ops.activation import Activation
from tipe.ops.arithmetic import Arithmetic
from tipe.ops.base import Pair
from tipe.ops.lanes import Cut, Join, Surround
from tipe.ops.linear import Conv, ConvTranspose
from tipe.ops.movement import Concat, Upsample
from tipe.ops.normalization import BatchNorm
from tipe.ops.pooling import MaxPool
from tipe.ops.window import Window
from tipe.support.records import LARGEST_FLOAT

SMALLEST_PART = 24  # pixels of a side, in the input: smaller parts would be mostly edges


def grid_for(plane: Shape, room: int) -> Pair:
    """Halves the longer side for as long as there are lanes for that."""
    grid = [1, 1]
    while 2 * grid[0] * grid[1] <= room:
        axes = [i for i in (0, 1) if plane[i] % (2 * grid[i]) == 0 and plane[i] >= 2 * grid[i] * SMALLEST_PART]
        if not axes:
            break
        grid[max(axes, key=lambda i: plane[i] // grid[i])] *= 2
    return grid[0], grid[1]


class Cutter:
    """`parted` has the name that each tensor has in parts, if it exists in that form."""

    def __init__(self, shapes: dict[str, Shape], grid: Pair, inputs: Collection[str]) -> None:
        self.shapes, self.grid, self.inputs = dict(shapes), grid, inputs
        self.steps: list[Step] = []
        self.parted: dict[str, str] = {}
        self.joined = set(inputs)
        self.made: set[str] = set()  # from whole pictures, by steps that cannot work on parts
        self.parts: dict[str, int] = {}

    def part_shape(self, name: str) -> Shape | None:
        shape = self.shapes[name]
        divides = len(shape) == 3 and not (shape[1] % self.grid[0] or shape[2] % self.grid[1])
        return (shape[0], shape[1] // self.grid[0], shape[2] // self.grid[1]) if divides else None

    def add(self, step: Step, shape: Shape | None) -> str:
        """A step whose output is in parts. No name in a graph can have the one that it gets."""
        assert shape
        name = f"\0{len(self.steps)}"
        self.steps.append(replace(step, output=name))
        self.shapes[name], self.parts[name] = shape, self.grid[0] * self.grid[1]
        return name

    def in_parts(self, name: str, reader: Step) -> str:
        if name in self.inputs and name not in self.parted:
            self.parted[name] = self.add(Step(reader.name, 0, Cut(self.grid), (name,), ""), self.part_shape(name))
        return self.parted.get(name, name)

    def make_whole(self, name: str, layer: str) -> None:
        if name in self.parted and name not in self.joined:
            self.joined.add(name)
            self.steps.append(Step(layer, 0, Join(self.grid), (self.parted[name],), name))

    def padding(self, step: Step) -> tuple[int, ...] | None:
        """What a part needs around it, if the step can work on parts."""
        op, y = step.op, self.part_shape(step.output)
        moving = [name for i, name in enumerate(step.reads) if i not in op.stored or name == step.residual]
        pictures = [name for name in moving if name in self.parted or (name in self.inputs and self.part_shape(name))]
        is_uniform = isinstance(op, Arithmetic) and all(
            set(self.shapes[n][-2:]) <= {1} and n not in self.made for n in moving if n not in pictures
        )
        if not (y and pictures and (len(pictures) == len(moving) or is_uniform)):
            return None
        x: Any = self.part_shape(pictures[0])
        if isinstance(op, Conv | MaxPool):
            window = op.window(self.shapes[step.inputs[1]]) if isinstance(op, Conv) else op.window
            return around(window, x, y)
        if isinstance(op, ConvTranspose):
            window = op.window(self.shapes[step.inputs[1]])
            fits = (window.extent(0), window.extent(1)) == op.stride and not any(op.padding + op.output_padding)
        else:
            fits = isinstance(op, Activation | Arithmetic | BatchNorm | Upsample) or op == Concat(0)
        return (0, 0, 0, 0) if fits else None

    def take(self, step: Step) -> None:
        if (padding := self.padding(step)) is None:
            for name in step.reads:
                self.make_whole(name, step.name)
            self.steps.append(step)
            self.made.add(step.output)
            return
        op: Any = step.op
        inputs = [self.in_parts(name, step) for name in step.inputs]
        if any(padding):
            channels, height, width = self.shapes[inputs[0]]
            surround = Surround(self.grid, (padding[0], padding[1]), 0 if isinstance(op, Conv) else -LARGEST_FLOAT)
            shape = (channels, height + padding[0] + padding[2], width + padding[1] + padding[3])
            inputs[0] = self.add(Step(step.name, 0, surround, (inputs[0],), ""), shape)
        op = replace(op, padding=(0, 0, 0, 0)) if isinstance(op, Conv | MaxPool) else op
        op = replace(op, ceil_mode=False) if isinstance(op, MaxPool) else op
        residual = step.residual and self.in_parts(step.residual, step)
        self.parted[step.output] = self.add(
            replace(step, op=op, inputs=tuple(inputs), residual=residual), self.part_shape(step.output)
        )


def around(window: Window, x: Shape, y: Shape) -> tuple[int, ...] | None:
    """Each part must start at a whole stride, and need no more than its nearest neighbours."""
    ends = [max(0, window.extent(i) - window.stride[i] - window.padding[i]) for i in (0, 1)]
    fits = all(x[1 + i] == y[1 + i] * window.stride[i] and max(window.padding[i], ends[i]) <= x[1 + i] for i in (0, 1))
    padding = (*window.padding[:2], *ends)
    return padding if fits and replace(window, padding=padding, ceil_mode=False).output(x) == y[1:] else None  # type: ignore[arg-type]


def cut_up(
    steps: list[Step], shapes: dict[str, Shape], inputs: list[str], outputs: Collection[str], room: int
) -> tuple[list[Step], dict[str, Shape], dict[str, int]]:
    """The new steps and shapes, and the number of parts of each tensor that has them. Each sample has `room` lanes."""
    is_image = len(inputs) == 1 and len(shapes[inputs[0]]) == 3
    if not is_image or (grid := grid_for(shapes[inputs[0]][1:], room)) == (1, 1):
        return steps, shapes, {}
    cutter = Cutter(shapes, grid, inputs)
    for step in steps:
        cutter.take(step)
    for name in outputs:
        cutter.make_whole(name, "output")
    return cutter.steps, cutter.shapes, cutter.parts
