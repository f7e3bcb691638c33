"""A variational autoencoder on MNIST: two models, one objective, and noise.

It writes vae.png, which has some test digits, their reconstructions, and digits decoded from random codes.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import tipe
from tipe import nn

MNIST = Path(__file__).parents[1] / "datasets/mnist"
CODE_SIZE = 16

encoder = tipe.Model(
    [
        [nn.Conv2d(16, 4, stride=2, padding=1), nn.BatchNorm(), nn.ReLU()],
        [nn.Conv2d(32, 4, stride=2, padding=1), nn.BatchNorm(), nn.ReLU()],
        [nn.Flatten(), nn.Dense(2 * CODE_SIZE, init="glorot")],
    ],
    input_shape=(1, 28, 28),
)
decoder = tipe.Model(
    [
        [nn.Dense(32 * 7 * 7), nn.ReLU(), nn.Reshape((32, 7, 7))],
        [nn.ConvTranspose2d(16, 4, stride=2, padding=1), nn.BatchNorm(), nn.ReLU()],
        [nn.ConvTranspose2d(1, 4, stride=2, padding=1), nn.Sigmoid()],
    ],
    input_shape=(CODE_SIZE,),
    seed=1,
)


def negative_elbo(images: nn.Symbol) -> dict[str, nn.Symbol]:
    """Return each image's reconstruction error plus its code's divergence from a standard normal distribution."""
    mean, log_variance = nn.split(encoder(images), 2)
    code = mean + (log_variance / 2).exp() * nn.noise(mean.shape)
    error = tipe.BinaryCrossEntropy()(decoder(code), images) * 28 * 28
    divergence = (mean**2 + log_variance.exp() - 1 - log_variance).sum() / 2
    return {"loss": error + divergence, "divergence": divergence}


trainer = tipe.Trainer([encoder, decoder], tipe.Adam(2e-3), objective=negative_elbo)


def main(source: Path | str = MNIST, epochs: int = 15) -> None:
    data = tipe.data.load(source)
    trainer.fit((data.train.images,), epochs)
    print(f"Negative ELBO on the test images: {trainer.evaluate((data.test.images,)).loss:.1f} nats")

    originals = data.test.images[:16]
    means = encoder.predict(originals)[:, :CODE_SIZE]
    random_codes = np.random.default_rng(0).normal(size=means.shape)
    rows = [originals / 255, decoder.predict(means), decoder.predict(random_codes)]
    plt.imsave("vae.png", np.block([list(row[:, 0]) for row in rows]), cmap="gray")


if __name__ == "__main__":
    main()
