"""Where a run starts from: what that does to its defaults, how it gives the model, and which layers learn how fast."""

import functools
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from tipe import nn, zoo
from tipe.augment import Augment
from tipe.data import Data, Dataset
from tipe.data.splitting import shuffled
from tipe.errors import ArgumentError, OpenShapeError, one_of, real
from tipe.formats import load
from tipe.formats.safetensors.architectures import IMAGENET
from tipe.graph import Graph
from tipe.graph.ends import LINEAR
from tipe.model import Model
from tipe.network import editing
from tipe.network.pooling import early_tensors
from tipe.ops.loss import LOSSES, CrossEntropy, Loss
from tipe.rules import Choice, Draft, Rules
from tipe.run import teaching
from tipe.run.config import SETTINGS, Recipe, augment_of, flag
from tipe.run.defaults import GENERAL, usual_rate
from tipe.support.terminal import note
from tipe.support.text import listed
from tipe.tasks import TASKS, task_of
from tipe.training.feature_cache import FeatureStore
from tipe.training.optimizers import SGD, Adam, AdamW, Optimizer
from tipe.training.schedule import Schedule
from tipe.training.trainer import Trainer
from tipe.zoo.hub import PRESETS

GENTLE_RATE, USUAL_WEIGHT = 0.001, 0.25  # for trained filters; one whose weights are smaller gets as much less

Tell = Callable[[str], None]


