"""A zoo network as a jitted JAX training step, channels last, traced from its graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tipe.graph import Graph

PLAIN: dict[str, Callable[..., Any]] = {
    "Relu": jax.nn.relu,
    "Silu": jax.nn.silu,
    "HardSwish": jax.nn.hard_swish,
    "HardSigmoid": jax.nn.hard_sigmoid,
    "Sigmoid": jax.nn.sigmoid,
    "Add": jnp.add,
    "Mul": jnp.multiply,
    "Mean": partial(jnp.mean, axis=(1, 2), keepdims=True),
    "Reshape": lambda x: x.reshape(len(x), -1),
    "Concat": lambda *parts: jnp.concatenate(parts, -1),
}


def forward(graph: Graph, weights: dict[str, Any], statistics: dict[str, Any], images: Any) -> tuple[Any, Any]:
    values, updated = {"input": images.transpose(0, 2, 3, 1), **weights}, {}
    for node in graph.nodes:
        x, *rest = (values.get(name) for name in node.inputs)
        a = node.attributes
        pads = [a["padding"][::2], a["padding"][1::2]] if "padding" in a else []
        if node.op == "Conv":
            layout = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": a["groups"]}
            y = sum(rest[1:], lax.conv_general_dilated(x, rest[0], a["stride"], pads, **layout))
        elif node.op == "ConvTranspose":
            y = lax.conv_transpose(x, rest[0].swapaxes(2, 3), a["stride"], "VALID")
        elif node.op == "Dense":
            y = x @ rest[0] + rest[1]
        elif node.op == "MaxPool":
            y = lax.reduce_window(
                x, -jnp.inf, lax.max, (1, *a["kernel"], 1), (1, *a["stride"], 1), [(0, 0), *pads, (0, 0)]
            )
        elif node.op == "BatchNorm":
            mean, variance = x.mean((0, 1, 2)), x.var((0, 1, 2))
            y = (x - mean) * (lax.rsqrt(variance + a["epsilon"]) * rest[0]) + rest[1]
            for name, value in zip(node.inputs[3:], (mean, variance), strict=True):
                updated[name] = 0.9 * statistics[name] + 0.1 * value
        else:
            y = PLAIN[node.op](x, *rest)
        values[node.outputs[0]] = y
    return values[graph.outputs[0]], updated


def stepper(graph: Graph) -> Callable[[Any, Any], float]:
    def loss_of(weights: Any, statistics: Any, images: Any, labels: Any) -> tuple[Any, Any]:
        logits, updated = forward(graph, weights, statistics, images)
        logs = jax.nn.log_softmax(logits)
        loss = -jnp.take_along_axis(logs, labels[..., None], -1).mean()
        if labels.ndim > 1:  # masks
            chances, truth = jnp.exp(logs), jax.nn.one_hot(labels, logs.shape[-1])
            loss += 1 - ((2 * (chances * truth).sum((1, 2)) + 1) / ((chances + truth).sum((1, 2)) + 1)).mean()
        return loss, updated

    @partial(jax.jit, donate_argnums=0)
    def update(state: Any, images: Any, labels: Any) -> tuple[Any, Any]:
        weights, statistics, m, v, t = state
        (loss, statistics), g = jax.value_and_grad(loss_of, has_aux=True)(weights, statistics, images, labels)
        m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, m, g)
        v = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, v, g)
        rate = 1e-3 * jnp.sqrt(1 - 0.999**t) / (1 - 0.9**t)
        weights = jax.tree.map(lambda w, m, v: w - rate * m / (jnp.sqrt(v) + 1e-8), weights, m, v)
        return (weights, statistics, m, v, t + 1), loss

    weights = {name: jnp.array(graph.array(name).T) for name in graph.names("parameter")}
    statistics = {name: jnp.array(graph.array(name)) for name in graph.names("statistic")}
    state = (weights, statistics, *(jax.tree.map(jnp.zeros_like, weights) for _ in range(2)), np.float32(1))

    def step(images: Any, labels: Any) -> float:
        nonlocal state
        state, loss = update(state, images, labels)
        return float(loss)

    return step
