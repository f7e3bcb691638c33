"""A layer and an optimiser of your own: generalised-mean pooling, which learns its exponent, trained by Lion."""

from pathlib import Path

import numpy as np

import tipe
from tipe import nn

MNIST = Path(__file__).parents[1] / "datasets/mnist"
BATCH_SIZE = 64


class GeneralizedMean(nn.Layer, stem="gem"):
    """Pools each channel to `mean(x**p) ** (1 / p)`, which is its mean for p = 1, and nears its maximum as p grows."""

    exponent: float = 3.0

    def build(self, x: nn.Symbol, name: str) -> nn.Symbol:
        p = nn.parameter(self.exponent, name="exponent")
        return (x.maximum(1e-3) ** p).mean((2, 3)) ** (1 / p)


class Lion:
    """Turns gradients into Lion's updates: the sign of a blend of each gradient and its running average."""

    def __init__(self) -> None:
        self.averages: dict[str, np.ndarray] = {}

    def updates(self, gradients: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        directions = {}
        for name, gradient in gradients.items():
            average = self.averages.get(name, np.zeros_like(gradient))
            directions[name] = np.sign(0.9 * average + 0.1 * gradient)
            self.averages[name] = 0.99 * average + 0.01 * gradient
        return directions


def main(source: Path | str = MNIST, steps: int = 4000) -> None:
    data = tipe.data.load(source)
    layers = [
        [nn.Conv2d(16, 5), nn.BatchNorm(), nn.ReLU(), nn.MaxPool2d(2)],
        [nn.Conv2d(64, 5, stride=2), nn.BatchNorm(), nn.ReLU()],
        [GeneralizedMean(), nn.Flatten(), nn.Dense(10)],
    ]
    model = tipe.Model(layers, input_shape=(1, 28, 28))

    # Plain SGD subtracts whatever it is given, times the scheduled learning rate.
    trainer = tipe.Trainer(model, tipe.SGD(2e-3), schedule=tipe.Schedule("cosine"), total_steps=steps)
    lion = Lion()
    random = np.random.default_rng(0)
    for _ in range(steps):
        rows = random.integers(len(data.train), size=BATCH_SIZE)
        gradients = trainer.gradients(data.train.read(rows), data.train.labels[rows])
        trainer.apply(lion.updates(gradients))

    exponent = model.parameters()["gem1.exponent"]
    print(f"Accuracy {model.evaluate(data.test).accuracy:.1%}; the pooling's exponent went from 3 to {exponent:.2f}")


if __name__ == "__main__":
    main()
