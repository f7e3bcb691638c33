"""Quantised weights. They stay floats, but each output's are whole multiples of its scale."""

from typing import NamedTuple

import numpy as np

from tipe.graph import Graph, Node
from tipe.graph.ends import LINEAR

LARGEST = (
    64  # multiple. Without VNNI, x86 sums two products in 16 bits; and a power of two gives the scale back exactly
)
LARGEST_PART = 2**30  # of a sum, for the bias and for the products each
MOST_TERMS = LARGEST_PART // (255 * LARGEST)
KEEP_BYTES = ("MaxPool", "Reshape", "Dropout")  # the ops that only pass whole numbers on


class Integers(NamedTuple):
    """A layer's weight and bias, as multiples of `scales`."""

    weight: np.ndarray
    bias: np.ndarray
    scales: np.ndarray


def scales_of(weight: np.ndarray) -> np.ndarray:
    """In a shape that broadcasts with it."""
    return np.abs(weight).max(axis=tuple(range(1, weight.ndim)), keepdims=True) / np.float32(LARGEST)


def multiples(weight: np.ndarray) -> np.ndarray:
    """The nearest."""
    with np.errstate(all="ignore"):
        return np.nan_to_num(np.rint(weight / scales_of(weight))).astype(np.int8)


def is_rounded(weight: np.ndarray) -> bool:
    return weight.ndim > 1 and all(np.array_equal(multiples(w) * scales_of(w), w) for w in (weight[:1], weight))


def integers(weight: np.ndarray, bias: np.ndarray) -> Integers:
    """An output without weights takes its scale from its bias."""
    scales = scales_of(weight).ravel()
    scales = np.where(scales > 0, scales, np.where(bias == 0, 1, np.abs(bias))).astype(np.float32)
    return Integers(multiples(weight), np.rint(bias / scales.astype(np.float64)), scales)


def weight_and_bias(graph: Graph, node: Node) -> tuple[np.ndarray, np.ndarray]:
    weight, *bias = map(graph.array, node.inputs[1:])
    return weight, bias[0] if bias else np.zeros(len(weight), np.float32)


def integer_layers(graph: Graph) -> dict[str, int]:
    """The layers whose sums are of whole numbers and fit in 32 bits, each with the zero of its input."""
    zeros, layers = dict[str, int](), {}
    for node in graph.nodes:
        zero = node.attributes["zero"] if node.op == "Quantize" else zeros.get(node.inputs[0])
        if zero is not None and node.op in ("Quantize", *KEEP_BYTES):
            zeros[node.outputs[0]] = zero
        elif zero is not None and node.op in LINEAR:
            weight, bias = weight_and_bias(graph, node)
            is_narrow = weight[0].size <= MOST_TERMS and is_rounded(weight)
            if is_narrow and np.abs(integers(weight, bias).bias).max() < LARGEST_PART:
                layers[node.name] = zero
    return layers
