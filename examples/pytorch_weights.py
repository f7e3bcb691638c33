"""Weights move from PyTorch to tipe, are trained there, and move back. This one needs `pip install torch`.

Give each layer the name that it has in PyTorch. The shapes are the same already.
"""

from collections import OrderedDict
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

import tipe
from tipe import nn

MNIST = Path(__file__).parents[1] / "datasets/mnist"

module = torch.nn.Sequential(
    OrderedDict(
        conv=torch.nn.Conv2d(1, 16, 5),
        norm=torch.nn.BatchNorm2d(16),
        relu=torch.nn.ReLU(),
        pool=torch.nn.MaxPool2d(2),
        flatten=torch.nn.Flatten(),
        head=torch.nn.Linear(16 * 12 * 12, 10),
    )
).eval()
model = tipe.Model(
    [
        nn.Conv2d(16, 5, name="conv"),
        nn.BatchNorm(name="norm"),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dense(10, name="head"),
    ],
    input_shape=(1, 28, 28),
)


def largest_difference(images: np.ndarray) -> float:
    """Return how far apart the two frameworks' logits are."""
    with torch.no_grad():
        return float(np.abs(module(torch.from_numpy(images) / 255).numpy() - model.predict(images)).max())


def main(source: Path | str = MNIST, epochs: int = 2) -> None:
    data = tipe.data.load(source)
    images = data.test.images[:1000].copy()
    model.load_state_dict(module.state_dict())
    print(f"From PyTorch: the logits differ by {largest_difference(images):.0e}")

    tipe.Trainer(model).fit(data.train, epochs)
    print(f"Trained in tipe: accuracy {model.evaluate(data.test).accuracy:.1%}")

    module.load_state_dict({name: torch.from_numpy(array) for name, array in model.state_dict().items()})
    print(f"Back in PyTorch: the logits differ by {largest_difference(images):.0e}")

    tipe.save(model, "model.safetensors")  # which has the same tensors, for a program that does not import tipe
    module.load_state_dict(safetensors.torch.load_file("model.safetensors"))


if __name__ == "__main__":
    main()
