"""Rewrites a graph's nodes as fewer steps that give the same result. Both engines use these rules."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tipe.graph import Graph, Shape, needed_for
from tipe.ops import Op, op_of
from tipe.ops.activation import Activation, Dropout, HardSigmoid, HardSwish, Quantize, Relu, Sigmoid, Silu
from tipe.ops.arithmetic import Add, Arithmetic, Mul
from tipe.ops.linear import Conv, Dense, Linear
from tipe.ops.movement import Reshape
from tipe.ops.normalization import BatchNorm
from tipe.ops.pooling import MaxPool


class Rounding(NamedTuple):
    """A Quantize, and the name of any stored factor for each channel that goes with it."""

    zero: int
    factors: str | None = None


@dataclass(frozen=True)
class Step:
    """An op and its epilogue: a BatchNorm folded into its weights, a sum with a `residual`, and an `activation`."""

    name: str
    number: int  # the node's place in the graph, from 1
    op: Op
    inputs: tuple[str, ...]
    output: str
    norm: "Step | None" = None
    residual: str | None = None
    activation: Activation | None = None
    rounding: Rounding | None = None  # in the runtime's integer layers: before the residual, and then multiplied
    quantize: Rounding | None = None  # and last, once it has been multiplied

    @property
    def reads(self) -> tuple[str, ...]:
        return (*self.inputs, self.residual) if self.residual else self.inputs


class Sweep:
    """One rule's way through the steps. `live` names the tensors that training changes; None when predicting."""

    def __init__(
        self, steps: list[Step], outputs: Collection[str], shapes: dict[str, Shape], live: Collection[str] | None
    ) -> None:
        self.shapes, self.live = shapes, live
        self.readers = Counter([name for step in steps for name in step.reads] + list(outputs))
        self.done: dict[str, Step] = {}  # by output, in running order

    def open_end(self, name: str, kinds: type | tuple[type, ...]) -> Step | None:
        """The step that makes a tensor, if it has no activation yet and nothing else sees its output."""
        step = self.done.get(name)
        return step if step and self.readers[name] == 1 and isinstance(step.op, kinds) and not step.activation else None


# A rule looks at a step, and may name an earlier one and the step that replaces the two.
Merge = tuple[Step, Step] | None
Rule = Callable[[Sweep, Step], Merge]


def gate_is_an_activation(sweep: Sweep, step: Step) -> Merge:
    """Exporters write SiLU as x * sigmoid(x), and HardSwish likewise."""
    if not isinstance(step.op, Mul):
        return None
    for x, other in (step.inputs, step.inputs[::-1]):
        if (gate := sweep.open_end(other, (Sigmoid, HardSigmoid))) and gate.inputs == (x,):
            if gate.op == Sigmoid():
                return gate, replace(step, op=Silu(), inputs=(x,))
            if isinstance(gate.op, HardSigmoid) and gate.op.beta == 0.5 and abs(6 * gate.op.alpha - 1) < 1e-7:
                return gate, replace(step, op=HardSwish(), inputs=(x,))
    return None


def weights_take_a_fixed_norm(sweep: Sweep, step: Step) -> Merge:
    if not (isinstance(step.op, BatchNorm) and (layer := sweep.open_end(step.inputs[0], Linear))):
        return None
    has_channels = len(sweep.shapes[layer.output]) == {Conv: 3, Dense: 1}[type(layer.op)]
    is_fixed = not any(name in (sweep.live or ()) for name in (*layer.inputs[1:], *step.inputs[1:]))
    return (
        (layer, replace(layer, output=step.output, norm=step)) if has_channels and is_fixed and not layer.norm else None
    )


def pool_takes_a_relu(sweep: Sweep, step: Step) -> Merge:
    """The two commute, and the pool applies it for nothing, to a quarter of the pixels."""
    relu = isinstance(step.op, MaxPool) and sweep.open_end(step.inputs[0], Relu)
    return (relu, replace(step, inputs=relu.inputs, activation=Relu())) if relu else None


def layer_takes_a_residual(sweep: Sweep, step: Step) -> Merge:
    if not isinstance(step.op, Add) or len({sweep.shapes[name] for name in step.inputs}) > 1:
        return None
    for own, other in (step.inputs, step.inputs[::-1]):
        if (layer := sweep.open_end(own, (Linear, BatchNorm))) and not layer.residual:
            return layer, replace(layer, output=step.output, residual=other)
    return None


def layer_takes_an_activation(sweep: Sweep, step: Step) -> Merge:
    is_plain = isinstance(step.op, Activation) and not isinstance(step.op, Quantize)
    if is_plain and (layer := sweep.open_end(step.inputs[0], (Linear, BatchNorm, Arithmetic))):
        return layer, replace(layer, output=step.output, activation=step.op)  # type: ignore[arg-type]
    return None


FIRST: list[Rule] = [gate_is_an_activation, weights_take_a_fixed_norm]
FOR_ENGINE = [*FIRST, pool_takes_a_relu, layer_takes_a_residual, layer_takes_an_activation]
# With no backward pass, a ReLU costs a layer nothing either.
FOR_RUNTIME = [*FIRST, layer_takes_a_residual, layer_takes_an_activation, pool_takes_a_relu]


def fuse(
    graph: Graph,
    shapes: dict[str, Shape],
    rules: Sequence[Rule],
    outputs: Collection[str],
    live: Collection[str] | None = None,
    given: Collection[str] = (),
) -> list[Step]:
    """The steps from `given` to `outputs`."""
    numbers, steps = {node.name: number for number, node in enumerate(graph.nodes, 1)}, []
    for node in needed_for(graph.nodes, outputs, given):
        op, (output,) = op_of(node), node.outputs
        is_idle = isinstance(op, Dropout) and (live is None or op.rate == 0)
        steps.append(
            Step(node.name, numbers[node.name], Reshape(shapes[output]) if is_idle else op, node.inputs, output)
        )
    for rule in rules:
        sweep = Sweep(steps, outputs, shapes, live)
        for step in steps:
            if merge := rule(sweep, step):
                del sweep.done[merge[0].output]
            sweep.done[step.output] = merge[1] if merge else step
        steps = list(sweep.done.values())
    return steps
