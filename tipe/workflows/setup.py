"""From a recipe to its data, its model and its trainer."""

import copy
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tipe import nn, zoo
from tipe.data import Data, Dataset
from tipe.data.loading import fulfil, request_for
from tipe.dataset.arrays import match_classes
from tipe.dataset.splitting import shuffled
from tipe.errors import ArgumentError, DataError, OpenShapeError, one_of, real, whole
from tipe.formats import load
from tipe.formats.safetensors.architectures import IMAGENET
from tipe.graph.ends import ending_of
from tipe.graph.preparation import Preparation
from tipe.model import Model
from tipe.ops.loss import CrossEntropy, Loss
from tipe.support.terminal import note
from tipe.support.text import listed
from tipe.tasks import TASKS, task_for
from tipe.tasks.endings import bare, finished
from tipe.training.augment import Augment
from tipe.training.optimizers import SGD, Adam, AdamW
from tipe.training.schedule import Schedule
from tipe.training.trainer import Trainer
from tipe.workflows.recipe import LOSSES, Recipe

EPOCHS, MOST_EPOCHS = 8, 30
LEAST_STEPS = 600  # a small set gets more epochs, since a schedule needs about this many steps to settle
SMALL_SET = 1000  # images, under which smaller batches give it those steps
VIEWS = 4  # of each image, for frozen layers to be run on
LARGE_MODEL = 10**6  # parameters, from which the usual rate wrecks a network that has no BatchNorm
READING = ("image_size", "channels", "task", "resize", "layout", "target", "group", "skip_unreadable", "ignore")


def model_in_file(s: Recipe) -> Model | None:
    """The model in the file that the recipe names, if it names one."""
    if s.pretrained is not None and (s.input_shape or s.dropout is not None):
        raise ArgumentError("--input-shape and --dropout are not for --pretrained; --image-size changes its size")
    if s.pretrained is not None:
        return zoo.pretrained(s.pretrained)
    if s.model is None or s.model in zoo.NAMES:
        if s.input_shape or s.new_head:
            raise ArgumentError("--input-shape and --new-head are for a model file; a zoo model takes the data's shape")
        return None
    if not (os.path.exists(s.model) or Path(s.model).suffix or os.sep in s.model):
        one_of("model", s.model, zoo.NAMES)
    if s.dropout is not None:
        raise ArgumentError("--dropout is for zoo models")
    try:
        return load(s.model, input_shape=s.input_shape)
    except OpenShapeError:
        if s.input_shape or not s.image_size:
            raise
        return load(s.model, input_shape=(s.channels or 3, *s.image_size))


def plain_picture(model: Model) -> Preparation | None:
    """The preparation of a model whose one input has a picture's sides."""
    return model.preparation if len(model._graph.inputs) == 1 and len(model.input_shape) == 3 else None


def at_size(model: Model, size: tuple[int, ...] | None) -> Model:
    """The model for pictures of that height and width, if it has such sides."""
    picture = plain_picture(model)
    return model.with_image_size(size) if size and picture and picture.shape[1:] != size else model


def load_data(s: Recipe, source: Any, model: Model | None, least_to_split: int = 0) -> Data:
    """The data, with its task stated. It has a validation part, unless the recipe wants none or it is too small."""
    if isinstance(source, Data):
        data = source
    else:
        how = {name: getattr(s, name) for name in READING}
        request = replace(request_for(source, model, seed=0, **how), finds_scale=True)
        picture = request.picture and replace(request.picture, digit=False)  # training pictures are taken as they are
        data = fulfil(
            replace(request, picture=picture, whole_numbers="values" if s.loss == "mse" else "by type"), model
        )
    if not len(data.test):
        few = "one picture" if data.task == "segment" else "one image of each class"
        raise DataError(f"{s.data or 'the data'} has only {few}, so there is none to test on")
    train, validation, test = copy.copy(data.train), copy.copy(data.validation), copy.copy(data.test)
    if validation is None and len(train) < least_to_split:
        s.validation = 0.0
    if validation is None and real("--validation", s.validation, 0, 1):
        train, validation = train.split(s.validation)
    task = s.task or task_for(train, LOSSES[s.loss]() if s.loss else None, output_count(train))
    for part in filter(None, (train, validation, test)):
        part.task = task
    return Data(train, test, validation or None, data.unsplit)


def output_count(data: Dataset) -> int:
    return len(data.classes) if data.classes else math.prod(data.labels.shape[1:])


def settle(s: Recipe, data: Data, loaded: Model | None) -> None:
    """Fill in the defaults that depend on the data and the model."""
    channels, *sides = data.train.shape
    if s.model is None and not loaded and data.task != "segment":
        s.model = "lenet5" if channels == 1 and 12 <= min(sides) <= max(sides) <= 32 else "resnet20"
    if s.loss is None:
        s.loss = next(name for name, kind in LOSSES.items() if isinstance(TASKS[data.task].loss, kind))
    elif s.loss == "cross-entropy" and data.task != "classify":
        raise ArgumentError(f"cross-entropy is for classes, but the task is {data.task}; leave --loss out")
    elif (s.loss == "dice") != (data.task == "segment"):
        raise ArgumentError(f"the loss {s.loss} is not for the task {data.task}; leave --loss out")
    s.fill_in(batch_size=16 if len(data.train) < SMALL_SET else 64)
    steps = math.ceil(len(data.train) / whole("--batch-size", s.batch_size))
    s.fill_in(epochs=min(max(EPOCHS, math.ceil(LEAST_STEPS / steps)), MOST_EPOCHS))
    large = loaded._graph.ends["parameter"] > LARGE_MODEL if loaded else s.model in ("alexnet", "vgg16")
    usual, gentle = (0.05, 0.005) if s.optimizer == "sgd" else (0.004, 0.0003)
    s.fill_in(lr=gentle if large and s.freeze is None else usual, weight_decay=0.01 if s.optimizer == "adamw" else 0.0)
    if s.class_weights == "balanced" and not loaded:  # a batch with a rare image has a far longer gradient
        s.fill_in(clip_norm=1.0)
    if s.views is None and s.freeze is not None and data.task != "segment":
        s.views = min(VIEWS, whole("--epochs", s.epochs))


