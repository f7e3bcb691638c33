"""The lowering to integer arithmetic, for microcontrollers. An op without an integer kernel runs in floats."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tipe.engine import Engine
from tipe.engine.fusion import FOR_RUNTIME, Step, layer_takes_a_residual
from tipe.engine.plan import Job
from tipe.errors import DataError
from tipe.graph import Graph, Shape, needed_for
from tipe.ops import Builder, activation, arithmetic, linear, movement, pooling
from tipe.ops.window import Window
from tipe.runtime.calls import PLAIN, Operand, Steps, channels_last
from tipe.runtime.lowering import Lowering, epilogue, pooling_kind
from tipe.runtime.source import constant_for

Ranges = Mapping[str, tuple[float, float]]
SUM_BITS = 20  # of the weights with which two bytes of different scales are added
MOST_TERMS = 2**31 // (255 * 127) // 2  # in a sum of 32 bits, with as much again for the bias


def calibrated(engine: Engine, batches: Iterable[np.ndarray]) -> Ranges:
    """The lowest and highest value of every activation."""
    graph = engine.graph
    names = (*graph.inputs, *(node.outputs[0] for node in needed_for(graph.nodes, graph.outputs)))
    low, high = np.zeros(len(names)), np.zeros(len(names))
    for batch in batches:
        for _, plan in engine.sweep(Job(names), range(len(batch)), lambda rows, batch=batch: [batch[rows]]):  # type: ignore[misc]
            low = np.minimum(low, [output.min() for output in plan.outputs])
            high = np.maximum(high, [output.max() for output in plan.outputs])
    if not np.isfinite(high - low).all():
        raise DataError(f"{names[np.isfinite(high - low).argmin()]!r} is NaN or infinite on the calibration images")
    return {name: (float(a), float(b)) for name, a, b in zip(names, low, high, strict=True)}


class Int8Lowering(Lowering):
    """An activation has one scale, from `ranges`, and weights one for each output. `spared` nodes stay in floats."""

    rules = [rule for rule in FOR_RUNTIME if rule is not layer_takes_a_residual]  # noqa: RUF012

    def __init__(self, graph: Graph, shapes: dict[str, Shape], ranges: Ranges, spared: Iterable[str] = ()) -> None:
        super().__init__(graph, shapes)
        self.ranges, self.spared = ranges, set(spared)
        self.integer: dict[type, Callable[..., Operand]] = {
            linear.Linear: self.linear_int8,
            pooling.Pooling: self.pool_int8,
            movement.Mean: self.pool_int8,
            activation.Activation: lambda step, x: self.lookup(x, step.op, step.output),
            arithmetic.Arithmetic: self.arithmetic_int8,
        }
        self.methods = {kind: self.either(method) for kind, method in self.methods.items()}

    def either(self, in_floats: Callable[..., Operand]) -> Callable[..., Operand]:
        def method(step: Step, *operands: Operand) -> Operand:
            if isinstance(step.op, movement.Reshape):
                return in_floats(step, *operands)
            if self.is_integer(step, operands):
                return next(m for kind, m in self.integer.items() if isinstance(step.op, kind))(step, *operands)
            return in_floats(step, *map(self.as_floats, operands))

        return method

    def is_integer(self, step: Step, operands: tuple[Operand, ...]) -> bool:
        """Layers with weights always are. The others are if their input is, and it is stored as they need it."""
        op, x = step.op, operands[0]
        if isinstance(op, linear.Linear):
            return math.prod(self.shapes[step.inputs[1]][1:]) <= MOST_TERMS
        if step.name in self.spared or step.output in self.graph.outputs or not all(x.steps for x in operands):
            return False
        if isinstance(op, activation.Activation):
            return True
        is_picture = all(x.layout == channels_last(x.shape) for x in operands)
        if isinstance(op, arithmetic.Add | arithmetic.Mul):
            shapes = {x.shape for x in operands}
            per_channel = len(x.shape) == 3 and shapes <= {
                self.shapes[step.output],
                (self.shapes[step.output][0], 1, 1),
            }
            return is_picture and (len(shapes) == 1 or per_channel)
        is_global = isinstance(op, movement.Mean) and len(x.shape) == 3 and set(op.axes) == {1, 2}
        return is_picture and (is_global or isinstance(op, pooling.Pooling))

    def steps_of(self, name: str) -> Steps:
        low, high = self.ranges[name]
        scale = (high - low) / 255 or 1.0
        return Steps(scale, round(-128 - low / scale))

    def as_floats(self, x: Operand) -> Operand:
        if not x.steps:
            return x
        y = self.tensor(x.shape, x.layout)
        return self.call("dequantize", y, x, items=x.size, x_zero=x.steps.zero, p=x.steps.scale)

    def as_bytes(self, x: Operand, name: str) -> Operand:
        if x.steps:
            return x
        steps = (
            self.steps_of(name)
            if name in self.ranges
            else Steps(float(np.abs(self.graph.array(name)).max()) / 127 or 1, 0)
        )
        return self.call(
            "quantize", self.tensor(x.shape, x.layout, steps), x, items=x.size, p=1 / steps.scale, **bounds(steps)
        )

    def gather(self, x: Operand, index: np.ndarray, layout: tuple[int, int], fill: float = 0) -> Operand:
        return super().gather(self.as_floats(x), index, layout, fill)

    def result(self, step: Step, layout: tuple[int, int]) -> tuple[Operand, dict[str, Any]]:
        """A step's output and its clamp. For any other activation, it is the output before that."""
        last = epilogue(step)
        steps = self.steps_of(step.unactivated if "function" in last else step.output)
        return self.tensor(self.shapes[step.output], layout, steps), bounds(steps, last["low"], last["high"])

    def finished(self, step: Step, y: Operand) -> Operand:
        if not step.activation or "function" not in epilogue(step):
            return y
        if step.output in self.graph.outputs:  # a probability deserves more than 256 levels
            return self.activation(replace(step, op=step.activation), self.as_floats(y))
        return self.lookup(y, step.activation, step.output)

    def lookup(self, x: Operand, op: activation.Activation, output: str) -> Operand:
        assert x.steps
        builder, steps = Builder(), self.steps_of(output)
        engine = Engine(builder.finish([builder.add(op, builder.input("x", (256,)), name="y")]))
        levels = ((np.arange(-128, 128) - x.steps.zero) * x.steps.scale).astype(np.float32)[None]
        ((_, plan),) = engine.sweep(Job(engine.graph.outputs), range(1), lambda _: [levels])
        table = (
            (np.nan_to_num(plan.outputs[0][0]).astype(np.float64) / steps.scale + steps.zero).round().clip(-128, 127)
        )
        return self.call(
            "lookup_int8", self.tensor(x.shape, x.layout, steps), x, items=x.size, weights=table.astype(np.int8)
        )

    def linear_int8(self, step: Step, x: Operand) -> Operand:
        x, weights, sizes = self.linear_parts(step, x)
        x, (weight, bias), shape = self.as_bytes(x, step.inputs[0]), weights(), self.shapes[step.output]
        y, clamp = self.result(step, channels_last(shape) if isinstance(step.op, linear.Conv) else PLAIN)
        assert x.steps and y.steps
        # A scale is large enough for the weights to fit in a byte, and for the bias to fit in half of a sum.
        scales = np.maximum(np.abs(weight).max(axis=(1, 2, 3)) / 127, np.abs(bias) / x.steps.scale / 2**30).clip(1e-30)
        whole = (weight / scales[:, None, None, None]).round().astype(np.int8).transpose(0, 2, 3, 1)
        units = scales.astype(np.float64) * x.steps.scale
        table = np.column_stack([(bias / units).round(), [fixed_point(unit / y.steps.scale) for unit in units]])
        numbers: dict[str, Any] = {
            "weights": whole.ravel(),
            "table": table.astype(np.int32).ravel(),
            "x_zero": x.steps.zero,
        }
        self.call("conv_int8", y, x, items=y.size // sizes["outputs"], work=whole[0].size, **sizes, **numbers, **clamp)
        return self.finished(step, y)

    def pool_int8(self, step: Step, x: Operand) -> Operand:
        op, shape = step.op, self.shapes[step.output]
        window, kind = (
            (op.window, pooling_kind(op))
            if isinstance(op, pooling.Pooling)
            else (Window((x.shape[1], x.shape[2])), "AVERAGE")
        )
        assert x.steps
        steps = x.steps if kind == "LARGEST" else self.steps_of(step.output)
        y, last = self.tensor(shape, channels_last(shape), steps), epilogue(step)
        numbers: dict[str, Any] = {
            "table": np.array(fixed_point(x.steps.scale / steps.scale), np.int32),
            "x_zero": x.steps.zero,
        }
        numbers |= bounds(steps, last["low"], last["high"]) | self.sizes(x.shape, shape, window)
        return self.call("pool_int8", y, x, items=y.size // shape[-3], operation=kind, **numbers)

    def arithmetic_int8(self, step: Step, a: Operand, b: Operand) -> Operand:
        _, layout, a, b, sizes = self.aligned(a, b)
        y, clamp = self.result(step, layout)
        assert a.steps and b.steps and y.steps
        unit = max(a.steps.scale, b.steps.scale) / 2**SUM_BITS
        table = [*fixed_point(unit / y.steps.scale), round(a.steps.scale / unit), round(b.steps.scale / unit)]
        if isinstance(step.op, arithmetic.Mul):
            table = [*fixed_point(a.steps.scale * b.steps.scale / y.steps.scale)]
        numbers: dict[str, Any] = {
            "table": np.array(table, np.int32),
            "x_zero": a.steps.zero,
            "other_zero": b.steps.zero,
        }
        self.call(
            "arithmetic_int8",
            y,
            a,
            b,
            items=sizes["rows"],
            operation=constant_for(step.op.kind),
            **sizes,
            **numbers,
            **clamp,
        )
        return self.finished(step, y)


def fixed_point(factor: float) -> tuple[int, int]:
    """A multiplier of 30 bits and a right shift whose result is `factor`."""
    fraction, exponent = math.frexp(min(max(factor, 2.0**-32), 2.0**28))
    return round(fraction * 2**30), 30 - exponent


def bounds(steps: Steps, low: float = -math.inf, high: float = math.inf) -> dict[str, Any]:
    lowest, highest = (int(np.clip(np.round(end / steps.scale) + steps.zero, -128, 127)) for end in (low, high))
    return {"y_zero": steps.zero, "lowest": lowest, "highest": highest}
