"""A 1-D classifier, which tells sine, square, triangle and sawtooth waves apart, at any pitch and under noise."""

import numpy as np

import tipe
from tipe import nn

LENGTH = 256
CLASSES = ["sine", "square", "triangle", "sawtooth"]

model = tipe.Model(
    [
        [nn.Conv1d(16, 9, padding="same", bias=False), nn.BatchNorm(), nn.ReLU(), nn.MaxPool1d(2)],
        [nn.Conv1d(32, 9, padding="same", bias=False), nn.BatchNorm(), nn.ReLU(), nn.MaxPool1d(2)],
        [nn.Conv1d(32, 9, padding="same", bias=False), nn.BatchNorm(), nn.ReLU(), nn.GlobalAvgPool1d()],
        [nn.Flatten(), nn.Dense(len(CLASSES))],
    ],
    input_shape=(1, LENGTH),
)


def signals(count: int, seed: int) -> tipe.data.Dataset:
    """Return noisy waves of random classes, pitches and phases."""
    random = np.random.default_rng(seed)
    labels = random.integers(len(CLASSES), size=count)
    phase = (random.uniform(3, 12, (count, 1)) * np.linspace(0, 1, LENGTH) + random.random((count, 1))) % 1
    shapes = [np.sin(2 * np.pi * phase), np.sign(0.5 - phase), 4 * abs(phase - 0.5) - 1, 2 * phase - 1]
    waves = np.choose(labels[:, None], shapes) * random.uniform(0.7, 1.3, (count, 1))
    return tipe.data.Dataset((waves + random.normal(0, 0.25, waves.shape))[:, None], labels, CLASSES)


def main(count: int = 10_000, epochs: int = 10) -> None:
    trainer = tipe.Trainer(model, tipe.AdamW(5e-3), schedule=tipe.Schedule("cosine"))
    trainer.fit(signals(count, seed=0), epochs)
    result = model.evaluate(signals(1000, seed=1))
    print(f"Accuracy {result.accuracy:.1%}. Confusion matrix, for {', '.join(CLASSES)}:\n{result.confusion}")
    tipe.save(model, "signals.onnx")


if __name__ == "__main__":
    main()
