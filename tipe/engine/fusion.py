"""Fuses a graph's nodes into fewer steps that give the same result. The engine and the inference runtime both use it.

A *step* is an op with its *epilogue*: the cheap operations that its kernel applies before it stores the result.
A *rule* is a function that looks at one step, and may merge it with an earlier step that feeds it.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tipe.graph import Graph, Shape, nodes_needed_for
from tipe.ops import Op, op_of
from tipe.ops.activation import Activation, Dropout, HardSigmoid, HardSwish, Quantize, Relu, Sigmoid, Silu
from tipe.ops.arithmetic import Add, Arithmetic, Mul
from tipe.ops.linear import Conv, Dense, Linear
from tipe.ops.movement import Reshape
from tipe.ops.normalization import BatchNorm
from tipe.ops.pooling import MaxPool


class Rounding(NamedTuple):
    """A Quantize op that is fused into a step, with any per-channel multiplication that goes with it.

    Attributes:
        zero: The zero point, which is the byte that stands for 0.
        factors: The name of the stored tensor that has a factor for each channel, if there is one.
    """

    zero: int
    factors: str | None = None


@dataclass(frozen=True)
class Step:
    """An op, with the operations that have been fused into it.

    Attributes:
        name: The name of the op's node.
        number: The node's position in the graph, counted from 1.
        op: The main operation.
        inputs: The names of the op's inputs, including its weights.
        output: The name of the final result.
        norm: A BatchNorm step that is folded into the op's weights.
        residual: The name of a tensor that is added to the op's result.
        activation: The function that is applied after the residual is added.
        rounding: In the runtime's int8 layers, a rounding before the residual. Its factors multiply after it rounds.
        quantize: In the runtime's int8 layers, a rounding of the final result. Its factors multiply before it rounds.
    """

    name: str
    number: int
    op: Op
    inputs: tuple[str, ...]
    output: str
    norm: "Step | None" = None
    residual: str | None = None
    activation: Activation | None = None
    rounding: Rounding | None = None
    quantize: Rounding | None = None

    @property
    def reads(self) -> tuple[str, ...]:
        """Return the names of the op's inputs, followed by that of the residual if there is one.

        The residual is a tensor that is added to the op's result, as in a skip connection.
        """
        return (*self.inputs, self.residual) if self.residual else self.inputs


class FusionPass:
    """The state of one rule's pass over the steps, from the first to the last.

    Attributes:
        shapes: The shape of every tensor, by name.
        live: The names of the stored tensors that training changes, or None when predicting.
        reader_counts: How many times each tensor is read. Being an output of the network counts as one.
        producers: The steps that the pass has kept so far, by the name of their output, in running order.
    """

    def __init__(
        self, steps: list[Step], outputs: Collection[str], shapes: dict[str, Shape], live: Collection[str] | None
    ) -> None:
        """Start a pass over `steps`, a graph's fused ops, by counting how many times each tensor is read.

        Being one of the network's `outputs` counts as a read. `live` names the tensors that training changes, and is
        None when predicting. `producers` will hold the steps that the pass keeps, by the name of their output.
        """
        self.shapes = shapes
        self.live = live
        self.reader_counts = Counter(name for step in steps for name in step.reads)
        self.reader_counts.update(list(outputs))
        self.producers: dict[str, Step] = {}

    def fusable_producer(self, name: str, op_types: type | tuple[type, ...]) -> Step | None:
        """Return the step (a fused op) that computes a tensor, if a later op can be merged with it; or else None.

        The step's op must be one of `op_types`, it must have no activation yet, and its output must have one reader,
        because that output no longer exists after the merge.
        """
        step = self.producers.get(name)
        if step and self.reader_counts[name] == 1 and isinstance(step.op, op_types) and not step.activation:
            return step
        return None


class Merge(NamedTuple):
    """The result of a rule that applies: the `earlier` step is removed, and `merged` replaces the current one."""

    earlier: Step
    merged: Step


Rule = Callable[[FusionPass, Step], Merge | None]


def gate_is_an_activation(state: FusionPass, step: Step) -> Merge | None:
    """Fuse x * sigmoid(x) into SiLU, and x * hard_sigmoid(x) into HardSwish. Exporters write the two in that form.

    Return the gate's step, to remove, and the step that replaces the product `step`; or None if this fusion rule does
    not apply. `state` knows which earlier step computes each tensor.
    """
    if not isinstance(step.op, Mul):
        return None
    for x, gate_output in (step.inputs, step.inputs[::-1]):
        gate = state.fusable_producer(gate_output, (Sigmoid, HardSigmoid))
        if not gate or gate.inputs != (x,):
            continue
        if gate.op == Sigmoid():
            return Merge(gate, replace(step, op=Silu(), inputs=(x,)))
        # HardSwish's gate has a slope of 1/6, which a file holds only to float32's precision.
        if isinstance(gate.op, HardSigmoid) and gate.op.beta == 0.5 and abs(6 * gate.op.alpha - 1) < 1e-7:
            return Merge(gate, replace(step, op=HardSwish(), inputs=(x,)))
    return None


def weights_take_a_fixed_norm(state: FusionPass, step: Step) -> Merge | None:
    """Fold a BatchNorm into the convolution or dense layer before it, if training changes neither of them.

    Return the layer's step, to remove, and the step that replaces the BatchNorm `step`; or None if this fusion rule
    does not apply. `state` knows which earlier step computes each tensor.
    """
    if not isinstance(step.op, BatchNorm) or step.op.mixes_samples:
        return None
    layer = state.fusable_producer(step.inputs[0], Linear)
    if not layer or layer.norm:  # a layer can take only one BatchNorm
        return None
    # BatchNorm works along a sample's first axis, which must be the axis of the layer's outputs.
    outputs_are_first_axis = len(state.shapes[layer.output]) == {Conv: 3, Dense: 1}[type(layer.op)]
    weight_names = (*layer.inputs[1:], *step.inputs[1:])  # in both, the inputs after the first are weights
    # `live` names the tensors that training changes, and is None when predicting.
    is_trained = state.live is not None and any(name in state.live for name in weight_names)
    if not outputs_are_first_axis or is_trained:
        return None
    return Merge(layer, replace(layer, output=step.output, norm=step))


def pool_takes_a_relu(state: FusionPass, step: Step) -> Merge | None:
    """Move a ReLU that comes before max pooling into the pooling's kernel, which applies it to its result.

    The two commute, and the pooling kernel applies the ReLU at no cost, typically to a quarter of the pixels.

    Return the ReLU's step, to remove, and the step that replaces the pooling `step`; or None if this fusion rule does
    not apply. `state` knows which earlier step computes each tensor.
    """
    if not isinstance(step.op, MaxPool):
        return None
    relu = state.fusable_producer(step.inputs[0], Relu)
    if not relu:
        return None
    return Merge(relu, replace(step, inputs=relu.inputs, activation=Relu()))


def layer_takes_a_residual(state: FusionPass, step: Step) -> Merge | None:
    """Fuse the sum of two tensors of one shape into the convolution, dense layer or BatchNorm that computes one.

    Return the layer's step, to remove, and the step that replaces the sum `step`; or None if this fusion rule does not
    apply. `state` knows which earlier step computes each tensor.
    """
    if not isinstance(step.op, Add):
        return None
    is_broadcast = len({state.shapes[name] for name in step.inputs}) > 1
    if is_broadcast:
        return None
    for layer_output, residual in (step.inputs, step.inputs[::-1]):
        layer = state.fusable_producer(layer_output, (Linear, BatchNorm))
        if layer and not layer.residual:
            return Merge(layer, replace(layer, output=step.output, residual=residual))
    return None


def layer_takes_an_activation(state: FusionPass, step: Step) -> Merge | None:
    """Fuse an activation other than Quantize into the convolution, dense layer, BatchNorm or arithmetic before it.

    Return the layer's step, to remove, and the step that replaces the activation `step`; or None if this fusion rule
    does not apply. `state` knows which earlier step computes each tensor.
    """
    if not isinstance(step.op, Activation) or isinstance(step.op, Quantize):
        return None
    layer = state.fusable_producer(step.inputs[0], (Linear, BatchNorm, Arithmetic))
    if not layer:
        return None
    return Merge(layer, replace(layer, output=step.output, activation=step.op))


FIRST: list[Rule] = [gate_is_an_activation, weights_take_a_fixed_norm]  # every list of rules starts with these
FOR_ENGINE = [*FIRST, pool_takes_a_relu, layer_takes_a_residual, layer_takes_an_activation]
# With no backward pass, a ReLU is as free in a layer as in pooling, so here the layer gets it first.
FOR_RUNTIME = [*FIRST, layer_takes_a_residual, layer_takes_an_activation, pool_takes_a_relu]


def fuse(
    graph: Graph,
    shapes: dict[str, Shape],
    rules: Sequence[Rule],
    outputs: Collection[str],
    live: Collection[str] | None = None,
    given: Collection[str] = (),
) -> list[Step]:
    """Return the fused steps that compute some of a graph's tensors, in running order.

    A step is an op together with the cheap ops, such as an activation, that its kernel applies in the same pass.

    Args:
        graph: The network.
        shapes: The shape of every tensor, by name.
        rules: Functions that may merge a step with an earlier one. Each makes one pass over the steps, in this order.
        outputs: The names of the tensors to compute.
        live: The names of the stored tensors that training changes, or None when predicting.
        given: The names of tensors that are already known, and so need no steps.
    """
    node_numbers = {node.name: number for number, node in enumerate(graph.nodes, 1)}
    steps = []
    for node in nodes_needed_for(graph.nodes, outputs, given):
        op = op_of(node)
        (output,) = node.outputs
        if isinstance(op, Dropout) and (live is None or op.rate == 0):
            op = Reshape(shapes[output])  # an identity, since nothing is dropped
        steps.append(Step(node.name, node_numbers[node.name], op, node.inputs, output))

    for rule in rules:
        state = FusionPass(steps, outputs, shapes, live)
        for step in steps:
            merge = rule(state, step)
            if merge:
                del state.producers[merge.earlier.output]
            state.producers[step.output] = merge.merged if merge else step
        steps = list(state.producers.values())  # the dict has them in running order
    return steps