def make_model(s: Recipe, data: Data, loaded: Model | None) -> Model:
    count = output_count(data.train)
    if s.model == "unet":
        raise ArgumentError("unet segments, so it needs a folder with images/ and masks/")
    if data.task == "classify" and count < 2:
        found = f"only the class {data.classes[0]!r}" if data.classes else "numbers, for --task regress"
        raise DataError(f"a classifier needs at least two classes, but {s.data or 'the data'} has {found}")
    if loaded:
        model = loaded
    else:
        layers = zoo.layers(str(s.model), count, dropout=s.dropout)
        model = Model([layers, nn.Sigmoid()] if s.loss == "bce" else layers, data.train.shape, seed=s.seed)
    if needs_head(s, data, model):
        known = shared_classes(s, data, model)
        kept = f", which keeps what it knows of {listed(known)}" if known else ""
        note(f"the model's head of {model._output_size:,} outputs is replaced by a new one of {count:,}{kept}")
        model = model.with_head(data.classes if data.classes and known else count, seed=s.seed)
    if data.task == "classify" and s.loss == "cross-entropy":
        model = without_sigmoid(model)
    if set(data.classes or ()) != set(model.classes or ()) and (data.classes or data.task != model.task):
        model.classes = data.classes
    model = normalized(s, model, data.train)
    model.task = data.task
    return model


def normalized(s: Recipe, model: Model, images: Dataset) -> Model:
    if s.normalize in (None, "none"):
        return model
    if model._graph.nodes[0].name.startswith("normalize"):
        note("the model already normalises its input, so --normalize adds nothing")
        return model
    return model.with_normalization(*(IMAGENET if s.normalize == "imagenet" else moments(images)))


def shared_classes(s: Recipe, data: Data, model: Model) -> list[str]:
    """The classes that the model's head knows already."""
    known = () if s.new_head or "regress" in (data.task, model.task) else model.classes or ()
    return [name for name in data.classes or () if name in known]


def needs_head(s: Recipe, data: Data, model: Model) -> bool:
    count = output_count(data.train)
    are_others = data.classes and model.classes and match_classes(data.classes, model.classes) is None
    return bool(s.new_head or count != model._output_size or (are_others and "regress" not in (data.task, model.task)))


def without_sigmoid(model: Model) -> Model:
    """Cross-entropy needs logits, which a multi-label model has one layer down."""
    graph, shapes = model._graph, model._engine.shapes
    return Model._of(finished(*bare(graph, shapes), graph)) if ending_of(graph, shapes).op == "Sigmoid" else model


def moments(data: Dataset) -> tuple[list[float], list[float]]:
    """Each channel's mean and standard deviation, over some ten million pixels."""
    images = data.read(np.sort(shuffled(len(data), 0, 0)[: 1 + 10**7 // math.prod(data.shape)]))
    values = images / (255 if images.dtype == np.uint8 else 1)
    return values.mean(axis=(0, 2, 3)).tolist(), [std or 1.0 for std in values.std(axis=(0, 2, 3)).tolist()]


def make_loss(s: Recipe) -> Loss:
    if s.loss != "cross-entropy":
        return LOSSES[str(s.loss)]()
    return CrossEntropy(s.label_smoothing, None if s.class_weights == "none" else s.class_weights, weigh="samples")


def make_trainer(s: Recipe, model: Model, **options: Any) -> Trainer:
    options.setdefault("freeze", () if s.freeze is None else s.freeze or "backbone")
    rates: Any = s.lr, s.weight_decay
    if s.optimizer == "sgd":
        optimizer: Any = SGD(rates[0], s.momentum, rates[1], bool(s.nesterov))
    else:
        optimizer = (Adam if s.optimizer == "adam" else AdamW)(rates[0], s.betas, s.eps, rates[1])  # type: ignore[arg-type]
    if s.shift is None:  # a regression's target may be a place in the image, which a shift would falsify
        s.shift = 1 if len(model.input_shape) == 3 and model.task != "regress" else 0
    augment = Augment(s.shift, bool(s.flip), s.rotate, s.scale, s.erase, s.fill, 1.0 if s.crop is None else s.crop)
    if model.task == "regress" and len(model.output_shape) == 1 and augment._moves:
        note("augmentation leaves the targets as they are, which is wrong if they are places, sizes or angles")
    return Trainer(
        model,
        optimizer,
        loss=make_loss(s),
        schedule=Schedule(s.schedule, s.warmup, s.milestones, s.gamma),
        augment=None if augment == Augment(fill=s.fill) else augment,
        clip_norm=s.clip_norm,
        seed=s.seed,
        views=s.views,
        **options,
    )
