"""Rewrites a graph's nodes as fewer steps that give the same result."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace

from tipe.graph import Graph, Shape, needed_for
from tipe.ops import Op, op_of
from tipe.ops.activation import Dropout, Relu
from tipe.ops.linear import Conv, Dense
from tipe.ops.movement import Reshape
from tipe.ops.normalization import BatchNorm
from tipe.ops.pooling import MaxPool


@dataclass(frozen=True)
class Step:
    """An op, then perhaps a BatchNorm folded into its weights, then perhaps a ReLU."""

    name: str
    number: int  # the node's place in the graph, from 1
    op: Op
    inputs: tuple[str, ...]
    output: str
    norm: "Step | None" = None
    relu: bool = False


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
