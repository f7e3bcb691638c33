"""A DCGAN on MNIST: two trainers that take turns in your own loop, saved together in one file.

It writes dcgan.png, with generated digits. If it is killed, run it again: it goes on from dcgan.tipe, and ends with
exactly the same weights.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import tipe
from tipe import nn

MNIST = Path(__file__).parents[1] / "datasets/mnist"
CHECKPOINT = Path("dcgan.tipe")
NOISE_SIZE = 64
BATCH_SIZE = 64

generator = tipe.Model(
    [
        [nn.Dense(64 * 7 * 7, bias=False), nn.Reshape((64, 7, 7)), nn.BatchNorm(), nn.ReLU()],
        [nn.ConvTranspose2d(32, 4, stride=2, padding=1, bias=False), nn.BatchNorm(), nn.ReLU()],
        [nn.ConvTranspose2d(1, 4, stride=2, padding=1, init="glorot"), nn.Sigmoid()],
    ],
    input_shape=(NOISE_SIZE,),
)
critic = tipe.Model(
    [
        [nn.Conv2d(16, 4, stride=2, padding=1), nn.LeakyReLU(0.2)],
        [nn.Conv2d(32, 4, stride=2, padding=1, bias=False), nn.BatchNorm(), nn.LeakyReLU(0.2)],
        [nn.Flatten(), nn.Dense(1, init="glorot")],
    ],
    input_shape=(1, 28, 28),
    seed=1,
)
cross_entropy = tipe.BinaryCrossEntropy()


def judging(images: nn.Symbol, noise: nn.Symbol) -> nn.Symbol:
    """Return the critic's loss: it should give 1 for real images, and 0 for generated ones."""
    fakes = generator(noise, training=True)
    return cross_entropy(critic(images), 1) + cross_entropy(critic(fakes), 0)


def fooling(noise: nn.Symbol) -> nn.Symbol:
    """Return the generator's loss: the critic should take its images for real."""
    return cross_entropy(critic(generator(noise), training=True), 1)


# Each trainer changes only the model that it is given. The other stays fixed, even with training=True.
judge = tipe.Trainer(critic, tipe.Adam(5e-4, betas=(0.5, 0.999)), objective=judging)
forger = tipe.Trainer(generator, tipe.Adam(1e-3, betas=(0.5, 0.999)), objective=fooling)


def main(source: Path | str = MNIST, steps: int = 6000, save_every: int = 500) -> None:
    images = tipe.data.load(source).train.images
    trainers = {"judge": judge, "forger": forger}
    if CHECKPOINT.exists():
        tipe.restore(trainers, CHECKPOINT)

    for step in range(forger.steps, steps):
        random = np.random.default_rng(step)  # so that a resumed run draws the same batches
        noise = random.standard_normal((BATCH_SIZE, NOISE_SIZE), np.float32)
        critic_loss = judge.step(images[random.integers(len(images), size=BATCH_SIZE)], noise)
        generator_loss = forger.step(noise)
        if forger.steps % save_every == 0:
            tipe.save(trainers, CHECKPOINT)
            print(f"step {forger.steps}: critic {critic_loss:.3f}, generator {generator_loss:.3f}", flush=True)

    digits = generator.predict(np.random.default_rng(0).normal(size=(64, NOISE_SIZE)))
    plt.imsave("dcgan.png", np.block([list(row) for row in digits.reshape(4, 16, 28, 28)]), cmap="gray")


if __name__ == "__main__":
    main()
