"""The recipe for the task `segment`. docs/segment.md gives the reasons for its numbers."""

import math
from typing import Any

import numpy as np

from tipe import zoo
from tipe.data import Data, sources
from tipe.dataset.scenes import Scenes
from tipe.errors import ArgumentError, DataError, whole
from tipe.graph import Graph
from tipe.graph.ends import gives_picture
from tipe.model import Model, decoders, patches
from tipe.model.patches import Patches
from tipe.support.terminal import note
from tipe.workflows import setup, transfer
from tipe.workflows.recipe import Recipe, flag

PATCH, PATCH_UNIT = 128, 32  # pixels of a side: the usual, and what an encoder's halvings need
STEPS, LEAST_EPOCHS = 400, 20
UNUSED = ("resize", "class_weights", "label_smoothing", "views", "average_flips", "group")


def applies(s: Recipe, source: Any) -> bool:
    if s.task or s.target or isinstance(source, Data | tuple | list):
        return (s.task or getattr(source, "task", None)) == "segment"
    return sources.holds_masks(source)


def refuse_unused(given: dict[str, Any]) -> None:
    for name in given.keys() & UNUSED:
        raise ArgumentError(f"{flag(name)} is not for the task segment")


def settle(s: Recipe, data: Data, loaded: Model | None) -> None:
    """A patch is no larger than the pictures."""
    assert isinstance(data.train, Scenes)
    if len(data.classes or ()) < 2:
        raise DataError(f"the masks mark nothing: they have only the value(s) {list(data.classes or ())}")
    if loaded and gives_picture(loaded._graph, loaded._engine.shapes):
        s.fill_in(image_size=loaded.input_shape[1:])
    s.fill_in(
        image_size=tuple(min(PATCH, max(1, round(side / PATCH_UNIT)) * PATCH_UNIT) for side in data.train.shape[1:])
    )
    s.fill_in(batch_size=patches.BATCH, flip=True, shift=0, model=None if loaded else "unet")
    steps = math.ceil(Patches(data.train, s.image_size or ()).count / whole("--batch-size", s.batch_size))
    s.fill_in(epochs=max(LEAST_EPOCHS, math.ceil(STEPS / steps)))
    setup.settle(s, data, None)


def make_model(s: Recipe, data: Data, loaded: Model | None) -> Model:
    """A new U-Net; a model that segments already; or a U-Net over a classifier."""
    assert isinstance(data.train, Scenes) and s.image_size
    classes = data.classes or ()
    if not loaded:
        if s.model != "unet":
            raise ArgumentError(f"{s.model} does not segment; use unet, --pretrained, or a model file")
        model = zoo.unet((data.train.shape[0], *s.image_size), len(classes), dropout=s.dropout, seed=s.seed)
    elif not gives_picture((model := setup.at_size(loaded, s.image_size))._graph, model._engine.shapes):
        model = Model._of(decoders.unet_over(model._graph, len(classes), s.seed), s.seed)
    else:
        model.task = "segment"
        if s.new_head or model._engine.shapes[model._graph.outputs[0]][0] != len(classes) or model._task().ending.op:
            note(f"the model's head is replaced by a new one, for {len(classes)} classes")
            model = model.with_head(len(classes), seed=s.seed)
    if set(classes) != set(model.classes or ()):
        model.classes = classes
    return setup.normalized(s, model, Patches(data.train, s.image_size).sample(64))


def is_untrained(graph: Graph) -> bool:
    """BatchNorm's statistics start as 0 and 1, and any training moves them."""
    statistics = list(map(graph.array, graph.names("statistic")))
    return bool(statistics) and all(np.isin(array, (0, 1)).all() for array in statistics)


def options(s: Recipe, model: Model, loaded: Model | None, chooses_rate: bool) -> dict[str, Any]:
    """For the trainer. What was trained before learns gently, and keeps its statistics."""
    if not loaded or is_untrained(loaded._graph):
        return {}
    graph = model._graph
    weights, statistics = (
        [name for name in graph.names(role) if name in loaded._graph.tensors] for role in ("parameter", "statistic")
    )
    frozen = list(s.freeze or ())
    if s.freeze == ():  # all but the new layers, or else but the head
        has_new = len(weights) < len(graph.names("parameter"))
        body = graph if has_new else decoders.with_classes(graph, 1, 0)
        frozen = [name for name in weights if name in body.tensors]
    sizes, gentle = transfer.relative_rates(graph), transfer.RATE / (s.lr or 1)
    rates = {name: gentle * sizes.get(name, 1) for name in weights}
    return {"freeze": frozen + statistics, "rates": rates if chooses_rate else None}
