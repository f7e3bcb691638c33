"""SimCLR on MNIST: an encoder learns without labels, from a loss across the batch and batches that a generator makes.

It then classifies each test digit by the nearest of only 100 labelled ones.
"""

import functools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import tipe
from tipe import nn

MNIST = Path(__file__).parents[1] / "datasets/mnist"
BATCH_SIZE = 128
TEMPERATURE = 0.3

encoder = tipe.Model(
    [
        [nn.Conv2d(16, 3, padding=1, bias=False), nn.BatchNorm(), nn.ReLU(), nn.MaxPool2d(2)],
        [nn.Conv2d(32, 3, padding=1, bias=False), nn.BatchNorm(), nn.ReLU(), nn.MaxPool2d(2)],
        [nn.Conv2d(64, 3, bias=False), nn.BatchNorm(), nn.ReLU(), nn.GlobalAvgPool2d(), nn.Flatten()],
    ],
    input_shape=(1, 28, 28),
)
projector = tipe.Model([nn.Dense(64), nn.ReLU(), nn.Dense(32), nn.L2Normalize()], input_shape=(64,), seed=1)


def contrast(a: nn.Symbol, b: nn.Symbol) -> nn.Symbol:
    """Return the cross-entropy of picking each sample's partner in `b`, from all the other views of the batch."""
    similarities = nn.concat([nn.pairwise(a, a), nn.pairwise(a, b)]) / TEMPERATURE
    total = similarities.exp().sum() - math.exp(1 / TEMPERATURE)  # a view's similarity to itself is 1, and is left out
    return total.log() - (a * b).sum() / TEMPERATURE


def nt_xent(first_views: nn.Symbol, second_views: nn.Symbol) -> nn.Symbol:
    """Return SimCLR's loss, which draws the two views of an image together, and pushes all others away."""
    a = projector(encoder(first_views))
    b = projector(encoder(second_views))
    return (contrast(a, b) + contrast(b, a)) / 2


trainer = tipe.Trainer([encoder, projector], tipe.Adam(3e-3), objective=nt_xent)


def views(images: np.ndarray, epoch: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield an epoch's batches, as two random views of each image. They depend on the epoch alone."""
    augment = tipe.Augment(shift=3, rotate=20, scale=0.25, erase=0.5, crop=0.5)
    order = np.random.default_rng(epoch).permutation(len(images))
    for step in range(len(images) // BATCH_SIZE):
        batch = images[order[step * BATCH_SIZE : (step + 1) * BATCH_SIZE]]
        yield augment(batch, seed=2 * epoch, step=step), augment(batch, seed=2 * epoch + 1, step=step)


def few_shot_accuracy(data: tipe.data.Data) -> float:
    """Return the share of the test digits whose most similar one among 100 labelled digits has their class."""
    labelled, _ = data.train.split(1 - 100 / len(data.train))
    known = encoder.predict(labelled.images)
    queries = encoder.predict(data.test.images)
    nearest = (queries @ (known / np.linalg.norm(known, axis=1, keepdims=True)).T).argmax(axis=1)
    return float(np.mean(labelled.labels[nearest] == data.test.labels))


def main(source: Path | str = MNIST, epochs: int = 6) -> None:
    data = tipe.data.load(source)
    before = few_shot_accuracy(data)
    trainer.fit(functools.partial(views, data.train.images), epochs)
    print(f"Accuracy from 100 labels: {before:.1%} with random weights, and {few_shot_accuracy(data):.1%} after SimCLR")


if __name__ == "__main__":
    main()
