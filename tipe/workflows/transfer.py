"""The recipe for a pretrained network: its head learns first, and then its later layers, gently.

docs/pretrained.md gives the reasons for these numbers.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tipe.data import Data
from tipe.graph import Graph, Shape
from tipe.graph.ends import LINEAR, head_of
from tipe.graph.preparation import SMALLEST_PHOTO
from tipe.model import Model
from tipe.model.insight import flat
from tipe.support.terminal import note
from tipe.training.optimizers import AdamW
from tipe.training.schedule import Schedule
from tipe.training.trainer import Trainer
from tipe.workflows import setup
from tipe.workflows.recipe import Recipe

IMAGENET_CLASSES = 1000
HEAD_EPOCHS, HEAD_STEPS_AN_EPOCH, HEAD_BATCH = 30, 16, 32
STEPS, LEAST_EPOCHS, MOST_EPOCHS, BATCH = 200, 4, 10, 16  # once the head has learned
RATE, USUAL_WEIGHT = 0.001, 0.25  # a filter whose weights are smaller than usual gets as much smaller a rate
HEAD_SLOWING = 8  # of the head's rate, once the rest learns too
KEPT_REDUCTION = 8  # layers stay as they are until the picture's side has been reduced so many times
CROP = 0.5
VIEWED, MOST_VIEWS = 600, 8  # a frozen backbone sees a small set in as many views as make about so many pictures
FEW_EACH = 20  # pictures a class, under which only the head learns
UNEVEN = 2  # times as many pictures in one class as in another
SAMPLE = 16  # pictures, to time the network and size its features
STEP_COST = 2.4  # of learning from a picture, in forward passes


def applies(s: Recipe, model: Model) -> bool:
    """To what `--pretrained` names, and to any large model of colour pictures."""
    if not (picture := setup.plain_picture(model)) or s.task == "segment":
        return False
    is_large = model._graph.ends["parameter"] > setup.LARGE_MODEL and picture.height >= SMALLEST_PHOTO
    return s.pretrained is not None or (is_large and picture.channels == 3)


def assume_input(s: Recipe, model: Model) -> None:
    """What a file from elsewhere does not say about its pictures."""
    graph, picture = model._graph, model._picture()
    if s.pretrained is not None:
        s.fill_in(image_size=(picture.height, picture.width), channels=picture.channels)
    if graph.preparation is None:
        model.preparation = replace(picture, resize="crop")
        first = next(node for node in graph.nodes if node.op not in ("Transpose", "Pad"))
        if s.normalize is None and first.op == "Conv" and model._output_size == IMAGENET_CLASSES:
            note("the model is taken to need ImageNet's normalisation; --normalize none leaves it out")
            s.normalize = "imagenet"


def head_batch(count: int) -> int:
    return min(math.ceil(count / HEAD_STEPS_AN_EPOCH), HEAD_BATCH)


def settle(s: Recipe, data: Data) -> None:
    """The defaults that differ from those for a new network."""
    count, varies = len(data.train), data.task != "regress"
    is_tiny = data.task == "classify" and count < FEW_EACH * setup.output_count(data.train)
    if is_tiny and (s.freeze, s.epochs, s.lr) == (None, None, None):
        note(
            f"with under {FEW_EACH} pictures a class, training only the head does best; --epochs N trains the rest too"
        )
        s.freeze = ()
    if s.freeze == ():
        asks_for_variety = any((s.flip, s.crop, s.shift, s.rotate, s.scale, s.erase))
        s.fill_in(views=min(max(VIEWED // count, setup.VIEWS if asks_for_variety else 1), MOST_VIEWS))
        s.fill_in(batch_size=head_batch(count), epochs=HEAD_EPOCHS)
        varies = varies and s.views != 1
    s.fill_in(batch_size=BATCH, shift=0, flip=varies, crop=CROP if varies else 1.0)
    s.fill_in(epochs=min(max(round(STEPS * (s.batch_size or 1) / count), LEAST_EPOCHS), MOST_EPOCHS))
    sizes = [size for size in data.counts["train"] if size] if data.task == "classify" else [1]
    if max(sizes) > UNEVEN * min(sizes) and s.class_weights is None and s.loss in (None, "cross-entropy"):
        note("the classes are uneven, so each is given the same weight in all; --class-weights none turns that off")
        s.class_weights = "balanced"


def early_tensors(graph: Graph, shapes: dict[str, Shape], height: int) -> list[str]:
    """Those of the first stages, which find edges and textures in any photo, and take longest to train."""
    found: list[str] = []
    for node in graph.nodes[: graph.nodes.index(head_of(graph)[0])]:
        if node.op == "Conv" and 1 < shapes[node.outputs[0]][-2] <= math.ceil(height / KEPT_REDUCTION):
            return found
        found += [name for name in node.inputs if name in graph.tensors and graph.tensors[name].role == "parameter"]
    return []


def relative_rates(graph: Graph) -> dict[str, float]:
    """Adam's steps have one size, but weights do not: that depends on how they were trained, and on any folding."""
    filters = {node.inputs[1] for node in graph.nodes if node.op in LINEAR}
    sizes = {name: np.sqrt(np.mean(graph.array(name) ** 2)) for name in graph.names("parameter") if name in filters}
    return {name: float(f"{size / USUAL_WEIGHT:.3g}") or 1.0 for name, size in sizes.items()}


