"""Adversarial images: the gradient of the loss by the pixels shows how to fool a classifier, with a faint change.

It writes adversarial.png, with some digits above their changed versions.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import tipe

MNIST = Path(__file__).parents[1] / "datasets/mnist"
EPSILON = 0.15  # the most that a pixel may change, on a scale from 0 to 1
ATTACK_STEPS = 10


def attacked(model: tipe.Model, images: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the images after projected gradient ascent on the model's loss, each pixel within EPSILON of its own."""
    changed = images
    for _ in range(ATTACK_STEPS):
        _, (slope, _) = tipe.grad(lambda x, y: tipe.CrossEntropy()(model(x), y), changed, labels)
        changed = changed + EPSILON / 4 * np.sign(slope)
        changed = changed.clip(images - EPSILON, images + EPSILON).clip(0, 1)
    return changed


def main(source: Path | str = MNIST, epochs: int = 3) -> None:
    data = tipe.data.load(source)
    model = tipe.zoo.lenet5()
    tipe.Trainer(model, tipe.Adam(3e-3)).fit(data.train, epochs)

    images = data.test.images[:1000] / 255
    labels = data.test.labels[:1000]
    changed = attacked(model, images, labels)
    before = model.evaluate((images, labels)).accuracy
    print(
        f"Accuracy: {before:.1%} on the test digits, and {model.evaluate((changed, labels)).accuracy:.1%} once changed"
    )
    plt.imsave("adversarial.png", np.block([list(images[:16, 0]), list(changed[:16, 0])]), cmap="gray")


if __name__ == "__main__":
    main()
