"""Other networks on a network's own weights, so that training one trains them all."""

from collections.abc import Sequence
from dataclasses import replace

from tipe.graph import Graph, nodes_needed_for
from tipe.network import Network, resizing


def at_size(network: Network, size: tuple[int, int]) -> Network:
    """Return the network for images of another height and width. It runs in the same memory, with the same gradients.

    Raises:
        ShapeError: A layer works only at the present size.
    """
    old = network.preparation
    assert old
    height, width = size
    if old.shape[1:] == size:
        return network
    new = replace(old, height=height, width=width)
    graph = resizing.resized(network.graph, network.shapes, old, new, network.blueprint)
    return Network(graph.sharing_weights_with(network.graph), network.seed, cache=network.engine.cache)


def from_activations(network: Network, names: Sequence[str]) -> Network:
    """Return the later part of the network, whose inputs are the activations of those `names`."""
    whole = network.graph
    nodes = nodes_needed_for(whole.nodes, whole.outputs, given=names)
    used = {name for node in nodes for name in node.inputs}
    tensors = {name: tensor for name, tensor in whole.tensors.items() if name in used}
    inputs = {name: network.shapes[name] for name in names}
    graph = Graph(inputs, nodes, whole.outputs, tensors, shared=whole.places)
    for name in graph.names("constant"):
        graph.padded(name)[:] = whole.padded(name)
    return Network(graph, network.seed)
