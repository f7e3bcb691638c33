"""Walks a graph forward, then backward, and has each op put its calls on a tape."""

import functools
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
    """`gradients` maps each tensor that training changes to its stretch of the flat gradient buffer."""

    def __init__(
        self,
        tape: Tape,
        graph: Graph,
        shapes: dict[str, Shape],
        gradients: Mapping[str, np.ndarray],
        inputs: Mapping[str, Value],
    ) -> None:
        self.tape, self.graph, self.shapes, self.gradients = tape, graph, shapes, gradients
        self.values = dict(inputs)
        self.weights = {
            name: Weight(tensor.shape, graph.padded(name), gradients.get(name))
            for name, tensor in graph.tensors.items()
        }
        self.flops: dict[tuple[str, str], int] = {}  # for one sample, by (layer, pass)
        self.parts: dict[str, int] = {}  # of each picture, in the tensors that are cut up
        self._trail: list[tuple[str, Value, Backward]] = []

    def forward(self, outputs: Collection[str], watched: str | None = None) -> list[Value]:
        """The backward pass will stop at a `watched` output, and leave its gradient there."""
        tape, samples = self.tape, self.tape.samples
        steps = fuse(
            self.graph, self.shapes, FOR_ENGINE, outputs, self.gradients if tape.training else None, list(self.values)
        )
        room = 1 if watched else tape.lanes // samples
        steps, self.shapes, self.parts = cut_up(steps, self.shapes, list(self.values), outputs, room)
        for step in steps:
            tape.label, tape.stream = (step.name, "forward"), step.number
            tape.samples = samples * self.parts.get(step.output, 1)
            y = self._step(step)
            self.values[step.output] = Value(y.shape, y.data, learns=True) if step.output == watched else y
        tape.samples = samples
        return [self.values[name] for name in outputs]

    def _step(self, step: Step) -> Value:
        inputs: list[Value | Weight] = [
            self.weights[name] if position in step.op.stored else self._value(name, step.name)
            for position, name in enumerate(step.inputs)
        ]
        if step.norm:
            assert isinstance(step.norm.op, BatchNorm)
            statistics = [self.weights[name] for name in step.norm.inputs[1:]]
            inputs[1:] = step.norm.op.fold(self.tape, statistics, *(self.weights[name] for name in step.inputs[1:]))
        shape, residual = self.shapes[step.output], self._value(step.residual, step.name) if step.residual else None
        if flops := step.op.flops(shape, *(x.shape for x in inputs)) * self.parts.get(step.output, 1):
            self.flops[step.name, "forward"] = flops
            self.flops[step.name, "backward"] = flops * sum(x.learns for x in inputs[:2])
        return self._record(step.name, step.op, shape, inputs, residual, step.activation)

    def _record(
        self,
        name: str,
        op: Op,
        shape: Shape,
        inputs: Sequence[Value | Weight],
        residual: Value | None = None,
        activation: Activation | None = None,
    ) -> Value:
        learns = any(x.learns for x in filter(None, [*inputs, residual]))
        function = activation.function() if activation else None
        y = Value(shape, self.tape.buffer(math.prod(shape)), learns, residual=residual, function=function)
        if (residual or activation) and not op.absorbs(y):
            y = self._record(name, op, shape, inputs)
            if residual:
                return self._record(name, Add(), shape, [y, residual], None, activation)
            return self._record(name, activation, shape, [y]) if activation else y
        self._trail.append((name, y, op.record(self.tape, y, *inputs)))
        return y

    def _value(self, name: str, layer: str) -> Value:
        """An activation, or a stored tensor as one that is the same in every sample."""
        if name not in self.values:
            tape, weight = self.tape, self.weights[name]
            y = self.values[name] = Value(weight.shape, tape.buffer(weight.size), weight.learns)
            by = tape.by_pixel(y.shape)
            tape.call("Spread", by, w=weight.data, y=y.data, bundles=tape.bundles, size=y.size)

            def backward(dy: Buffer) -> None:
                db = tape.weight_gradient(weight, shares=tape.bundles)
                tape.call("BiasGradient", by, dy=dy, db=db, planes=tape.bundles * y.size, size=1)

            self._trail.append((layer, y, backward))
        return self.values[name]

    def backward(self) -> None:
        """Carry the gradients that the outputs have been given down to the lowest layer that learns."""
        for name, y, backward in reversed(self._trail):
            if y.learns and y.gradients:
                self.tape.label = (name, "backward")
                backward(self.gradient(y))
                if not self.tape.calls[-1].channels:  # it would break a chain
                    self.tape.add_shares()
        self.tape.add_shares()

    def gradient(self, y: Value) -> Buffer:
        """The sum of what its readers have given it."""
        return functools.reduce(functools.partial(self._add, y.shape), y.gradients)

    def _add(self, shape: Shape, a: Buffer, b: Buffer) -> Buffer:
        total = Value(shape, self.tape.buffer(math.prod(shape)))
        Add().record(self.tape, total, Value(shape, a), Value(shape, b))
        return total.data
