"""The start from a pretrained network: its head learns first, and then its later layers, gently.

docs/pretrained.md has the measurements behind these numbers.
"""

import functools
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tipe.dataset import Dataset
from tipe.graph import Graph, Shape
from tipe.graph.ends import head_of
from tipe.graph.preparation import SMALLEST_PHOTO
from tipe.model import Model
from tipe.network.insight import flat
from tipe.rules import Choice, Draft, Rules
from tipe.training.optimizers import AdamW
from tipe.training.schedule import Schedule
from tipe.training.trainer import Trainer
from tipe.workflows.defaults import LARGE_MODEL, SMALL_SET, VIEWS
from tipe.workflows.starts import GENTLE_RATE, Start, Tell, at_size, relative_rates, takes_pictures

IMAGENET_CLASSES = 1000
HEAD_EPOCHS, HEAD_STEPS_AN_EPOCH, HEAD_BATCH = 30, 16, 32
STEPS, LEAST_EPOCHS, MOST_EPOCHS, BATCH = 200, 4, 10, 16  # once the head has learned
HEAD_SLOWING = 8  # of the head's rate, once the rest learns too
KEPT_REDUCTION = 8  # layers stay as they are until the picture's side has been reduced so many times
CROP = 0.5
VIEWED, MOST_VIEWS = 600, 8  # a frozen backbone sees a small set in as many views as make about so many pictures
SAMPLE = 16  # pictures, to time the network and size its features
STEP_COST = 2.4  # of learning from a picture, in forward passes


def is_pretrained(model: Model, is_named: bool) -> bool:
    """What `--pretrained` has named is, and so is any large model of colour pictures."""
    if not (takes_pictures(model) and (picture := model.preparation)):
        return False
    is_large = model.network.graph.ends["parameter"] > LARGE_MODEL and picture.height >= SMALLEST_PHOTO
    return is_named or (is_large and picture.channels == 3)


def assume_input(model: Model, is_named: bool) -> Mapping[str, Choice]:
    """How a pretrained model takes its pictures. One from elsewhere is given the usual crop."""
    graph, picture, assumed = model.network.graph, model.preparation, dict[str, Choice]()
    assert picture
    if is_named:
        why = "the network was trained on such pictures"
        assumed |= {"image_size": Choice(picture.shape[1:], why), "channels": Choice(picture.channels, why)}
    if graph.preparation is None:
        model.preparation = replace(picture, resize="crop")
        first = next(node for node in graph.nodes if node.op not in ("Transpose", "Pad"))
        if first.op == "Conv" and model.network.output_size == IMAGENET_CLASSES:
            why = "the model is taken to need ImageNet's normalisation; --normalize none leaves it out"
            assumed["normalize"] = Choice("imagenet", why, is_risky=True)
    return assumed


def head_batch(count: int) -> int:
    return min(math.ceil(count / HEAD_STEPS_AN_EPOCH), HEAD_BATCH)


def validation(draft: Draft) -> Choice | None:
    is_small = len(draft.train) < SMALL_SET and "patience" not in draft.given
    return Choice(0.0, "so few pictures would choose an epoch by chance") if is_small else None


def batch_size(draft: Draft) -> Choice:
    return Choice(head_batch(len(draft.train)) if draft["freeze"] is True else BATCH)


def epochs(draft: Draft) -> Choice:
    if draft["freeze"] is True:
        return Choice(HEAD_EPOCHS, "on features that are computed once, an epoch costs almost nothing")
    needed = round(STEPS * draft["batch_size"] / len(draft.train))
    return Choice(min(max(needed, LEAST_EPOCHS), MOST_EPOCHS), f"fine-tuning takes about {STEPS} steps")


