"""The table that describes a model."""

from tipe.engine import Engine
from tipe.engine.plan import Job
from tipe.graph import Graph, Shape
from tipe.ops import op_of
from tipe.ops.loss import MeanSquaredError
from tipe.support.memory import show_bytes
from tipe.support.text import show_shape, table


class Summary(str):
    """Text that shows as itself at a prompt or in a notebook."""

    __repr__ = str.__str__


def layer_table(graph: Graph, shapes: dict[str, Shape]) -> str:
    """Each layer's output shape, parameters, and FLOPs of matrix products for one sample."""
    rows: list[list[object]] = [["layer", "op", "output", "parameters", "FLOPs"]]
    rows += [[name, "input", show_shape(shape), "", ""] for name, shape in graph.inputs.items()]
    sizes = {name: graph.tensors[name].size for name in graph.names("parameter")}
    total = 0
    for node in graph.nodes:
        output = shapes[node.outputs[0]]
        count = sum(sizes.get(name, 0) for name in node.inputs)
        flops = op_of(node).flops(output, *(shapes[name] for name in node.inputs))
        total += flops
        rows.append([node.name, node.op, show_shape(output), *(f"{n:,}" if n else "" for n in (count, flops))])
    return table([*rows, ["total", "", "", f"{sum(sizes.values()):,}", f"{total:,}"]], left=3)


def summarize(engine: Engine, batch_size: int) -> Summary:
    graph = engine.graph
    live = frozenset(graph.learned)
    training = engine.draft(Job(graph.raw_outputs[:1], MeanSquaredError(), live), batch_size)
    predicting = engine.draft(Job(graph.raw_outputs), batch_size)
    return Summary(
        f"{layer_table(graph, engine.shapes)}\n\n"
        f"weights {show_bytes(graph.nbytes)}; memory planned for a batch of {batch_size}: "
        f"{show_bytes(4 * training.floats)} to train, {show_bytes(4 * predicting.floats)} to predict"
    )
