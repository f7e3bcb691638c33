"""Runs one op forward and backward."""

import numpy as np

import tipe
from tests.helpers.common import by_engine, by_runtime
from tests.helpers.op_table import NOT_EXPORTED
from tipe.ops import OPS, Builder


class Rig:
    """A model of one op, perhaps with a ReLU to fuse. Each input is multiplied by a weight of ones,
    whose gradient is thus x * dx, summed over the batch."""

    def __init__(self, case, samples, seed, relu=False):
        self.case, self.relu, self.random = case, relu, np.random.default_rng(seed)
        builder, names = Builder(), []
        for i, shape in enumerate(case.shapes):
            probe = builder.store(f"probe{i}", np.ones(shape), "parameter")
            names.append(builder.add(OPS["Mul"](), builder.input(f"x{i}", shape), probe, name="probed"))
        names += [builder.store(f"w{i}", self.draw(shape), "parameter") for i, shape in enumerate(case.weights)]
        for i in range(case.statistics):
            names.append(builder.store(f"s{i}", self.random.uniform(0.5, 2, case.weights[0]), "statistic"))
        self.op = case.for_batch(samples) if case.for_batch else case.op
        y = builder.add(self.op, *names, name="op")
        self.model = tipe.Model.of(builder.finish([builder.add(OPS["Relu"](), y, name="relu") if relu else y]))
        self.inputs = [self.draw((samples, *shape)) for shape in case.shapes]

    def draw(self, shape):
        values = self.random.uniform(0.3, 3, shape) if self.case.positive else self.random.normal(0, 2, shape)
        return np.asarray(np.rint(values) if self.case.whole else values, np.float32)

    def reference(self, training=False, rectify=True, **changed):
        tensors = self.model.parameters() | self.model.statistics()
        tensors = {name: array.astype(np.float64) for name, array in tensors.items()} | changed
        inputs = [x * tensors.pop(f"probe{i}") for i, x in enumerate(self.inputs)]
        y = ((training and self.case.training) or self.case.reference)(*inputs, *tensors.values())
        return np.maximum(y, 0) if self.relu and rectify else y

    def check_forward(self):
        room, expected = 1e-5 * max(np.abs(self.reference(rectify=False)).max(), 0.1), self.reference()
        for way in [by_engine] if self.op.kind in NOT_EXPORTED else [by_engine, by_runtime]:
            assert np.abs(way(self.model, *self.inputs)[0] - expected).max() <= room, way.__name__

    def check_gradients(self):
        """Against central differences of the reference, along random directions."""
        y = self.reference(training=True)
        # Rounding may flip a ReLU at its kink, so the loss is made flat there.
        firm = np.abs(z := self.reference(training=True, rectify=False)) > 1e-4 * np.abs(z).max() * self.relu
        targets = (y + firm * self.random.normal(size=y.shape) * (1 + np.abs(y).max())).astype(np.float32)
        trainer = tipe.Trainer(self.model, loss=tipe.MeanSquaredError())
        inputs = self.inputs if len(self.inputs) > 1 else self.inputs[0]
        gradients = trainer.gradients(inputs, targets)
        if self.case.constant:
            assert not any(gradient.any() for gradient in gradients.values())
            return
        slope = 2 * (y - targets) / y.size
        for name, weight in self.model.parameters().items():
            for _ in range(2):
                nudge = self.random.normal(size=weight.shape)
                up, down = (self.reference(True, **{name: weight + h * nudge}) for h in (1e-9, -1e-9))
                terms = slope * (up - down) / 2e-9
                room = 1e-4 * np.linalg.norm(terms) + 1e-5 * np.linalg.norm(slope) * (1 + np.abs(y).max())
                assert abs((gradients[name] * nudge).sum() - terms.sum()) <= room, name
