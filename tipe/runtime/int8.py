"""The lowering of quantised graphs. A layer that takes a Quantize's bytes, and has rounded weights, sums in integers.

All that lies between two such layers is floats. A layer does what it can of that before it stores its result.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tipe.engine import fusion
from tipe.engine.fusion import Merge, Rounding, Step, Sweep
from tipe.graph import Graph, Shape, levels
from tipe.ops.activation import Quantize
from tipe.ops.arithmetic import Mul
from tipe.ops.linear import Conv, Linear
from tipe.ops.movement import Reshape
from tipe.ops.pooling import MaxPool
from tipe.runtime import packing
from tipe.runtime.calls import PLAIN, Operand, channels_last, in_storage_order
from tipe.runtime.lowering import Lowering, Packed, conv_cuts, epilogue, is_depthwise

SETTLED = (None, "HARD_SWISH", "SILU", "GELU")  # the functions that an integer layer applies itself
LONG_ROW = 64  # elements, to which a few channels' gains are repeated


class Int8Lowering(Lowering):
    def __init__(self, graph: Graph, shapes: dict[str, Shape], images: int = 1, packed: Packed | None = None) -> None:
        super().__init__(graph, shapes, images, packed)
        self.zeros = levels.integer_layers(graph)
        first, rest = fusion.FIRST, self.rules[len(fusion.FIRST) :]
        self.rules = [*first, self.quantize_takes_gains, self.layer_takes_a_rounding, *rest, self.quantize_is_absorbed]
        self.methods = {Quantize: self.quantize} | {kind: self.either(method) for kind, method in self.methods.items()}

    def is_integer(self, step: Step) -> bool:
        return isinstance(step.op, Linear) and step.name in self.zeros and not step.norm

    def has_factors(self, step: Step) -> bool:
        """Whether it multiplies by a stored number for each channel."""
        x, factors = (self.shapes[name] for name in (step.inputs[0], step.inputs[-1]))
        is_stored = isinstance(step.op, Mul) and step.inputs[1] in self.graph.tensors
        return is_stored and factors in (x[-1:], (*x[-3:-2], 1, 1)) and x == self.shapes[step.output]

    def fits(self, layer: Step | None, factors: str | None) -> bool:
        """Whether it is an integer layer, and they are its outputs'."""
        rank = 3 if layer and isinstance(layer.op, Conv) else 1
        return bool(layer and self.is_integer(layer) and (not factors or len(self.shapes[factors]) == rank))

    def quantize_takes_gains(self, sweep: Sweep, step: Step) -> Merge:
        if isinstance(step.op, Quantize) and (gain := sweep.open_end(step.inputs[0], Mul)) and self.has_factors(gain):
            return gain, replace(step, inputs=gain.inputs[:1], quantize=Rounding(step.op.zero, gain.inputs[1]))
        return None

    def layer_takes_a_rounding(self, sweep: Sweep, step: Step) -> Merge:
        rounding = self.has_factors(step) and sweep.open_end(step.inputs[0], Quantize)
        layer = rounding and not rounding.quantize and sweep.open_end(rounding.inputs[0], Linear)
        if not (rounding and layer and self.fits(layer, step.inputs[1]) and not layer.rounding):
            return None
        del sweep.done[rounding.output]
        return layer, replace(layer, output=step.output, rounding=Rounding(vars(rounding.op)["zero"], step.inputs[1]))

    def quantize_is_absorbed(self, sweep: Sweep, step: Step) -> Merge:
        """By an integer layer. Or it takes in the product with a gate for each channel."""
        maker = sweep.done.get(step.inputs[0])
        if not (isinstance(step.op, Quantize) and maker and sweep.readers[maker.output] == 1):
            return None
        own = step.quantize or Rounding(step.op.zero)
        if self.fits(maker, own.factors) and not maker.quantize:
            return maker, replace(maker, output=step.output, quantize=own)
        shape, shapes = self.shapes[step.output], [self.shapes[name] for name in maker.inputs]
        is_gate = isinstance(maker.op, Mul) and not maker.activation and shapes == [shape, (*shape[:1], 1, 1)]
        is_gate = is_gate and len(shape) == 3 and (not own.factors or self.shapes[own.factors] == shapes[1])
        return (maker, replace(step, inputs=maker.inputs)) if is_gate else None

    def either(self, in_floats: Callable[..., Operand]) -> Callable[..., Operand]:
        def method(step: Step, *operands: Operand) -> Operand:
            if self.is_integer(step):
                return self.linear_int8(step, *operands)
            if isinstance(step.op, MaxPool) and operands[0].zero is not None and not step.activation:
                return self.pool_int8(step, step.op, *operands)
            if step.residual:
                self.values[step.residual] = self.as_floats(self.value(step.residual))
            return in_floats(step, *(operands if isinstance(step.op, Reshape) else map(self.as_floats, operands)))

        return method

    def as_floats(self, x: Operand) -> Operand:
        if x.zero is None:
            return x
        return self.call("dequantize", self.tensor(x.shape, x.layout), x, items=self.images * x.size, x_zero=x.zero)

    def gather(self, x: Operand, index: np.ndarray, layout: tuple[int, int], fill: float = 0) -> Operand:
        y = super().gather(self.as_floats(x), index, layout, fill)
        return y if x.zero is None else self.as_bytes(y, Rounding(x.zero))

    def quantize(self, step: Step, x: Operand, gate: Operand | None = None) -> Operand:
        gate = gate and self.laid_out(self.as_floats(gate), PLAIN)
        return self.as_bytes(self.as_floats(x), step.quantize or Rounding(vars(step.op)["zero"]), gate)

    def as_bytes(self, x: Operand, how: Rounding, gate: Operand | None = None) -> Operand:
        gains = self.graph.array(how.factors) if how.factors else None
        if gate or (gains is not None and gains.ndim == 3):
            x, length = self.as_picture(x), x.shape[-3]
            length *= x.shape[-1] if length < LONG_ROW and not gate else 1
        elif gains is not None and len(x.shape) == 1:
            x, length, gains = self.laid_out(x, x.layout), x.size, in_storage_order(gains, x.layout)
        else:
            x, length = self.laid_out(x, x.layout if gains is None else PLAIN), math.prod(x.shape[-1:])
        rows: dict[str, Any] = {"length": length, "rows": x.size // length, "items": self.images * x.size // length}
        rows |= {} if gains is None else {"gains": packing.with_room(np.resize(gains, length))}
        return self.call("quantize", self.tensor(x.shape, x.layout, how.zero), x, gate, work=8, y_zero=how.zero, **rows)

    def linear_int8(self, step: Step, x: Operand) -> Operand:
        if epilogue(step).get("function") not in SETTLED:
            y = self.linear_int8(replace(step, activation=None, quantize=None), x)
            y = self.activation(replace(step, op=step.activation), y)  # type: ignore[arg-type]
            return self.as_bytes(y, step.quantize) if step.quantize else y
        zero, shape = self.zeros[step.name], self.shapes[step.output]
        x, weights, sizes = self.linear_parts(step, x if x.zero is not None else self.as_bytes(x, Rounding(zero)))
        x, sizes = self.padded(x, sizes)
        layout = channels_last(shape) if isinstance(step.op, Conv) else PLAIN
        y, last = self.tensor(shape, layout, step.quantize.zero if step.quantize else None), epilogue(step)
        residual = self.laid_out(self.as_floats(self.value(step.residual)), layout) if step.residual else None
        if step.rounding:
            last |= {"step_zero": step.rounding.zero, "steps": self.factors(step.rounding)}
        if step.quantize:
            last |= {"y_zero": step.quantize.zero, "gives_bytes": 1}
            last |= {"gains": self.factors(step.quantize)} if step.quantize.factors else {}
        if is_depthwise(sizes):
            kernel, cuts = "depthwise_int8", {"items": sizes["images"] * sizes["out_height"], "work": 32}
        else:
            kernel, cuts = "conv_int8", conv_cuts(sizes, math.prod(self.shapes[step.inputs[1]]) > self.images * x.size)
        is_joined = sizes["groups"] == sizes["dilation_x"] == 1
        packed = self.weights(step, kernel, lambda: packing.for_int8(*weights(), zero, sizes["groups"], is_joined))
        return self.call(kernel, y, x, residual, **sizes, **cuts, **packed, **last)

    def factors(self, rounding: Rounding) -> np.ndarray:
        return packing.with_room(self.graph.array(str(rounding.factors)))

    def pool_int8(self, step: Step, op: MaxPool, x: Operand) -> Operand:
        shape = self.shapes[step.output]
        y, sizes = self.tensor(shape, channels_last(shape), x.zero), self.sizes(x.shape, shape, op.window)
        return self.call("pool_int8", y, self.as_picture(x), items=self.images * y.size // shape[-3], work=8, **sizes)
