"""Conversions between the float weights of a quantised graph and their int8 form.

A quantised graph still stores its weights as floats. But the weights of each output channel are integer multiples
of one number, that channel's *scale*, so the integers can be recovered exactly. Every `weight` here has its output
channels on the first axis.
"""

from typing import NamedTuple

import numpy as np

from tipe.graph import Graph, Node
from tipe.graph.ends import LINEAR

# The largest integer weight. It is not 127, because x86 without VNNI sums two products in 16 bits. It is a power of
# two, so that dividing the largest weight by it gives the scale back exactly.
LARGEST = 64

# The limit on the integer bias, and separately on the sum of the products, so that together they fit in 32 bits.
LARGEST_PART = 2**30

# The most products of a byte and a weight that one output may sum.
MOST_TERMS = LARGEST_PART // (255 * LARGEST)

# The ops that only pass values on, so that a quantised input gives a quantised output.
KEEP_BYTES = ("MaxPool", "Reshape", "Dropout")


class Integers(NamedTuple):
    """A layer's weight and bias in integer form. Multiplying them by `scales` gives the floats.

    Attributes:
        weight: The weight, as int8.
        bias: The bias, as whole numbers in float64.
        scales: The float32 scale of each output channel.
    """

    weight: np.ndarray
    bias: np.ndarray
    scales: np.ndarray


def scales_of(weight: np.ndarray) -> np.ndarray:
    """Return each output channel's scale, its largest absolute weight over `LARGEST`, as (outputs, 1, ...).

    `weight` has its output channels first. The scale is the step size of its int8 form, and `LARGEST` is the largest
    integer that a weight may become.
    """
    other_axes = tuple(range(1, weight.ndim))
    return np.abs(weight).max(axis=other_axes, keepdims=True) / np.float32(LARGEST)


def multiples(weight: np.ndarray) -> np.ndarray:
    """Return each weight divided by its channel's scale, rounded to int8. A channel of zeros stays zero.

    `weight` has its output channels first. A channel's scale is its largest absolute weight over `LARGEST`.
    """
    with np.errstate(all="ignore"):
        rounded = np.rint(weight / scales_of(weight))
        return np.nan_to_num(rounded).astype(np.int8)


def is_rounded(weight: np.ndarray) -> bool:
    """Return whether a weight has at least two axes and is already quantised, so that int8 holds it exactly.

    A quantised graph stores floats, but those of each output channel are whole multiples of one scale.
    """
    if weight.ndim <= 1:
        return False
    # The first channel alone is enough to reject most weights, and is quick to check.
    return survives_rounding(weight[:1]) and survives_rounding(weight)


def survives_rounding(weight: np.ndarray) -> bool:
    """Return whether converting a weight to int8 and back gives exactly the same values."""
    return np.array_equal(multiples(weight) * scales_of(weight), weight)


def integers(weight: np.ndarray, bias: np.ndarray) -> Integers:
    """Return a layer's weight and bias as integer multiples of each output channel's scale.

    `weight` has its output channels first. A channel's scale is its largest absolute weight over `LARGEST`.
    `LARGEST` is the largest integer that a weight may become. A channel whose weights are all zero takes its absolute
    bias as its scale, which keeps that bias exact, or 1 if the bias is zero too.
    """
    weight_scales = scales_of(weight).ravel()
    fallback_scales = np.where(bias == 0, 1, np.abs(bias))
    scales = np.where(weight_scales > 0, weight_scales, fallback_scales).astype(np.float32)
    integer_bias = np.rint(bias / scales.astype(np.float64))
    return Integers(multiples(weight), integer_bias, scales)


def weight_and_bias(graph: Graph, node: Node) -> tuple[np.ndarray, np.ndarray]:
    """Return views of the weight and bias of a dense layer or convolution. A missing bias is a new array of zeros."""
    weight = graph.array(node.inputs[1])  # the inputs are the data, the weight and any bias
    has_bias = len(node.inputs) > 2
    bias = graph.array(node.inputs[2]) if has_bias else np.zeros(len(weight), np.float32)
    return weight, bias


def fits_integer_arithmetic(weight: np.ndarray, bias: np.ndarray) -> bool:
    """Return whether a layer's weight is quantised, and its sums over an input of bytes cannot overflow 32 bits.

    The integer bias and the sum of the products may each reach LARGEST_PART, half of the largest int32. MOST_TERMS is
    how many products of a byte and a weight are sure to fit in that.
    """
    terms_per_output = weight[0].size  # the fan-in, since the output channels come first
    if terms_per_output > MOST_TERMS or not is_rounded(weight):
        return False
    largest_bias = np.abs(integers(weight, bias).bias).max()
    return bool(largest_bias < LARGEST_PART)


def integer_layers(graph: Graph) -> dict[str, int]:
    """Find the dense layers and convolutions that can run in integer arithmetic.

    Such a layer has a quantised input and a quantised weight, and its sums fit in 32 bits.

    Returns:
        By each such node's name, the zero point of its input, which is the byte that stands for 0.
    """
    tensor_zero_points: dict[str, int] = {}
    layer_zero_points: dict[str, int] = {}
    for node in graph.nodes:
        if node.op == "Quantize":
            tensor_zero_points[node.outputs[0]] = node.attributes["zero"]
            continue
        zero_point = tensor_zero_points.get(node.inputs[0])
        if zero_point is None:
            continue
        if node.op in KEEP_BYTES:  # it only passes values on, as a max pool does, so its output is quantised too
            tensor_zero_points[node.outputs[0]] = zero_point
        elif node.op in LINEAR and fits_integer_arithmetic(*weight_and_bias(graph, node)):
            layer_zero_points[node.name] = zero_point
    return layer_zero_points
