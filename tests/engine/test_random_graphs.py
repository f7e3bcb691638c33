"""The planner against PyTorch in float64, on networks that nobody would write."""

import numpy as np
import pytest

import tipe
from tests.helpers.common import assert_close, by_engine, by_runtime
from tipe.engine import Engine

torch = pytest.importorskip("torch")
RandomGraph = pytest.importorskip("tests.helpers.random_graphs").RandomGraph


@pytest.fixture(autouse=True)
def poisoned_arena(monkeypatch):
    """A kernel that reads what no other has written then gives NaN."""
    plan = Engine.plan

    def poisoned(engine, *arguments):
        found = plan(engine, *arguments)
        cache = engine.cache
        cache.arena[:], cache.prepared = np.nan, None
        if "gradients" in vars(cache):
            for span in engine.graph.spans.values():
                cache.gradients[span][:1] = np.nan if span.stop <= engine.graph.ends["parameter"] else 0
        return found

    monkeypatch.setattr(Engine, "plan", poisoned)


@pytest.mark.parametrize("first_seed", range(0, 120, 30))
def test_outputs_and_gradients(first_seed, isa):
    for seed in range(first_seed, first_seed + 30):
        samples = [2, 5, 16, 19, 37][seed % 5]
        graph = RandomGraph(seed, samples if seed % 3 == 0 else None)
        tipe.set_num_threads(graph.number(1, 3))
        inputs = graph.inputs(samples)
        expected = graph.twin(inputs)[0]
        for way in [by_engine] if graph.samples else [by_engine, by_runtime]:
            for ours, theirs in zip(way(graph.model, *inputs), expected, strict=True):
                assert_close(ours, theirs.detach().numpy(), 1e-4, f"an output of graph {seed}, {way.__name__}")

        labels, (outputs, parameters) = np.arange(samples) % 3, graph.twin(inputs, training=True)
        torch.nn.functional.cross_entropy(outputs[0], torch.from_numpy(labels)).backward()
        reached = {name: weight.grad.numpy() for name, weight in parameters.items() if weight.grad is not None}
        frozen = [name for name in list(reached)[:-2] if graph.random.random() < 0.2]
        trainer = tipe.Trainer(graph.model, freeze=frozen + list(parameters.keys() - reached.keys()))
        gradients = trainer.gradients(inputs if len(inputs) > 1 else inputs[0], labels)
        assert gradients.keys() == reached.keys() - set(frozen)
        scale = max(np.abs(slope).max() for slope in reached.values())
        for name, slope in gradients.items():
            assert np.abs(slope - reached[name]).max() <= 1e-4 * scale, f"the gradient of {name} in graph {seed}"
