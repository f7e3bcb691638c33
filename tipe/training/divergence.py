"""Finds where a step first went to NaN or an infinity, and says so."""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from tipe.engine import PlanCache
from tipe.errors import DivergedError
from tipe.graph import nodes_needed_for
from tipe.training.passes import Pass

FLOATS_AT_ONCE = 2**24  # of the activations that are kept to be looked at, which bounds the memory that this takes


def first_non_finite_layer(work: Pass) -> str | None:
    """Run a batch forward again, and return a phrase for the first layer whose output is not finite, if any is not."""
    graph = work.engine.graph
    shapes = work.engine.shapes
    job = work.job
    assert job.loss
    inputs = work.arrays[: len(job.inputs or graph.inputs)]
    nodes = nodes_needed_for(graph.nodes, job.loss.outputs(graph, shapes).values(), job.inputs or ())
    while nodes and work.count:
        sizes = np.cumsum([work.count * math.prod(shapes[node.outputs[0]]) for node in nodes])
        group_size = max(1, int(np.count_nonzero(sizes <= FLOATS_AT_ONCE)))
        group = nodes[:group_size]
        plan = work.plan(replace(job, outputs=tuple(node.outputs[0] for node in group), loss=None))
        plan.run(inputs, range(work.count))
        for node, output in zip(group, plan.outputs, strict=True):
            if not np.isfinite(output).all():
                return f"the output of {node.name!r}"
        nodes = nodes[group_size:]
    return None


def first_non_finite_gradient(cache: PlanCache, live: Collection[str]) -> str | None:
    """Return a phrase for the last parameter whose gradient is not finite, which the backward pass reaches first."""
    for name in reversed(cache.layout.names("parameter")):
        if name in live and not np.isfinite(cache.layout.array(name, cache.gradients)).all():
            return f"the gradient of {name!r}"
    return None


def diverged(what: str, step: int, learning_rate: float, first: str | None) -> DivergedError:
    """Return the error for a run in which `what` is no longer finite. `first` is where that began, if it is known."""
    origin = f", first in {first}" if first else ""
    return DivergedError(
        f"{what} became NaN or infinite at step {step}{origin}, with a learning rate of {learning_rate:g}. Try a lower "
        "rate, a warm-up or gradient clipping, and check that the inputs are on a scale of about 1"
    )
