"""A model file's graph as Graphviz DOT, or as ASCII art."""

from collections import Counter
from typing import Any

from tipe.graph import Node
from tipe.support.text import printable, show_shape

Inspection = Any  # whose `dot` and `ascii` call this module


def boxes(model: Inspection) -> list[Node]:
    """The inputs, the nodes that are not just stored tensors, and the outputs."""
    nodes = [Node(value.name, "input", (), (value.name,)) for value in model.inputs]
    for node in model.nodes:
        if not set(node.outputs) <= model.stored.keys():
            nodes.append(Node(node.name, node.op, tuple(model.inputs_of(node)), node.outputs))
    return nodes + [Node(value.name, "output", (value.name,), ()) for value in model.outputs]


def quoted(*lines: str) -> str:
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(printable(line)[:200].translate(escapes) for line in lines) + '"'


def dot(model: Inspection) -> str:
    lines = ["digraph model {", '  node [shape=box, style=rounded, fontname="Helvetica"];', "  edge [fontsize=10];"]
    makers: dict[str, int] = {}
    for number, node in enumerate(boxes(model)):
        weights = ", ".join(show_shape(model.stored[name].shape or ()) for name in node.inputs if name in model.stored)
        shape = ", shape=ellipse" if node.op in ("input", "output") else ""
        lines.append(f"  n{number} [label={quoted(*filter(None, [node.op, node.name, weights]))}{shape}];")
        for name in node.inputs:
            if name in makers:
                label = quoted(" " + show_shape(model.shapes[name]) if name in model.shapes else "")
                lines.append(f"  n{makers[name]} -> n{number} [label={label}];")
        makers.update(dict.fromkeys(filter(None, node.outputs), number))
    return "\n".join([*lines, "}"])


def ascii_art(model: Inspection) -> str:
    """A line for each node. Each result runs down a lane of its own; `*` is the node, and `+` a lane that it reads."""
    nodes = boxes(model)
    makers = {name: number for number, node in enumerate(nodes) for name in node.outputs if name}
    sources = [{makers[name] for name in node.inputs if name in makers} for node in nodes]
    readers = Counter(source for read in sources for source in read)
    lanes: list[int | None] = []
    rows = []
    for number, node in enumerate(nodes):
        read = [lane for lane, source in enumerate(lanes) if source in sources[number]]
        readers.subtract(sources[number])
        lanes = [source if source is not None and readers[source] else None for source in lanes] + [None]
        own = next(lane for lane in [*read, *range(len(lanes))] if lanes[lane] is None)
        first, last = min([own, *read]), max([own, *read])
        drawing = ""
        for lane, source in enumerate(lanes):
            line = "-" if first <= lane < last else " "
            drawing += ("*" if lane == own else "+" if lane in read else line if source is None else "|") + line
        lanes[own] = number if readers[number] else None
        while lanes and lanes[-1] is None:
            lanes.pop()
        shapes = ", ".join(show_shape(model.shapes[name]) for name in node.outputs if name in model.shapes)
        words = f"{node.op} {node.name}  [{shapes}]" if shapes else f"{node.op} {node.name}"
        rows.append((drawing.rstrip(), printable(words)))
    width = max(len(drawing) for drawing, _ in rows)
    return "\n".join(f"{drawing:{width}}  {words}" for drawing, words in rows)
