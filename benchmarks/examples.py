"""The training steps of four examples, and of a classifier that is written as an objective."""

import importlib.util
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import numpy as np

import tipe
from benchmarks.nets import tipe_model

FOLDER = Path(__file__).parents[1] / "examples"
BATCH_SIZES = {"vae": 64, "dcgan": 64, "simclr": 128, "volumes_3d": 32}


def example(name: str) -> ModuleType:
    """Return a fresh copy of an example's module, with untrained models."""
    spec = importlib.util.spec_from_file_location(name, FOLDER / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def example_batch(name: str, size: int, seed: int) -> tuple[np.ndarray, ...]:
    """Return random arrays of the shapes that an example's step takes."""
    random = np.random.default_rng(seed)
    if name == "volumes_3d":
        return random.standard_normal((size, 1, 24, 24, 24), np.float32), random.integers(4, size=size)
    images, others = random.random((2, size, 1, 28, 28), np.float32)
    noise = random.standard_normal((size, 64), np.float32)
    return {"vae": (images,), "dcgan": (images, noise), "simclr": (images, others)}[name]


def example_step(module: ModuleType) -> Callable[..., float]:
    """Return the function that trains an example's models on one batch, and gives the loss."""
    if module.__name__ == "dcgan":
        return lambda images, noise: module.judge.step(images, noise) + module.forger.step(noise)
    return module.trainer.step


def classifier_as_objective(net: str) -> tipe.Trainer:
    model = tipe_model(net)
    return tipe.Trainer(model, objective=lambda images, labels: tipe.CrossEntropy()(model(images), labels))
