"""Ops that rescale by a statistic, which is taken either over the batch or along one axis of each sample."""

import math
from typing import ClassVar

import numpy as np

from tipe.graph import Shape
from tipe.ops.base import Backward, Op, need, need_axis
from tipe.ops.linear import WEIGHT_ROLES
from tipe.ops.tape import Buffer, Tape, Value, Weight
from tipe.support import memory
from tipe.support.native import Pace

MODES = ("auto", "running", "batch")


class BatchNorm(Op):
    """An op for batch normalisation. Its inputs are x (channels first), scale, shift, running mean and variance.

    `mode` says which statistics normalise. With "auto" they are the batch's if the running ones are being trained, and
    those then move towards the batch's. With "running" or "batch" they are always those, and nothing is updated.
    """

    arity: ClassVar = range(5, 6)
    stored: ClassVar = {1: WEIGHT_ROLES, 2: WEIGHT_ROLES, 3: ("statistic",), 4: ("statistic",)}

    epsilon: float = 1e-5
    momentum: float = 0.1
    mode: str = "auto"

    @property
    def mixes_samples(self) -> bool:
        """Return whether the op takes the batch's statistics even outside training."""
        return self.mode == "batch"

    @property
    def statistics_kept_up(self) -> tuple[int, ...]:
        """Return the input positions of the running mean and variance, if training updates them."""
        return (3, 4) if self.mode == "auto" else ()

    def shape(self, x: Shape, *per_channel: Shape) -> Shape:
        """Check the settings, and that the other inputs have one value per channel. Return the input's shape.

        `x` has its channels first. `per_channel` are the shapes of the scale, shift, running mean and running variance.
        """
        need(x and all(shape == x[:1] for shape in per_channel), f"tensors of shapes {per_channel} do not fit {x}")
        need(self.epsilon >= 0 and 0 <= self.momentum <= 1, "epsilon must not be negative, and momentum be in [0, 1]")
        need(self.mode in MODES, f"mode must be one of {MODES}, not {self.mode!r}")
        return x

    def absorbs(self, y: Value) -> bool:
        """Return True, because the kernel can add any residual and apply any activation, in training too.

        The engine asks this before it fuses those following steps into the op that writes `y`.
        """
        return True

    def record(
        self, tape: Tape, y: Value, x: Value, scale: Weight, shift: Weight, mean: Weight, variance: Weight
    ) -> Backward:
        """Record the normalisation and the update of the running statistics, and return the backward pass's recorder.

        The forward pass has three steps: sum each plane (only for the batch's statistics), work out each channel's
        coefficients, and apply them together with any fused residual and activation.

        A tensor `learns` if training changes it. `y.epilogue` is the kernel's arguments for the fused residual
        (`y.residual`) and activation (`y.function`). Shapes leave out the batch axis. A plane is one channel of a
        bundle, the samples that share a SIMD vector.
        """
        channels = x.shape[0]
        pixels = math.prod(x.shape[1:])
        is_trained = self.mode == "auto" and mean.learns and variance.learns
        # One value has no variance, so a batch of one sample with one pixel uses the running statistics instead.
        uses_batch_statistics = (is_trained or self.mode == "batch") and tape.samples * pixels > 1
        used_mean, used_variance = (
            self._record_running_average(tape, running, uses_batch_statistics) if is_trained else running.data
            for running in (mean, variance)
        )
        if uses_batch_statistics and not is_trained:
            used_mean = Buffer(channels)
            used_variance = Buffer(channels)

        common = {
            "x": x.data,
            "state": Buffer(tape.kernels.channel_floats * channels),  # each channel's coefficients, for both passes
            "samples": tape.samples,
            "channels": channels,
            "size": pixels,
        }
        by_channel = tape.by_plane(x.shape)  # lets the engine run the calls a few channels at a time
        sums_floats = tape.kernels.sums_floats * tape.bundles * channels  # the size of all the planes' sums
        sums = None
        if uses_batch_statistics:
            sums = Buffer(sums_floats)
            tape.call("BatchNormSums", by_channel, sums=sums, **common)
        # Given sums, this kernel writes the mean and the variance. Otherwise it reads them.
        tape.call(
            "BatchNormChannels",
            by_channel,
            sums=sums,
            epsilon=self.epsilon,
            scale=scale.data,
            shift=shift.data,
            mean=used_mean,
            variance=used_variance,
            **common,
        )
        y.data.over = x.data  # in place, if nothing reads x later
        tape.call("BatchNorm", by_channel, y=y.data, **y.epilogue, **common)

        def backward(dy: Buffer) -> None:
            """Record the gradients of the residual, the scale, the shift and x, as far as they are needed."""
            # The same three steps: sum each plane, get each channel's gradients (slopes), and write dx.
            gradient_sums = Buffer(sums_floats)
            dscale = tape.weight_gradient(scale)
            dshift = tape.weight_gradient(shift)
            # With a fused activation, the kernel that sums also writes dz, the gradient of the activation's input.
            dz = tape.buffer(y.size, over=dy) if y.function else None
            epilogue = y.epilogue if y.function else {}
            tape.call("BatchNormSlopeSums", by_channel, sums=gradient_sums, dy=dy, dz=dz, **epilogue, **common)
            dy = dz or dy
            if y.residual and y.residual.learns:
                y.residual.gradients.append(dy)
            tape.call(
                "BatchNormSlopes",
                by_channel,
                sums=gradient_sums,
                dscale=dscale,
                dshift=dshift,
                on_batch=uses_batch_statistics,
                **common,
            )
            if x.learns:
                tape.call("BatchNormBackward", by_channel, dy=dy, dx=tape.gradient(x, over=dy), **common)

        return backward

    def _record_running_average(self, tape: Tape, running: Weight, uses_batch_statistics: bool) -> np.ndarray:
        """Record the update that moves a `running` statistic towards the batch's, and return the array for the batch's.

        That array is the statistic's place in the gradient buffer, so that one all-reduce shares both between
        processes. A layer that is used again gets another array, and the updates then follow one another, as in
        PyTorch. They run only once the training step is known not to have diverged.
        """
        assert isinstance(running.gradient, np.ndarray)
        batch = memory.zeros(len(running.gradient)) if running.gradient_is_written else running.gradient
        running.gradient_is_written = True
        tape.batch_statistics.append((tape.label[0], batch))
        if not uses_batch_statistics:
            # A sum of one part is a copy. The running value stands in for the batch's, so the update changes nothing.
            tape.call("AddShares", parts=running.data, total=batch, shares=1, size=running.size, add=False)
        pace = Pace()
        pace.rate = self.momentum
        tape.call_on_update("RunningAverage", w=running.data, g=batch, pace=pace)
        return batch

    def fold(self, tape: Tape, statistics: list[Weight], weight: Weight, bias: Weight | None = None) -> list[Weight]:
        """Record the folding of this frozen BatchNorm into the convolution or dense layer before it.

        Args:
            tape: The tape, on which this becomes a setup call: one that runs once, and not for every batch.
            statistics: This op's scale, shift, running mean and running variance.
            weight: The earlier layer's weight.
            bias: The earlier layer's bias, if it has one.

        Returns:
            The weight and the bias with which the earlier layer does the work of both.
        """
        scale, shift, mean, variance = statistics
        channels = weight.shape[0]
        folded_weight = Weight(weight.shape, Buffer(weight.size))
        folded_bias = Weight((channels,), Buffer(channels))
        tape.call_on_weights(
            "FoldBatchNorm",
            every_batch=False,
            w=weight.data,
            bias=bias.data if bias else None,
            scale=scale.data,
            shift=shift.data,
            mean=mean.data,
            variance=variance.data,
            epsilon=self.epsilon,
            folded_w=folded_weight.data,
            folded_bias=folded_bias.data,
            rows=channels,
            depth=math.prod(weight.shape[1:]),
        )
        return [folded_weight, folded_bias]


