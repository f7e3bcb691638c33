"""Any of the large benchmark networks in PyTorch, traced from its graph, with activations and sums in place."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tipe.graph import Graph, Node

PLAIN: dict[str, Callable[..., Tensor]] = {
    "Relu": torch.relu_,
    "Silu": lambda x: functional.silu(x, inplace=True),
    "HardSwish": lambda x: functional.hardswish(x, inplace=True),
    "HardSigmoid": functional.hardsigmoid,
    "Sigmoid": torch.sigmoid,
    "Add": Tensor.add_,
    "Mul": torch.mul,
    "Mean": lambda x: functional.adaptive_avg_pool2d(x, 1),
    "Reshape": lambda x: x.flatten(1),
    "Concat": lambda *parts: torch.cat(parts, 1),
    "Upsample": lambda x: functional.interpolate(x, scale_factor=2),
    "Boxes": lambda *maps: maps,
}


def layer_for(graph: Graph, node: Node) -> Any:
    a, shapes = node.attributes, [graph.tensors[name].shape for name in node.inputs if name in graph.tensors]
    if node.op == "Conv":
        (outputs, inputs, *kernel), has_bias = shapes[0], len(shapes) > 1
        return nn.Conv2d(inputs * a["groups"], outputs, kernel, a["stride"], a["padding"][:2], 1, a["groups"], has_bias)
    if node.op == "ConvTranspose":
        return nn.ConvTranspose2d(*shapes[0][:3], a["stride"], bias=len(shapes) > 1)
    if node.op == "Dense":
        return nn.Linear(*shapes[0][::-1])
    if node.op == "BatchNorm":
        return nn.BatchNorm2d(*shapes[0])
    return nn.MaxPool2d(a["kernel"], a["stride"], a["padding"][:2]) if node.op == "MaxPool" else PLAIN[node.op]


class Traced(nn.Module):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.layers = [layer_for(graph, node) for node in graph.nodes]
        for node in graph.nodes:  # in a pyramid, the first term is a ReLU's output, which its gradient needs
            if node.op == "Add" and node.name.startswith("neck"):
                self.layers[graph.nodes.index(node)] = torch.add
        self.weighted = nn.ModuleList(layer for layer in self.layers if isinstance(layer, nn.Module))
        places = {"input": 0} | {node.outputs[0]: place for place, node in enumerate(graph.nodes, 1)}
        self.reads = [[places[name] for name in node.inputs if name in places] for node in graph.nodes]
        self.last_reads = {place: step for step, reads in enumerate(self.reads) for place in reads}

    def forward(self, x: Tensor) -> Tensor:
        values: list[Any] = [x]
        for step, (layer, reads) in enumerate(zip(self.layers, self.reads, strict=True)):
            values.append(layer(*(values[place] for place in reads)))
            for place in reads:  # as a variable would go out of use
                values[place] = None if self.last_reads[place] == step else values[place]
        return values[-1]
