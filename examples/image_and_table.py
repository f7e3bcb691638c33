"""Two inputs and two heads: from a digit's image and a row of numbers, predict the digit and a price.

The made-up price is the digit times a quantity, less a discount, so it needs both inputs.
"""

from pathlib import Path

import numpy as np

import tipe
from tipe import nn

MNIST = Path(__file__).parents[1] / "datasets/mnist"


def two_heads(image: nn.Symbol, table: nn.Symbol) -> tuple[nn.Symbol, nn.Symbol]:
    """Return the digit's logits, from the image, and the price, from the image and the table."""
    features = nn.Sequential(
        [nn.Conv2d(16, 5), nn.ReLU(), nn.MaxPool2d(2)],
        [nn.Conv2d(32, 5), nn.ReLU(), nn.MaxPool2d(2)],
        [nn.Flatten(), nn.Dense(64), nn.ReLU()],
    )(image)
    hidden = nn.Sequential(nn.Dense(64), nn.ReLU())(nn.concat([features, table]))
    return nn.Dense(10, name="digit")(features), nn.Dense(1, name="price")(hidden)


model = tipe.Model(two_heads, input_shape=[(1, 28, 28), (2,)])


def with_table(data: tipe.data.Dataset) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return ([images, table], [digits, prices]), where the table has a quantity and a discount for each image."""
    table = np.random.default_rng(len(data)).uniform(0, 2, (len(data), 2))
    prices = data.labels * table[:, 0] - table[:, 1]
    return [data.images, table], [data.labels, prices]


def main(source: Path | str = MNIST, epochs: int = 6) -> None:
    data = tipe.data.load(source)
    losses = [tipe.CrossEntropy(), tipe.Huber()]
    trainer = tipe.Trainer(model, tipe.Adam(3e-3), loss=losses, loss_weights=[1, 0.5], schedule=tipe.Schedule("cosine"))
    trainer.fit(with_table(data.train), epochs)

    digit, price = model.evaluate(with_table(data.test))
    print(f"Digit: accuracy {digit.accuracy:.1%}. Price: mean error {price.mae:.2f}, R² {price.r2:.3f}")
    tipe.save(model, "image_and_table.onnx")


if __name__ == "__main__":
    main()