class Start:
    """From scratch, or from a small `trained` model, which learns as a new one does."""

    is_pretrained: ClassVar[bool] = False

    def __init__(
        self,
        given: Mapping[str, Any],
        data: Data,
        trained: Model | None,
        assumed: Rules,
        store: FeatureStore,
        teacher: Model | None,
    ) -> None:
        """`assumed` are the settings that the `data` was read with, and those that its model file leaves unsaid."""
        self.task, self.trained, self.source, self.store = TASKS[data.task], trained, data, store
        if name := min(given.keys() & self.task.unused, default=None):
            raise ArgumentError(f"{flag(name)} is not for the task {self.task.name}")
        if given.keys() & {"stages", "peaks"} and not self.is_pretrained:
            raise ArgumentError("--stages and --peaks are for a head on a pretrained network")
        if given.get("loss", self.task.losses[0]) not in self.task.losses:
            raise ArgumentError(f"the loss {given['loss']} is not for the task {self.task.name}; leave --loss out")
        own = {"loss": Choice(self.task.losses[0], "it is the task's own")}
        assumed = {name: rule for name, rule in assumed.items() if name not in self.task.unused}
        rules = [
            teaching.defaults(self.task) if teacher else {},
            self.task.defaults,
            own,
            self.defaults(),
            assumed,
            GENERAL,
        ]
        network = trained.network if trained else None
        # What to hold out is decided on all the training images, and the rest on those that remain.
        first = Draft(given, rules, data.train, network, self.is_pretrained)
        self.data = parts_for(data, first["validation"], first["folds"])
        self.data = teaching.taught(self.data, teacher, first, store) if teacher else self.data
        decided = {
            name: first.choice(name) for name in ["validation", "folds", *(["freeze"] if first["folds"] else [])]
        }
        self.draft = Draft(given, rules, self.data.train, network, self.is_pretrained, decided)
        self.count = self.task.output_count(self.data.train)

    def defaults(self) -> Rules:
        return {}

    @functools.cached_property
    def recipe(self) -> Recipe:
        return Recipe(**{name: self.draft[name] for name in SETTINGS})

    @functools.cached_property
    def model(self) -> Model:
        return self.prepared

    @functools.cached_property
    def prepared(self) -> Model:
        """With its size, its head and its normalisation."""
        draft, classes = self.draft, self.data.classes
        model = self.headed(self.sized(self.trained)) if self.trained else self.new_model()
        if model.network.ending.op == "Sigmoid" and "Softmax" in LOSSES[draft["loss"]].under:  # it needs logits
            model = Model.of(editing.with_ending(model.network.graph, None))
        if set(classes or ()) != set(model.classes or ()) and (classes or self.task.name != model.task):
            model.classes = classes
        if draft["normalize"] not in (None, "none") and model.network.graph.nodes[0].name.startswith("normalize"):
            note("the model already normalises its input, so --normalize adds nothing")
        elif draft["normalize"] not in (None, "none"):
            is_own = draft["normalize"] == "data"
            model = model.with_normalization(*(moments(self.task.examples(draft)) if is_own else IMAGENET))
        model.task = self.task.name
        if record := self.task.chosen_preparation(draft):
            model.preparation = record
        return model

    def new_model(self) -> Model:
        draft, task = self.draft, self.task
        if task.backbone:
            layers = zoo.layers(draft["model"]) if draft["model"] else list(task.backbone)
            plain = Model(layers, task.examples(draft).shape, seed=draft["seed"])
            return Model.of(task.with_head(plain.network, self.count, draft["seed"]))
        fitting = [
            name for name in zoo.NAMES if zoo.OWN_TASKS.get(name) == (None if task.has_linear_head else task.name)
        ]
        if draft["model"] not in fitting:
            raise ArgumentError(f"{draft['model']} is not for the task {task.name}, which takes {listed(fitting)}")
        layers = zoo.layers(draft["model"], self.count, dropout=draft["dropout"])
        ending = [nn.Sigmoid()] if "Sigmoid" in LOSSES[draft["loss"]].under else []
        return Model([layers, ending], task.examples(draft).shape, seed=draft["seed"])

    def sized(self, model: Model) -> Model:
        return model

    @functools.cached_property
    def known_classes(self) -> list[str]:
        """Those of the data that the trained model's head knows already."""
        if not self.trained or self.draft["new_head"]:
            return []
        are_classes = self.task.has_classes and TASKS[self.trained.task].has_classes
        return [name for name in self.data.classes or () if are_classes and name in (self.trained.classes or ())]

    def keeps_head(self, model: Model) -> bool:
        had_classes = TASKS[model.task].has_classes
        return not self.draft["new_head"] and self.task.keeps_head(model.network, self.data.train, had_classes)

    def headed(self, model: Model) -> Model:
        """The model, with a new head if it needs one."""
        if self.keeps_head(model):
            return model
        known, old = self.known_classes, len(model.classes or ()) or model.network.output_shape[0]
        kept = f", which keeps what it knows of {listed(known)}" if known else ""
        if self.draft["pretrained"] not in PRESETS:
            note(f"the model's head of {old:,} outputs is replaced by a new one of {self.count:,}{kept}")
        classes = self.data.classes if known else None
        return Model.of(self.task.with_head(model.network, classes or self.count, self.draft["seed"]))

    @property
    def chooses_rates(self) -> bool:
        """Whether trained layers get a rate each. Those rates are Adam's."""
        return "lr" not in self.draft.given and self.draft["optimizer"] != "sgd"

    def tuning(self) -> dict[str, Any]:
        """The trainer's `freeze` and `rates`."""
        return {"freeze": "backbone" if self.recipe.freeze is True else self.recipe.freeze or None}

    def loss(self) -> Loss:
        recipe = self.recipe
        if LOSSES[str(recipe.loss)] is not CrossEntropy:
            return LOSSES[str(recipe.loss)]()
        weights = None if recipe.class_weights == "none" else recipe.class_weights
        return CrossEntropy(recipe.label_smoothing, weights, weigh="samples")

    def trainer(self, **options: Any) -> Trainer:
        parts = training_parts(vars(self.recipe))
        if isinstance(self.data.train, teaching.Views):  # which are augmented already
            parts["augment"] = None
        for doubt in task_of(self.model.network).doubts(parts["augment"] or Augment()):
            note(doubt)
        settings = (
            {name: self.draft[name] for name in ("clip_norm", "seed", "views", "precision")} | self.tuning() | options
        )
        return Trainer(self.model, loss=self.loss(), **parts, **settings)

    def revised_choices(self) -> dict[str, Choice]:
        """Settings that the data, once it has been looked at, says that the run should have begun with."""
        return {}

    def findings(self) -> dict[str, Any]:
        """What the end of the run needs to know of its start."""
        choices = self.draft.choices
        reasons = {name: choices[name].reason for name in SETTINGS if choices[name].reason}
        found = {"reasons": reasons, "cautions": [choice.reason for choice in choices.values() if choice.is_risky]}
        return found | ({"calibration": self.task.pupil_calibration} if self.recipe.teacher else {})

    def warm_up(self, distributed: bool, tell: Tell | None) -> None:
        """Whatever comes before the run's own steps."""