class AlongAxis(Op, abstract=True):
    """An op that normalises each line of elements along one `axis` of a sample.

    A subclass runs the kernel of its own name, and its other fields are that kernel's arguments.
    """

    axis: int = 0

    def shape(self, x: Shape) -> Shape:
        """Check that the axis exists, and return the input's shape."""
        need_axis(self.axis, x)
        return x

    def record(self, tape: Tape, y: Value, x: Value) -> Backward:
        """Record the normalisation of `x` into `y`, and return the function that records the backward pass.

        The kernel has the subclass's name (`self.kind`), such as "Softmax", and takes its other fields as arguments. A
        line is the elements along the axis that are normalised together. `x.shape` and `x.size` are those of one
        sample. Each element is a SIMD vector with a sample in each lane, and the batch is `tape.bundles` such groups of
        samples.
        """
        settings = {name: value for name, value in vars(self).items() if name != "axis"}
        length = x.shape[self.axis]
        common = {
            **settings,
            "x": x.data,
            "y": y.data,
            "lines": tape.bundles * x.size // length,
            "length": length,
            "step": math.prod(x.shape[self.axis + 1 :]),  # between neighbours along the axis
        }
        tape.call(self.kind, **common)

        def backward(dy: Buffer) -> None:
            """Record the gradient of x. The same kernel computes it, when it is given the output's gradient `dy`."""
            tape.call(self.kind, dy=dy, dx=tape.gradient(x), **common)

        return backward


class Softmax(AlongAxis):
    """An op that divides `exp(x)` by its sum along the axis."""


class LogSoftmax(AlongAxis):
    """An op that computes the logarithm of the softmax along the axis."""


class L2Normalize(AlongAxis):
    """An op that divides x by its Euclidean norm along the axis, or by `epsilon` if that is larger."""

    epsilon: float = 1e-12


class Standardize(AlongAxis):
    """An op that gives x a mean of 0 and a variance of 1 along the axis.

    LayerNorm, GroupNorm and InstanceNorm are built on it.
    """

    epsilon: float = 1e-5

    def shape(self, x: Shape) -> Shape:
        """Check `epsilon` and the axis, and return the input's shape."""
        need(self.epsilon >= 0, "epsilon must not be negative")
        return super().shape(x)


class LocalResponseNorm(AlongAxis):
    """An op that computes `x / (bias + alpha * mean(x**2)) ** beta`, over `size` neighbours along the axis."""

    size: int = 5
    alpha: float = 1e-4
    beta: float = 0.75
    bias: float = 1.0

    def shape(self, x: Shape) -> Shape:
        """Check the axis and `size`, the number of neighbours that are averaged, and return the input's shape."""
        need(self.size >= 1, f"size must be at least 1, not {self.size}")
        return super().shape(x)
