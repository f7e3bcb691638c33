"""A 3-D classifier, which tells balls, hollow shells, cubes and rods apart in noisy volumes."""

import numpy as np

import tipe
from tipe import nn

SIDE = 24
CLASSES = ["ball", "shell", "cube", "rod"]

model = tipe.Model(
    [
        [nn.Conv3d(8, 3, padding=1, bias=False), nn.BatchNorm(), nn.ReLU(), nn.MaxPool3d(2)],
        [nn.Conv3d(16, 3, padding=1, bias=False), nn.BatchNorm(), nn.ReLU(), nn.MaxPool3d(2)],
        [nn.Conv3d(32, 3, padding=1, bias=False), nn.BatchNorm(), nn.ReLU(), nn.GlobalAvgPool3d()],
        [nn.Flatten(), nn.Dense(len(CLASSES))],
    ],
    input_shape=(1, SIDE, SIDE, SIDE),
)
trainer = tipe.Trainer(model, tipe.Adam(5e-3))


def volumes(count: int, seed: int) -> tipe.data.Dataset:
    """Return noisy volumes, each with one solid of a random class, size and place."""
    random = np.random.default_rng(seed)
    labels = random.integers(len(CLASSES), size=count)
    voxels = random.standard_normal((count, 1, SIDE, SIDE, SIDE), np.float32) / 2
    for volume, label in zip(voxels, labels, strict=True):
        centre = random.uniform(8, SIDE - 8, (3, 1, 1, 1))
        offsets = (np.indices((SIDE, SIDE, SIDE)) - centre) / random.uniform(4, 7)
        distance = np.linalg.norm(offsets, axis=0)
        ball = distance < 1
        shell = ball & (distance > 0.6)
        cube = abs(offsets).max(axis=0) < 0.8
        rod = np.linalg.norm(random.permutation(offsets)[:2], axis=0) < 0.5
        volume += [ball, shell, cube, rod][label]
    return tipe.data.Dataset(voxels, labels, CLASSES)


def main(count: int = 2000, epochs: int = 10) -> None:
    trainer.fit(
        volumes(count, seed=0), epochs, batch_size=32, validation=volumes(count // 10, seed=1), best="best.tipe"
    )
    best = tipe.load("best.tipe")
    result = best.evaluate(volumes(count // 4, seed=2))
    print(f"Accuracy {result.accuracy:.1%}. Confusion matrix, for {', '.join(CLASSES)}:\n{result.confusion}")
    tipe.save(best, "volumes.onnx")


if __name__ == "__main__":
    main()