@dataclass
class Transfer:
    """The start of a run. `chooses_rate` is false if the caller named a rate, which then holds for every layer."""

    s: Recipe
    model: Model
    data: Data
    chooses_rate: bool
    distributed: bool
    tell: Callable[[str], None] | None

    def __post_init__(self) -> None:
        sample = self.data.train.read(np.linspace(0, len(self.data.train) - 1, SAMPLE).astype(int))
        # Adam moves every weight of the head by the rate, and so a logit by the rate times the sum of the features.
        self.head_rate = float(f"{1 / max(np.abs(self.model.features(sample)).sum(axis=1).mean(), 10):.2g}")
        if self.tell:  # the second run has nothing to set up
            start = time.perf_counter()
            self.model.features(sample)
            self.tell(f"This will take about {in_words(self.passes() * (time.perf_counter() - start) / SAMPLE + 5)}.")

    def passes(self) -> float:
        s, train, checked = self.s, len(self.data.train), len(self.data.validation or ())
        if s.freeze == ():
            return (s.views or 1) * train + checked + len(self.data.test)
        return train + (s.epochs or 1) * (STEP_COST * train + checked) + len(self.data.test)

    def teach_head(self) -> np.ndarray:
        """A new head's wild gradients would spoil the backbone. Returns the training pictures' features."""
        if self.tell:
            self.tell("The head learns first, on the frozen backbone.")
        loss, schedule = setup.make_loss(self.s), Schedule(warmup=0.1)
        how: dict[str, Any] = {"freeze": "backbone", "seed": self.s.seed, "distributed": self.distributed}
        trainer = Trainer(self.model, AdamW(self.head_rate), loss=loss, schedule=schedule, **how)
        trainer.fit(self.data.train, HEAD_EPOCHS, head_batch(len(self.data.train)), progress=False)
        return features_of(trainer, self.data)

    def options(self) -> dict[str, Any]:
        """For the run's trainer. BatchNorm keeps its statistics, which a few pictures could only make worse."""
        s, graph = self.s, self.model._graph
        if self.chooses_rate:
            s.lr = self.head_rate if s.freeze == () else RATE
        if s.freeze == ():
            return {}
        kept = s.freeze or early_tensors(graph, self.model._engine.shapes, self.model._picture().height)
        head = dict.fromkeys(head_of(graph)[0].inputs[1:], self.head_rate / HEAD_SLOWING / RATE)
        rates = relative_rates(graph) | head if self.chooses_rate else None
        return {"freeze": [*kept, *graph.names("statistic")], "rates": rates}


def features_of(trainer: Trainer, data: Data) -> np.ndarray:
    """Of the training pictures. A trainer of the head alone has them already."""
    kept = trainer._kept.get(head_of(trainer.model._graph)[0].inputs[0])
    return trainer.model.features(data.train.images) if kept is None else flat(kept)


def in_words(seconds: float) -> str:
    if seconds < 90:
        return f"{10 * math.ceil(seconds / 10)} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 5400 else f"{seconds / 3600:.1f} hours"