def training_parts(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A trainer's optimiser, schedule and augmentation. Making them refuses bad settings."""
    optimizer: Optimizer
    lr, decay = settings["lr"] or 0.0, settings["weight_decay"] or 0.0
    if settings["optimizer"] == "sgd":
        optimizer = SGD(lr, settings["momentum"], decay, bool(settings["nesterov"]))
    else:
        optimizer = (Adam if settings["optimizer"] == "adam" else AdamW)(lr, settings["betas"], settings["eps"], decay)
    augment = augment_of(settings)
    return {
        "optimizer": optimizer,
        "schedule": Schedule(*(settings[name] for name in ("schedule", "warmup", "milestones", "gamma"))),
        "augment": None if augment == Augment(fill=augment.fill) else augment,
    }


class Encoder(Start):
    """For a task with layers of its own: what was trained before learns gently, and keeps its statistics."""

    def defaults(self) -> Rules:
        return {"lr": usual_rate}

    def sized(self, model: Model) -> Model:
        return at_size(model, self.task.examples(self.draft).shape[1:])

    def tuning(self) -> dict[str, Any]:
        assert self.trained
        graph, old, freeze = self.model.network.graph, self.trained.network.graph, self.recipe.freeze
        if is_untrained(old):
            return super().tuning()
        weights, statistics = (
            [n for n in graph.names(role) if n in old.tensors] for role in ("parameter", "statistic")
        )
        heads = {name for head in self.task.heads(graph) for name in head.inputs}
        frozen = [name for name in weights if name not in heads] if freeze is True else list(freeze or ())
        if not freeze and self.task.keeps_early_layers and old.task != self.task.name:
            frozen = early_tensors(graph, self.model.network.shapes)
        sizes, gentle = relative_rates(graph), GENTLE_RATE / (self.draft["lr"] or 1)
        rates = {name: gentle * sizes.get(name, 1) for name in weights}
        return {"freeze": frozen + statistics, "rates": rates if self.chooses_rates else None}


def model_in_file(given: Recipe) -> Model | None:
    """The model in the file that the settings name, if it names one."""
    if given.pretrained is not None and (given.input_shape or given.dropout is not None):
        raise ArgumentError("--input-shape and --dropout are not for --pretrained; --image-size changes its size")
    if given.pretrained is not None:
        return (
            preset.model(given.freeze is True)
            if (preset := PRESETS.get(given.pretrained))
            else zoo.pretrained(given.pretrained)
        )
    if given.model is None or given.model in zoo.NAMES:
        if given.input_shape or given.new_head:
            raise ArgumentError("--input-shape and --new-head are for a model file; a zoo model takes the data's shape")
        return None
    if not (os.path.exists(given.model) or Path(given.model).suffix or os.sep in given.model):
        one_of("model", given.model, zoo.NAMES)
    if given.dropout is not None:
        raise ArgumentError("--dropout is for zoo models")
    try:
        return load(given.model, input_shape=given.input_shape)
    except OpenShapeError:
        if given.input_shape or not given.image_size:
            raise
        return load(given.model, input_shape=(given.channels or 3, *given.image_size))


def at_size(model: Model, size: tuple[int, ...] | None) -> Model:
    """The model for pictures of that height and width, if its one input has a picture's sides."""
    picture = model.preparation if takes_pictures(model) else None
    return model.with_image_size(size) if size and picture and picture.shape[1:] != size else model


def takes_pictures(model: Model) -> bool:
    return len(model.network.graph.inputs) == 1 and len(model.input_shape) == 3


def parts_for(data: Data, share: float, folds: int | None) -> Data:
    """With that share held out to validate on. Folds take the place of a test part that would have been split off."""
    if folds and data.unsplit:
        return replace(data, train=data.unsplit, test=data.unsplit)
    if data.validation is not None or not real("--validation", share, 0, 1):
        return data
    train, validation = data.train.split(share)
    return replace(data, train=train, validation=validation or None)


def moments(data: Dataset) -> tuple[list[float], list[float]]:
    """Each channel's mean and standard deviation, over some ten million pixels."""
    images = data.read(np.sort(shuffled(len(data), 0, 0)[: 1 + 10**7 // math.prod(data.shape)]))
    values = images / (255 if images.dtype == np.uint8 else 1)
    return values.mean(axis=(0, 2, 3)).tolist(), [std or 1.0 for std in values.std(axis=(0, 2, 3)).tolist()]


def is_untrained(graph: Graph) -> bool:
    """BatchNorm's statistics start as 0 and 1, and any training moves them."""
    statistics = list(map(graph.array, graph.names("statistic")))
    return bool(statistics) and all(np.isin(array, (0, 1)).all() for array in statistics)


def relative_rates(graph: Graph) -> dict[str, float]:
    """Adam's steps have one size, but weights do not: that depends on how they were trained, and on any folding."""
    filters = {node.inputs[1] for node in graph.nodes if node.op in LINEAR}
    sizes = {name: np.sqrt(np.mean(graph.array(name) ** 2)) for name in graph.names("parameter") if name in filters}
    return {name: float(f"{size / USUAL_WEIGHT:.3g}") or 1.0 for name, size in sizes.items()}
