"""A siamese network, which tells whether two images show the same digit. Both go through one encoder."""

from pathlib import Path

import numpy as np

import tipe
from tipe import nn

MNIST = Path(__file__).parents[1] / "datasets/mnist"

encoder = tipe.Model(
    [
        [nn.Conv2d(16, 5), nn.ReLU(), nn.MaxPool2d(2)],
        [nn.Conv2d(32, 5), nn.ReLU(), nn.MaxPool2d(2)],
        [nn.Flatten(), nn.Dense(32)],
    ],
    input_shape=(1, 28, 28),
)


def compare(left: nn.Symbol, right: nn.Symbol) -> nn.Symbol:
    """Return the probability that two images show the same digit."""
    difference = abs(encoder(left) - encoder(right))
    return nn.Sigmoid()(nn.Dense(1)(difference))


siamese = tipe.Model(compare, input_shape=[(1, 28, 28), (1, 28, 28)])


def pairs(data: tipe.data.Dataset) -> tuple[list[np.ndarray], np.ndarray]:
    """Return each image beside another, of which about half show the same digit, and whether each pair does."""
    random = np.random.default_rng(0)
    by_digit = np.argsort(data.labels, kind="stable")
    partners = np.where(random.random(len(data)) < 0.5, np.roll(by_digit, 1), random.permutation(len(data)))
    are_same = data.labels[by_digit] == data.labels[partners]
    return [data.images[by_digit], data.images[partners]], are_same


def main(source: Path | str = MNIST, epochs: int = 5) -> None:
    data = tipe.data.load(source)
    trainer = tipe.Trainer(siamese, tipe.Adam(3e-3), loss=tipe.BinaryCrossEntropy(), schedule=tipe.Schedule("cosine"))
    trainer.fit(pairs(data.train), epochs)

    images, are_same = pairs(data.test)
    print(f"Right on {np.mean((siamese.predict(*images)[:, 0] > 0.5) == are_same):.1%} of the test pairs")
    tipe.save(encoder, "encoder.onnx")  # it was trained too, since it shares its weights with the siamese network


if __name__ == "__main__":
    main()
