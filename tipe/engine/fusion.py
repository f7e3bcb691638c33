"""Rewrites a graph's nodes as fewer steps that give the same result."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from tipe.graph import Graph, Shape, needed_for
from tipe.ops import Op, op_of
from tipe.ops.activation import Activation, Dropout, Relu
from tipe.ops.arithmetic import Add, Arithmetic
from tipe.ops.linear import Conv, Dense, Linear
from tipe.ops.movement import Reshape
from tipe.ops.normalization import BatchNorm
from tipe.ops.pooling import MaxPool


@dataclass(frozen=True)
class Step:
    """An op, then perhaps a BatchNorm folded into its weights, then perhaps a ReLU.

    For the inference runtime, `with_epilogues` also merges a sum with a `residual`, and any other `activation`.
    """

    name: str
    number: int  # the node's place in the graph, from 1
    op: Op
    inputs: tuple[str, ...]
    output: str
    norm: "Step | None" = None
    relu: bool = False
    residual: str | None = None
    activation: Activation | None = None


def fuse(
    graph: Graph,
    shapes: dict[str, Shape],
    outputs: Collection[str],
    live: Collection[str] | None,
    given: Collection[str],
) -> list[Step]:
    """The steps from `given` to `outputs`. `live` names the tensors that training changes; None when predicting."""
    numbers = {node.name: number for number, node in enumerate(graph.nodes, 1)}
    nodes = needed_for(graph.nodes, outputs, given)
    readers = Counter([name for node in nodes for name in node.inputs] + list(outputs))
    steps: dict[str, Step] = {}  # by output, in running order

    def is_fixed(*steps: Step) -> bool:
        return live is None or not any(name in live for step in steps for name in step.inputs[1:])

    def feeder(step: Step) -> Step | None:
        """The step before, if nothing else sees its output."""
        return steps.get(step.inputs[0]) if readers[step.inputs[0]] == 1 else None

    def absorb(before: Step, merged: Step) -> None:
        del steps[before.output]
        steps[merged.output] = merged

    # ReLU and max pooling commute, and the pool applies it for nothing, to a quarter of the pixels.
    pooled = {node.inputs[0] for node in nodes if node.op == "MaxPool" and readers[node.inputs[0]] == 1}

    for node in nodes:
        step = Step(node.name, numbers[node.name], op_of(node), node.inputs, node.outputs[0])
        before = feeder(step)
        if isinstance(step.op, Dropout) and (live is None or step.op.rate == 0):
            steps[step.output] = replace(step, op=Reshape(shapes[step.output]))
        elif before and isinstance(step.op, MaxPool) and isinstance(before.op, Relu):
            absorb(before, replace(step, inputs=before.inputs, relu=True))
        elif before and isinstance(step.op, Relu) and before.op.fuses_relu and step.output not in pooled:
            absorb(before, replace(before, output=step.output, relu=True))
        elif before and isinstance(step.op, BatchNorm) and folds(before, shapes) and is_fixed(step, before):
            absorb(before, replace(before, output=step.output, norm=step))
        else:
            steps[step.output] = step
    return list(steps.values())


def folds(step: Step, shapes: dict[str, Shape]) -> bool:
    """Whether a step's output channels are those of a BatchNorm that follows it."""
    rank = {Conv: 3, Dense: 1}.get(type(step.op))
    return len(shapes[step.output]) == rank and not step.relu and not step.norm


def with_epilogues(steps: list[Step], outputs: Collection[str], takes_residual: Callable[[Step], bool]) -> list[Step]:
    """The steps with what follows a layer merged into it, for kernels that can do so while they store."""
    readers = Counter([name for step in steps for name in step.inputs] + list(outputs))
    merged: dict[str, Step] = {}  # by output, in running order

    def open_end(name: str, kinds: type | tuple[type, ...]) -> Step | None:
        """The step that makes a tensor, if it has no activation yet and nothing else reads it."""
        step = merged.get(name)
        is_open = step and readers[name] == 1 and not (step.relu or step.activation)
        return step if step and is_open and isinstance(step.op, kinds) else None

    for step in steps:
        before = open_end(step.inputs[0], (Linear, Arithmetic))
        makers = [open_end(name, Linear) for name in step.inputs] if isinstance(step.op, Add) else []
        makers = [maker for maker in makers if maker and not maker.residual and takes_residual(step)]
        if before and isinstance(step.op, Activation):
            step = replace(merged.pop(before.output), output=step.output, activation=step.op)
        elif makers and (maker := makers[0]):
            (other,) = set(step.inputs) - {maker.output}
            step = replace(merged.pop(maker.output), output=step.output, residual=other, relu=step.relu)
        elif before and isinstance(step.op, MaxPool) and step.relu:  # it costs nothing there, and halves the range
            merged[before.output], step = replace(before, relu=True), replace(step, relu=False)
        merged[step.output] = step
    return list(merged.values())
