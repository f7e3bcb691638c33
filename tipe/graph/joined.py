"""`JoinedGraph`: the weights of several graphs side by side, so that they can be trained and saved together."""

from collections.abc import Mapping
from dataclasses import replace

from tipe.graph import Graph, Tensor
from tipe.graph.storage import Place


def name_in(part: str, name: str) -> str:
    """Return what a tensor or layer of a `part` is called in the whole: "encoder.conv1.weight", for example."""
    return f"{part}.{name}" if part else name


class JoinedGraph(Graph):
    """The learned tensors of several graphs, each under the name of its part. They are shared, and not copied.

    It cannot be run. Its nodes serve only to find the tensors of a layer by that layer's name.

    Attributes:
        parts: The graphs by name. If one of those given is itself joined, its parts are here in its place.
    """

    def __init__(self, parts: Mapping[str, Graph]) -> None:
        """Join the graphs. No name of a part may be the dotted prefix of another."""
        self.parts: dict[str, Graph] = {}
        for part, graph in parts.items():
            self.parts |= {name_in(part, name) if name else part: inner for name, inner in parts_of(graph).items()}

        nodes = []
        tensors: dict[str, Tensor] = {}
        places: dict[str, Place] = {}
        for part, graph in self.parts.items():
            for node in graph.nodes:
                inputs = tuple(name_in(part, name) for name in node.inputs)
                outputs = tuple(name_in(part, name) for name in node.outputs)
                nodes.append(replace(node, name=name_in(part, node.name), inputs=inputs, outputs=outputs))
            tensors |= {name_in(part, name): graph.tensors[name] for name in graph.learned}
            places |= {name_in(part, name): place for name, place in graph.places.items()}
        super().__init__({}, nodes, (), tensors, shared=places)


def parts_of(graph: Graph) -> dict[str, Graph]:
    """Return the parts of a joined graph by name. Any other graph is its own only part, whose name is empty."""
    return graph.parts if isinstance(graph, JoinedGraph) else {"": graph}
