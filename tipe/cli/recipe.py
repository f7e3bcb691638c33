"""From the settings of `tipe train` to a model and its trainer."""

import argparse
import math
import os
from pathlib import Path

import numpy as np

import tipe
from tipe.cli.console import note
from tipe.cli.options import LOSSES
from tipe.cli.train_options import EPOCHS, MOST_EPOCHS, SMALL_SET
from tipe.data import Data, Dataset
from tipe.dataset import shuffled
from tipe.errors import ArgumentError, DataError, one_of, whole

IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
LEAST_STEPS = 600


def pretrained(s: argparse.Namespace) -> tipe.Model | None:
    """The model in the file that --model names, if it names one."""
    if s.model is None or s.model in tipe.zoo.NAMES:
        if s.input_shape or s.new_head:
            raise ArgumentError("--input-shape and --new-head are for a model file; a zoo model takes the data's shape")
        return None
    if not (os.path.exists(s.model) or Path(s.model).suffix or os.sep in s.model):
        one_of("model", s.model, tipe.zoo.NAMES)
    if s.dropout is not None:
        raise ArgumentError("--dropout is for zoo models")
    return tipe.load(s.model, input_shape=s.input_shape)


def settle(s: argparse.Namespace, train: Dataset, loaded: tipe.Model | None) -> None:
    """Fill in the defaults that depend on the data and the model."""
    channels, *sides = train.shape
    s.model = s.model or ("lenet5" if channels == 1 and 12 <= min(sides) <= max(sides) <= 32 else "resnet20")
    if s.batch_size is None:
        s.batch_size = 16 if len(train) < SMALL_SET else 64
    if s.epochs is None:
        steps = math.ceil(len(train) / whole("--batch-size", s.batch_size))
        s.epochs = min(max(EPOCHS, math.ceil(LEAST_STEPS / steps)), MOST_EPOCHS)
    if s.lr is None:
        # A large network without BatchNorm, which exporters fold away, is wrecked by the usual rate.
        large = loaded._graph.ends["parameter"] > 10**6 if loaded else s.model in ("alexnet", "vgg16")
        usual, gentle = (0.05, 0.005) if s.optimizer == "sgd" else (0.004, 0.0003)
        s.lr = gentle if large and s.freeze is None else usual
    if s.weight_decay is None:
        s.weight_decay = 0.01 if s.optimizer == "adamw" else 0.0


def make_model(s: argparse.Namespace, data: Data, loaded: tipe.Model | None) -> tipe.Model:
    classes = data.classes or math.prod(data.train.labels.shape[1:])
    count = classes if isinstance(classes, int) else len(classes)
    if s.loss == "cross-entropy" and (data.classes is None or count < 2):
        found = f"only the class {data.classes[0]!r}" if data.classes else "targets, for --loss mse or bce"
        raise DataError(f"a classifier needs at least two classes, but {s.data} has {found}")
    ending = [tipe.nn.Sigmoid()] * (s.loss == "bce")
    layers = [] if loaded else [tipe.zoo.layers(s.model, count, dropout=s.dropout), ending]
    model = loaded or tipe.Model(layers, data.train.shape, seed=s.seed)
    if s.new_head or count != model._output_size:
        note(f"note: the model's head of {model._output_size:,} outputs is replaced by a new one of {count:,}")
        model = model.with_head(classes, seed=s.seed)
    if data.classes and set(data.classes) != set(model.classes or ()):
        model.classes = data.classes
    if s.normalize and model._graph.nodes[0].name.startswith("normalize"):
        note("note: the model already normalises its input, so --normalize adds nothing")
    elif s.normalize:
        model = model.with_normalization(*(IMAGENET if s.normalize == "imagenet" else moments(data.train)))
    return model


def moments(data: Dataset) -> tuple[list[float], list[float]]:
    """Each channel's mean and standard deviation, over some ten million pixels."""
    images = data.read(np.sort(shuffled(len(data), 0, 0)[: 1 + 10**7 // math.prod(data.shape)]))
    values = images / (255 if images.dtype == np.uint8 else 1)
    return values.mean(axis=(0, 2, 3)).tolist(), [std or 1.0 for std in values.std(axis=(0, 2, 3)).tolist()]


def make_trainer(s: argparse.Namespace, model: tipe.Model, train: Dataset, distributed: bool) -> tipe.Trainer:
    optimizer = (
        tipe.SGD(s.lr, s.momentum, s.weight_decay, bool(s.nesterov))
        if s.optimizer == "sgd"
        else (tipe.Adam if s.optimizer == "adam" else tipe.AdamW)(s.lr, s.betas, s.eps, s.weight_decay)
    )
    class_weights = s.class_weights
    if class_weights == "balanced":
        labels = model._numbered(train)
        counts = np.bincount(labels, minlength=model._output_size)
        class_weights = (len(labels) / np.count_nonzero(counts) / counts.clip(1)).tolist()
    loss = tipe.CrossEntropy(s.label_smoothing, class_weights) if s.loss == "cross-entropy" else LOSSES[s.loss]()
    s.shift = int(len(model.input_shape) == 3) if s.shift is None else s.shift
    augment = tipe.Augment(s.shift, bool(s.flip), s.rotate, s.scale, s.erase)
    return tipe.Trainer(
        model,
        optimizer,
        loss=loss,
        schedule=tipe.Schedule(s.schedule, s.warmup, s.milestones, s.gamma),
        augment=None if augment == tipe.Augment() else augment,
        clip_norm=s.clip_norm,
        freeze=() if s.freeze is None else s.freeze or "backbone",
        seed=s.seed,
        distributed=distributed,
    )
