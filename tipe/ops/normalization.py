"""Ops that rescale by a statistic: of the batch, or along one axis of each sample."""

import math
from typing import Any, ClassVar

from tipe.errors import ShapeError
from tipe.graph import Shape
from tipe.ops.base import Backward, Op, need, need_axis
from tipe.ops.linear import LEARNED
from tipe.ops.tape import Buffer, Tape, Value, Weight


class BatchNorm(Op):
    """Inputs: x with its channels first, scale, shift, running mean and running variance.

    A running statistic's `gradient` is where the batch's goes, so the same all-reduce shares both.
    Where there is none, as in a frozen layer, the running statistics are used and left alone.
    """

    arity: ClassVar = range(5, 6)
    stored: ClassVar = {1: LEARNED, 2: LEARNED, 3: ("statistic",), 4: ("statistic",)}

    epsilon: float = 1e-5
    momentum: float = 0.1

    def shape(self, x: Shape, *per_channel: Shape) -> Shape:
        need(x and all(shape == x[:1] for shape in per_channel), f"tensors of shapes {per_channel} do not fit {x}")
        need(self.epsilon >= 0 and 0 <= self.momentum <= 1, "epsilon must not be negative, and momentum be in [0, 1]")
        return x

    def absorbs(self, y: Value) -> bool:
        return True

    def record(
        self, tape: Tape, y: Value, x: Value, scale: Weight, shift: Weight, mean: Weight, variance: Weight
    ) -> Backward:
        channels, size = x.shape[0], math.prod(x.shape[1:])
        # One value has no variance. A last batch of a single vector is treated as prediction would treat it.
        on_batch = mean.learns and variance.learns and tape.samples * size > 1
        common = {
            "x": x.data,
            "state": Buffer(tape.kernels.channel_floats * channels),
            "samples": tape.samples,
            "channels": channels,
            "size": size,
        }
        by = tape.by_plane(x.shape)
        sums_floats, found = tape.kernels.sums_floats * tape.bundles * channels, {}
        for name, statistic in [("mean", mean), ("variance", variance)]:
            found[name] = statistic.gradient if on_batch else statistic.data
            if statistic.learns:
                if statistic.written:
                    raise ShapeError("two BatchNorm layers that share running statistics cannot be trained")
                if not on_batch:
                    tape.call(
                        "AddShares", parts=statistic.data, total=statistic.gradient, shares=1, size=channels, add=False
                    )
                tape.call_on_update("RunningAverage", momentum=self.momentum, w=statistic.data, g=statistic.gradient)
                statistic.written = True
        sums = Buffer(sums_floats) if on_batch else None
        if sums:
            tape.call("BatchNormSums", by, sums=sums, **common)
        weights = {"scale": scale.data, "shift": shift.data, **found}
        tape.call("BatchNormChannels", by, sums=sums, epsilon=self.epsilon, **weights, **common)
        y.data.over = x.data
        tape.call("BatchNorm", by, y=y.data, **y.epilogue, **common)

        def backward(dy: Buffer) -> None:
            sums = Buffer(sums_floats)
            dscale, dshift = tape.weight_gradient(scale), tape.weight_gradient(shift)
            dz = tape.buffer(y.size, over=dy) if y.function else None  # the gradient below the activation
            tape.call("BatchNormSlopeSums", by, sums=sums, dy=dy, dz=dz, **(y.epilogue if dz else {}), **common)
            dy = dz or dy
            if y.residual and y.residual.learns:
                y.residual.gradients.append(dy)
            tape.call("BatchNormSlopes", by, sums=sums, dscale=dscale, dshift=dshift, on_batch=on_batch, **common)
            if x.learns:
                tape.call("BatchNormBackward", by, dy=dy, dx=tape.gradient(x, over=dy), **common)

        return backward

    def fold(self, tape: Tape, statistics: list[Weight], weight: Weight, bias: Weight | None = None) -> list[Weight]:
        """The weight and bias with which the layer before this one does the work of both."""
        folded = [Weight(shape, Buffer(math.prod(shape))) for shape in (weight.shape, weight.shape[:1])]
        tape.call_on_weights(
            "FoldBatchNorm",
            learns=False,
            w=weight.data,
            bias=bias and bias.data,
            **{name: s.data for name, s in zip(("scale", "shift", "mean", "variance"), statistics, strict=True)},
            epsilon=self.epsilon,
            folded_w=folded[0].data,
            folded_bias=folded[1].data,
            rows=weight.shape[0],
            depth=math.prod(weight.shape[1:]),
        )
        return folded


class AlongAxis(Op, abstract=True):
    axis: int = 0

    def shape(self, x: Shape) -> Shape:
        need_axis(self.axis, x)
        return x

    def record(self, tape: Tape, y: Value, x: Value) -> Backward:
        common: dict[str, Any] = {name: value for name, value in vars(self).items() if name != "axis"}
        length, step = x.shape[self.axis], math.prod(x.shape[self.axis + 1 :])
        common.update(x=x.data, y=y.data, lines=tape.bundles * x.size // length, length=length, step=step)
        tape.call(self.kind, **common)
        return lambda dy: tape.call(self.kind, dy=dy, dx=tape.gradient(x), **common)


class Softmax(AlongAxis):
    """exp(x) over its sum along the axis."""


class LogSoftmax(AlongAxis):
    """The logarithm of the softmax."""


class L2Normalize(AlongAxis):
    """x over its length along the axis, or over epsilon if that is larger."""

    epsilon: float = 1e-12


class Standardize(AlongAxis):
    """To a mean of 0 and a variance of 1 along the axis: the heart of LayerNorm, GroupNorm and InstanceNorm."""

    epsilon: float = 1e-5

    def shape(self, x: Shape) -> Shape:
        need(self.epsilon >= 0, "epsilon must not be negative")
        return super().shape(x)


class LocalResponseNorm(AlongAxis):
    """x / (bias + alpha * the mean of x**2 over `size` neighbours along the axis) ** beta"""

    size: int = 5
    alpha: float = 1e-4
    beta: float = 0.75
    bias: float = 1.0

    def shape(self, x: Shape) -> Shape:
        need(self.size >= 1, f"size must be at least 1, not {self.size}")
        return super().shape(x)
