"""What surrounds the step: importing, `fit`, augmentation, and memory."""

import resource
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import tipe
from benchmarks.nets import PHOTO, tipe_model
from benchmarks.race import Runner, race
from benchmarks.report import MNIST, fresh, heading, row

IMPORTS = ("import tipe", "from tipe import Model, Trainer, zoo", "import numpy")
TIMED = "import time; start = time.perf_counter(); {}; print(time.perf_counter() - start)"


def medians(rounds: int, *actions: Callable[[], Any]) -> list[float]:
    """The seconds that each action takes, turn about."""
    times = np.zeros((rounds, len(actions)))
    for turn, which in np.ndindex(times.shape):
        start = time.perf_counter()
        actions[which]()
        times[turn, which] = time.perf_counter() - start
    return np.median(times, axis=0).tolist()


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main() -> None:
    heading(["what", "result"], "torch")
    seconds = [[float(fresh("-c", TIMED.format(line))[0]) for line in IMPORTS] for _ in range(15)]
    for line, median in zip(IMPORTS, np.median(seconds, axis=0), strict=True):
        row(f"`{line}`", f"{median:.3f} s")
    for net in ("lenet5", "vgg7", "resnet20"):
        ours, theirs = race([Runner(name, net, 64) for name in ("tipe", "torch")], rounds=2)
        row(f"peak memory, `{net}`", f"{ours.peak_mb:.0f} MB; torch {theirs.peak_mb:.0f} MB")

    data, peaks = tipe.data.load(MNIST).train, []
    trainer = tipe.Trainer(tipe.zoo.lenet5(), schedule=tipe.Schedule())
    trainer.fit(data, 11, progress=False, on_epoch=lambda _: peaks.append(peak_mb()))
    row(
        "peak memory, `lenet5` on MNIST",
        f"{peaks[0]:.1f} MB after 938 steps, {peaks[-1]:.1f} MB after {trainer.steps:,}",
    )

    batches = [(data.images[i : i + 64] / np.float32(255), data.labels[i : i + 64]) for i in range(0, len(data), 64)]
    with tempfile.TemporaryDirectory() as folder:
        bare, fit = medians(
            9,
            lambda: [trainer.step(*batch) for batch in batches],
            lambda: trainer.fit(data, len(trainer.history) + 1, checkpoint=f"{folder}/run.tipe", progress=False),
        )
    row("`fit` with checkpoints, over the bare steps of `lenet5`", f"{fit / bare - 1:+.1%}")

    trainer, augment = tipe.Trainer(tipe.zoo.mnist_cnn()), tipe.Augment(2, True, 15, 0.1, 0.5)
    step, augmenting = medians(100, lambda: trainer.step(*batches[0]), lambda: augment(data.images[:64]))
    row("all augmentations, as a share of a `mnist_cnn` step", f"{augmenting / step:.1%}")

    random = np.random.default_rng(0)
    photos, labels = random.integers(0, 256, (128, *PHOTO), np.uint8), random.integers(0, 10, 128)
    batches = [(photos[i : i + 32] / np.float32(255), labels[i : i + 32]) for i in range(0, 128, 32)]
    for net in ("mobilenetv3_small_100", "resnet18"):
        model, gentle = tipe_model(f"{net}@224").with_head(10), tipe.Adam(1e-5)
        plain = tipe.Trainer(model, gentle)
        trainer = tipe.Trainer(model, gentle, augment=tipe.Augment(8, True, 15, 0.1, 0.5, crop=0.4))
        bare, fit = medians(
            5,
            lambda plain=plain: [plain.step(*batch) for batch in batches],
            lambda trainer=trainer: trainer.fit((photos, labels), len(trainer.history) + 1, 32, progress=False),
        )
        row(f"`fit` with all augmentations at 224 pixels, over the bare steps of `{net}`", f"{fit / bare - 1:+.1%}")


if __name__ == "__main__":
    main()
