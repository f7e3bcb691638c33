"""Super-resolution: a network learns to make digits four times as large, and is scored by its PSNR.

It then enlarges a strip of twelve digits, of a size that it was not trained on, and writes that to enlarged/.
"""

from pathlib import Path

import numpy as np

import tipe
from tipe import nn

MNIST = Path(__file__).parents[1] / "datasets/mnist"
FACTOR = 4

model = tipe.Model(
    [
        [nn.Conv2d(64, 3, padding=1), nn.ReLU()],
        [[nn.Conv2d(32, 3, padding=1), nn.ReLU()] for _ in range(3)],
        [nn.Conv2d(FACTOR**2, 3, padding=1, init="glorot"), nn.PixelShuffle(FACTOR)],
    ],
    input_shape=(1, 7, 7),
)


def shrunk(images: np.ndarray) -> np.ndarray:
    """Return 28x28 images at 7x7, in which each pixel is the mean of a block."""
    return images.reshape(-1, 1, 7, FACTOR, 7, FACTOR).mean(axis=(3, 5)).round().astype(np.uint8)


def main(source: Path | str = MNIST, epochs: int = 12) -> None:
    data = tipe.data.load(source)
    trainer = tipe.Trainer(model, tipe.Adam(3e-3), schedule=tipe.Schedule("cosine", warmup=0.1))
    trainer.fit((shrunk(data.train.images), data.train.images), epochs)

    test = (shrunk(data.test.images), data.test.images)
    interpolation = tipe.Model([nn.Upsample(FACTOR, "bilinear")], input_shape=(1, 7, 7))
    print(f"PSNR: {model.evaluate(test).psnr:.1f} dB, against {interpolation.evaluate(test).psnr:.1f} dB for bilinear")

    strip = np.hstack(shrunk(data.test.images[:12])[:, 0])
    (record,) = model.predict_files(strip, out="enlarged")
    print(f"Wrote {record['output']}")


if __name__ == "__main__":
    main()
