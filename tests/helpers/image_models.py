"""An image, and models that give back the input that was prepared from it."""

import numpy as np
from PIL import Image

import tipe
from tipe import nn


def scene(width, height):
    """Smooth and unlike its own mirror images."""
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (4, 5, 3), np.uint8)).resize((width, height))


def model_for(record):
    last = record.layout == "NHWC"
    layers = [nn.Transpose((0, 3, 1, 2)) if last else [], nn.Conv2d(2, 3), nn.Flatten(), nn.Dense(3)]
    model = tipe.Model(layers, (*record.shape[1:], record.channels) if last else record.shape)
    model.preparation, model.classes = record, "abc"
    return model