def views(draft: Draft) -> Choice | None:
    if draft["freeze"] is not True:
        return None
    is_asked = any(draft.given.get(name) for name in ("flip", "crop", "shift", "rotate", "scale", "erase"))
    count = min(max(VIEWED // len(draft.train), VIEWS if is_asked else 1), MOST_VIEWS)
    return Choice(count, f"the frozen layers are run on about {VIEWED} pictures")


def varies(draft: Draft) -> bool:
    return draft["freeze"] is not True or draft["views"] != 1


class Pretrained(Start):
    """BatchNorm keeps its statistics, which a few pictures could only make worse."""

    is_pretrained = True

    def defaults(self) -> Rules:
        return {
            "validation": validation,
            "batch_size": batch_size,
            "epochs": epochs,
            "views": views,
            "shift": Choice(0),
            "flip": lambda draft: Choice(varies(draft)),
            "crop": lambda draft: Choice(CROP if varies(draft) else 1.0),
            "lr": self.lr,
        }

    def lr(self, draft: Draft) -> Choice | None:
        if not self.chooses_rates:
            return None
        if draft["freeze"] is True:
            return Choice(self.head_rate, "it suits the size of the features")
        return Choice(GENTLE_RATE, "each layer gets a share of it, by the size of its weights")

    def sized(self, model: Model) -> Model:
        return at_size(model, self.data.train.shape[1:])

    def keeps_head(self, model: Model) -> bool:
        """ImageNet's head is of no use to other classes, even to as many."""
        is_own = model.network.graph.task == self.task.name or self.known_classes
        return bool(is_own) and super().keeps_head(model)

    def headed(self, model: Model) -> Model:
        headed = super().headed(model)
        if headed is not model and not self.known_classes:  # a few pictures would never wash random weights out
            for name in head_of(headed.network.graph)[0].inputs[1:]:
                headed.network.graph.array(name)[...] = 0
        return headed

    @functools.cached_property
    def sample(self) -> np.ndarray:
        return self.data.train.read(np.linspace(0, len(self.data.train) - 1, SAMPLE).astype(int))

    @functools.cached_property
    def head_rate(self) -> float:
        """Adam moves every weight of the head by the rate, and so a logit by the rate times the sum of the features."""
        return float(f"{1 / max(np.abs(self.model.features(self.sample)).sum(axis=1).mean(), 10):.2g}")

    def tuning(self) -> dict[str, Any]:
        if (freeze := self.recipe.freeze) is True:
            return super().tuning()
        network, graph = self.model.network, self.model.network.graph
        kept = freeze or early_tensors(graph, network.shapes, self.data.train.shape[1])
        head = dict.fromkeys(head_of(graph)[0].inputs[1:], self.head_rate / HEAD_SLOWING / GENTLE_RATE)
        rates = relative_rates(graph) | head if self.chooses_rates else None
        return {"freeze": [*kept, *graph.names("statistic")], "rates": rates}

    def warm_up(self, distributed: bool, tell: Tell | None) -> Callable[[], np.ndarray] | None:
        """A new head's wild gradients would spoil the backbone, so it learns alone first."""
        train = self.data.train
        if tell:
            tell(f"This will take about {in_words(self.estimated_seconds())}.")
        if self.recipe.freeze is True:
            return None
        if self.trained and self.known_classes and self.keeps_head(self.trained):
            return functools.partial(self.model.features, train)
        if tell:
            tell("The head learns first, on the frozen backbone.")
        how: dict[str, Any] = {"freeze": "backbone", "seed": self.recipe.seed, "distributed": distributed}
        trainer = Trainer(self.model, AdamW(self.head_rate), loss=self.loss(), schedule=Schedule(warmup=0.1), **how)
        trainer.fit(train, HEAD_EPOCHS, head_batch(len(train)), progress=False)
        return functools.partial(features_of, trainer, train)

    def estimated_seconds(self) -> float:
        recipe, train, checked = self.recipe, len(self.data.train), len(self.data.validation or ())
        if recipe.freeze is True:
            passes = (recipe.views or 1) * train + checked + len(self.data.test)
        else:
            passes = round(train + (recipe.epochs or 1) * (STEP_COST * train + checked) + len(self.data.test))
        self.head_rate  # noqa: B018  (its run sets the plan up)
        start = time.perf_counter()
        self.model.features(self.sample)
        return passes * (time.perf_counter() - start) / SAMPLE + 5


def features_of(trainer: Trainer, train: Dataset) -> np.ndarray:
    """A trainer of the head alone has them already."""
    kept = trainer.frozen_features.get(head_of(trainer.model.network.graph)[0].inputs[0])
    return trainer.model.features(train) if kept is None else flat(kept)


def early_tensors(graph: Graph, shapes: dict[str, Shape], height: int) -> list[str]:
    """Those of the first stages, which find edges and textures in any photo, and take longest to train."""
    found: list[str] = []
    for node in graph.nodes[: graph.nodes.index(head_of(graph)[0])]:
        if node.op == "Conv" and 1 < shapes[node.outputs[0]][-2] <= math.ceil(height / KEPT_REDUCTION):
            return found
        found += [name for name in node.inputs if name in graph.tensors and graph.tensors[name].role == "parameter"]
    return []


def in_words(seconds: float) -> str:
    if seconds < 90:
        return f"{10 * math.ceil(seconds / 10)} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 5400 else f"{seconds / 3600:.1f} hours"
