"""Writes the text of `Model.summary`: a table of the layers, and the memory that the model needs."""

from tipe.engine import Engine
from tipe.engine.plan import Job
from tipe.graph import Graph, Shape
from tipe.nn.losses import MeanSquaredError
from tipe.ops import op_of
from tipe.support.memory import show_bytes
from tipe.support.text import show_shape, table

BYTES_PER_FLOAT = 4


class Summary(str):
    """A string that shows without quotes or escapes at a prompt or in a notebook."""

    __repr__ = str.__str__


def layer_table(graph: Graph, shapes: dict[str, Shape]) -> str:
    """Return a text table of each layer's op, output shape, parameter count and FLOPs, with totals.

    The FLOPs are those of matrix products, for one sample. A shared parameter counts once in the total.
    """
    rows: list[list[object]] = [["layer", "op", "output", "parameters", "FLOPs"]]
    rows += [[name, "input", show_shape(shape), "", ""] for name, shape in graph.inputs.items()]
    parameter_sizes = {name: graph.tensors[name].size for name in graph.names("parameter")}
    total_flops = 0
    for node in graph.nodes:
        output_shape = shapes[node.outputs[0]]
        parameter_count = sum(parameter_sizes.get(name, 0) for name in node.inputs)
        flops = op_of(node).flops(output_shape, *(shapes[name] for name in node.inputs))
        total_flops += flops
        counts = [f"{count:,}" if count else "" for count in (parameter_count, flops)]
        rows.append([node.name, node.op, show_shape(output_shape), *counts])
    rows.append(["total", "", "", f"{sum(parameter_sizes.values()):,}", f"{total_flops:,}"])
    return table(rows, left=3)


def summarize(engine: Engine, batch_size: int) -> Summary:
    """Return the layer table, the size of the weights, and the memory needed to train and to predict on one batch.

    The memory comes from the engine's plans, which are only drafted, so nothing is allocated for a batch or run.
    Mean squared error stands in for the real loss.
    """
    graph = engine.graph
    trainable = frozenset(graph.learned)  # the parameters and the running statistics
    # `raw_outputs` has a detector's maps in place of its decoded boxes, which the engine cannot compute.
    training = engine.draft(Job(graph.raw_outputs[:1], MeanSquaredError(), trainable), batch_size)
    predicting = engine.draft(Job(graph.raw_outputs), batch_size)
    return Summary(
        f"{layer_table(graph, engine.shapes)}\n\n"
        f"weights {show_bytes(graph.nbytes)}; memory planned for a batch of {batch_size}: "
        f"{show_bytes(BYTES_PER_FLOAT * training.floats)} to train, "
        f"{show_bytes(BYTES_PER_FLOAT * predicting.floats)} to predict"
    )
