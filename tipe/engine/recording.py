"""Walks a graph forward and then backward, and has each op record its kernel calls on a tape. Nothing is run here."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from tipe.engine.cutting import cut_up
from tipe.engine.fusion import FOR_ENGINE, Step, fuse
from tipe.graph import Graph, Shape
from tipe.ops.activation import Activation
from tipe.ops.arithmetic import Add
from tipe.ops.base import Backward, Op
from tipe.ops.normalization import BatchNorm
from tipe.ops.tape import Buffer, Tape, Value, Weight


class Recording:
    """A recorder of one graph's forward and backward passes, which differentiates it in reverse mode.

    Args:
        tape: The tape that the kernel calls are added to.
        graph: The graph to record.
        shapes: The shape of every tensor, without the batch axis.
        gradients: The slice of the flat gradient buffer for each stored tensor that training changes.
        inputs: The activations that are given, by name.

    Attributes:
        values: The activations that have been given or recorded so far, by name.
        weights: The graph's stored tensors, by name.
        flops: The floating-point operations for one sample, by (layer, "forward" or "backward").
        part_counts: The number of parts per image, for each tensor that `cutting.cut_up` has cut.
    """

    def __init__(
        self,
        tape: Tape,
        graph: Graph,
        shapes: dict[str, Shape],
        gradients: Mapping[str, np.ndarray],
        inputs: Mapping[str, Value],
    ) -> None:
        """Start recording `graph` on a `tape`, a list of kernel calls to be run later. No call is added yet.

        `shapes` has each tensor's shape for one sample, and `inputs` the activations that are given. `gradients` has
        the array that receives the gradient of each weight that is trained. All three are keyed by name.
        """
        self.tape = tape
        self.graph = graph
        self.shapes = shapes
        self.gradients = gradients
        self.values = dict(inputs)
        # `padded` is a flat view of a weight's values, with their padding to whole cache lines.
        self.weights = {
            name: Weight(tensor.shape, graph.padded(name), gradients.get(name))
            for name, tensor in graph.tensors.items()
        }
        self.flops: dict[tuple[str, str], int] = {}
        self.part_counts: dict[str, int] = {}
        # For each op so far: its layer's name, its output, and the function that records its backward pass.
        self._recorded_ops: list[tuple[str, Value, Backward]] = []

    def forward(self, outputs: Collection[str], watched: str | None = None) -> list[Value]:
        """Record the forward pass that computes the named `outputs`, and return them.

        Recording adds kernel calls to the tape, to be run later. Neighbouring ops are first fused into steps. Each SIMD
        lane holds one sample, so a small batch would leave lanes idle. Its images are therefore cut into parts, which
        each take a lane.

        `watched` may name an output at which the backward pass is to stop and keep the gradient, as Grad-CAM needs.
        """
        tape = self.tape
        samples = tape.samples
        given = list(self.values)
        trained_names = self.gradients if tape.training else None
        steps = fuse(self.graph, self.shapes, FOR_ENGINE, outputs, trained_names, given)
        lanes_per_sample = 1 if watched else tape.lanes // samples  # 1 turns the cutting off
        steps, self.shapes, self.part_counts = cut_up(
            steps, self.shapes, given, self.weights, outputs, lanes_per_sample
        )

        for step in steps:
            tape.label = (step.name, "forward")  # the profiler reports the step's calls under this
            tape.stream = step.number  # gives each node, such as a dropout, random numbers of its own
            tape.samples = samples * self.part_counts.get(step.output, 1)  # each part of an image counts as a sample
            y = self._record_step(step)
            if step.output == watched:
                y = Value(y.shape, y.data, learns=True)  # a new leaf, like detach().requires_grad_() in PyTorch
            self.values[step.output] = y
        tape.samples = samples
        return [self.values[name] for name in outputs]

    def _record_step(self, step: Step) -> Value:
        """Record one fused step, with any BatchNorm folded into its weights; count its FLOPs; and return its output.

        A step is an op with the residual and activation that are fused into it. Recording adds its kernel calls to the
        tape, to be run later.
        """
        inputs: list[Value | Weight] = []
        for position, name in enumerate(step.inputs):
            if position in step.op.stored:  # the positions of the op's weights
                inputs.append(self.weights[name])
            elif position in step.op.without_gradient:
                x = self._activation(name, step.name)
                inputs.append(Value(x.shape, x.data))
            else:
                inputs.append(self._activation(name, step.name))
        if step.norm:
            assert isinstance(step.norm.op, BatchNorm)
            # In both steps the inputs after the first are weights. `fold` returns the layer's new weight and bias.
            norm_weights = [self.weights[name] for name in step.norm.inputs[1:]]
            layer_weights = [self.weights[name] for name in step.inputs[1:]]
            inputs[1:] = step.norm.op.fold(self.tape, norm_weights, *layer_weights)
        residual = self._activation(step.residual, step.name) if step.residual else None

        shape = self.shapes[step.output]
        # If each image is cut into parts, `shape` is that of one part, so multiply by their number.
        flops = step.op.flops(shape, *(x.shape for x in inputs)) * self.part_counts.get(step.output, 1)
        if flops:
            self.flops[step.name, "forward"] = flops
            # The gradient of each of a product's two operands costs as much as the product itself.
            # `learns` is like PyTorch's `requires_grad`.
            self.flops[step.name, "backward"] = flops * sum(x.learns for x in inputs[:2])
        return self._record_op(step.name, step.op, shape, inputs, residual, step.activation)

    def _record_op(
        self,
        layer: str,
        op: Op,
        shape: Shape,
        inputs: Sequence[Value | Weight],
        residual: Value | None = None,
        activation: Activation | None = None,
    ) -> Value:
        """Record activation(op(*inputs) + residual), and return the result, which has `shape`.

        If the op's kernel cannot apply the residual and the activation itself, they are recorded as separate ops.
        Recording adds kernel calls to the tape, to be run later. The op's backward pass is kept for `backward` to
        record, labelled with the name `layer`.
        """
        # `learns` is like PyTorch's `requires_grad`.
        needs_gradient = any(x.learns for x in inputs) or (residual is not None and residual.learns)
        function = activation.function() if activation else None
        # The op finds the residual and the activation on its output. `absorbs` says whether it can apply them.
        y = Value(shape, self.tape.buffer(math.prod(shape)), needs_gradient, residual=residual, function=function)
        if (residual or activation) and not op.absorbs(y):
            y = self._record_op(layer, op, shape, inputs)
            if residual:
                return self._record_op(layer, Add(), shape, [y, residual], activation=activation)
            assert activation
            return self._record_op(layer, activation, shape, [y])

        record_backward = op.record(self.tape, y, *inputs)
        self._recorded_ops.append((layer, y, record_backward))
        return y

    def _activation(self, name: str, layer: str) -> Value:
        """Return the activation of that name, which `layer` reads.

        If the name is a stored tensor's, such as a learned offset that is added to an image, its first use records a
        call that broadcasts the tensor to every sample.
        """
        if name in self.values:
            return self.values[name]

        tape = self.tape
        weight = self.weights[name]
        y = Value(weight.shape, tape.buffer(weight.size), weight.learns)
        channels = tape.by_pixel(y.shape)  # lets the engine run this call and the next a few channels at a time
        tape.call("Spread", channels, w=weight.data, y=y.data, bundles=tape.bundles, size=y.size)

        def record_backward(dy: Buffer) -> None:
            """Record the stored tensor's gradient, which is the sum of `dy` over the samples."""
            # Each bundle (the samples in one SIMD vector) writes a partial sum, or share. They are added up later.
            # The bias kernel sums each plane of `size` vectors, so a `size` of 1 gives a sum for each element.
            weight_gradient = tape.weight_gradient(weight, shares=tape.bundles)
            tape.call("BiasGradient", channels, dy=dy, db=weight_gradient, planes=tape.bundles * y.size, size=1)

        self.values[name] = y
        self._recorded_ops.append((layer, y, record_backward))
        return y

    def backward(self) -> None:
        """Record the backward pass, from the gradients that the outputs have down to the first trainable layer."""
        for layer, y, record_backward in reversed(self._recorded_ops):
            if y.learns and y.gradients:  # it requires a gradient, and a later op has given it one
                self.tape.label = (layer, "backward")
                record_backward(self.gradient(y))
                # Kernels write a weight's gradient as partial sums, and `add_shares` records their adding up.
                # A call has `channels` if it treats each channel separately. The engine runs consecutive such calls
                # a few channels at a time, to stay in the cache, so the adding must not come between them.
                if not self.tape.calls[-1].channels:
                    self.tape.add_shares()
        self.tape.add_shares()

    def gradient(self, y: Value) -> Buffer:
        """Record the sum of the gradients that an activation got from each of its readers, and return its buffer."""
        if not y.gradients:  # the loss does not depend on it
            zeros = self.tape.buffer(y.size)
            self.tape.call("Fill", y=zeros, images=self.tape.bundles, channels=1, size=y.size)
            return zeros
        total, *others = y.gradients
        for gradient in others:
            new_total = Value(y.shape, self.tape.buffer(y.size))
            # This adds a kernel call to the tape, which will compute new_total = total + gradient.
            Add().record(self.tape, new_total, Value(y.shape, total), Value(y.shape, gradient))
            total = new_total.data
        return total
