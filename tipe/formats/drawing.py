"""Draws a model file's graph in Graphviz's DOT language, or as ASCII art."""

from collections import Counter
from collections.abc import Sequence
from typing import Protocol

from tipe.formats.tensor_info import TensorInfo
from tipe.graph import Node
from tipe.support.text import printable, show_shape

MAX_LABEL_LINE = 200  # characters
DOT_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


class Drawable(Protocol):
    """What a drawing needs of an `Inspection`, which describes each of these."""

    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]
    nodes: Sequence[Node]
    stored: dict[str, TensorInfo]
    shapes: dict[str, tuple[int | str, ...]]

    def inputs_of(self, node: Node) -> list[str]:
        """Return the tensors that a node reads."""


def nodes_to_draw(model: Drawable) -> list[Node]:
    """Return a node for each input, then the nodes that do more than hold a stored tensor, then one for each output.

    A stored tensor is one whose values are in the file, such as a weight. So ONNX's Constant nodes are left out.
    """
    nodes = [Node(tensor.name, "input", (), (tensor.name,)) for tensor in model.inputs]
    for node in model.nodes:
        if any(name not in model.stored for name in node.outputs):
            nodes.append(Node(node.name, node.op, tuple(model.inputs_of(node)), node.outputs))
    return nodes + [Node(tensor.name, "output", (tensor.name,), ()) for tensor in model.outputs]


def dot_label(*lines: str) -> str:
    """Return lines of text as one quoted DOT string, with special characters escaped and long lines cut."""
    escaped = [printable(line)[:MAX_LABEL_LINE].translate(DOT_ESCAPES) for line in lines]
    return '"' + "\\n".join(escaped) + '"'


def dot(model: Drawable) -> str:
    """Return the graph in DOT. A node shows its op, name and weights' shapes, and an edge its activation's shape."""
    lines = ["digraph model {", '  node [shape=box, style=rounded, fontname="Helvetica"];', "  edge [fontsize=10];"]
    producers: dict[str, int] = {}  # the number of the node that writes each tensor
    for number, node in enumerate(nodes_to_draw(model)):
        weights = ", ".join(show_shape(model.stored[name].shape or ()) for name in node.inputs if name in model.stored)
        label_lines = [text for text in (node.op, node.name, weights) if text]
        style = ", shape=ellipse" if node.op in ("input", "output") else ""
        lines.append(f"  n{number} [label={dot_label(*label_lines)}{style}];")
        for name in node.inputs:
            if name in producers:
                edge_text = f" {show_shape(model.shapes[name])}" if name in model.shapes else ""
                lines.append(f"  n{producers[name]} -> n{number} [label={dot_label(edge_text)}];")
        producers |= {name: number for name in node.outputs if name}
    return "\n".join([*lines, "}"])


def ascii_art(model: Drawable) -> str:
    """Return the graph as text with a line for each node, much as `git log --graph` draws commits.

    Each node's result runs down a column, its "lane", until the last node that reads it. `*` is the line's node, `+`
    is a lane that it reads, and `|` is a lane that passes by.
    """
    nodes = nodes_to_draw(model)
    producers = {name: number for number, node in enumerate(nodes) for name in node.outputs if name}
    sources_by_node = [{producers[name] for name in node.inputs if name in producers} for node in nodes]
    readers_left = Counter(source for sources in sources_by_node for source in sources)
    lanes: list[int | None] = []  # the number of the node whose result is in each lane, or None if the lane is free
    rows = []
    for number, (node, sources) in enumerate(zip(nodes, sources_by_node, strict=True)):
        input_lanes = [lane for lane, source in enumerate(lanes) if source in sources]
        readers_left.subtract(sources)
        lanes = [source if source is not None and readers_left[source] else None for source in lanes]
        lanes.append(None)  # so that at least one lane is free

        # The node continues the lane of an input that nothing else reads, or else takes the first free lane.
        freed_lanes = [lane for lane in input_lanes if lanes[lane] is None]
        node_lane = freed_lanes[0] if freed_lanes else lanes.index(None)
        rows.append((draw_lanes(lanes, node_lane, input_lanes), caption(model, node)))

        lanes[node_lane] = number if readers_left[number] else None
        while lanes and lanes[-1] is None:
            lanes.pop()
    width = max(len(drawing) for drawing, _ in rows)
    return "\n".join(f"{drawing:{width}}  {text}" for drawing, text in rows)


def draw_lanes(lanes: list[int | None], node_lane: int, input_lanes: list[int]) -> str:
    """Return one line of the ASCII drawing, such as `*-|-+`, in which dashes join the node to the lanes that it reads.

    Args:
        lanes: For each column, the number of the node whose result runs on below this line, or None.
        node_lane: The column of this line's node.
        input_lanes: The columns of the results that it reads.
    """
    leftmost = min([node_lane, *input_lanes])
    rightmost = max([node_lane, *input_lanes])
    drawing = ""
    for lane, source in enumerate(lanes):
        filler = "-" if leftmost <= lane < rightmost else " "
        if lane == node_lane:
            mark = "*"
        elif lane in input_lanes:
            mark = "+"
        elif source is not None:
            mark = "|"
        else:
            mark = filler
        drawing += mark + filler
    return drawing.rstrip()


def caption(model: Drawable, node: Node) -> str:
    """Return the text beside a node in the ASCII drawing: its op, its name, and its outputs' shapes where known."""
    text = f"{node.op} {node.name}"
    shapes = ", ".join(show_shape(model.shapes[name]) for name in node.outputs if name in model.shapes)
    if shapes:
        text += f"  [{shapes}]"
    return printable(text)
