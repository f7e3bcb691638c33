"""The recipe for boxes. docs/detect.md has the measurements."""

import math

import numpy as np

from tipe.data.labels.boxes.dataset import BoxedImages, as_boxed
from tipe.errors import ArgumentError
from tipe.graph import maps_under
from tipe.graph.preparation import TILE, Preparation
from tipe.rules import Choice, Draft, Rules
from tipe.support.chunks import ceil_div
from tipe.tasks.detect.windows import training_views
from tipe.tasks.mirroring import LabelledObject, flip_choice

SMALL_BOX = 22  # pixels that the smallest class's boxes are to have in the input
LEAST_SIDE, MOST_SIDE, TILE_SIDE, UNIT = 256, 640, 256, 32
BATCH = 16  # which fills the widest vector
PIXELS = 3.1e8  # that a run learns from
STEPS = 160, 400  # the fewest and the most in which it does so
FROM_SCRATCH = 4  # times as many steps, without pretrained weights
EPOCHS = 4, 60
VIEWS = 6


def small_side(data: BoxedImages, is_relative: bool) -> float:
    """The median side of the smallest class's boxes: in pixels, or as a share of their pictures' longer sides."""
    boxes = data.counted_boxes
    sides = np.sqrt(np.prod(boxes[:, 2:4] - boxes[:, :2], axis=1))
    sides /= np.array([max(boxed.size) for boxed in data.pictures])[boxes[:, 5].astype(int)] if is_relative else 1
    return float(min((np.median(sides[boxes[:, 4] == kind]) for kind in np.unique(boxes[:, 4])), default=math.inf))


def needed_side(data: BoxedImages) -> float:
    """Of an input that shows the pictures whole. None is enlarged."""
    return min(SMALL_BOX / small_side(data, True), float(np.median([max(boxed.size) for boxed in data.pictures])))


def own_preparation(draft: Draft) -> Preparation | None:
    graph = draft.trained.graph if draft.trained else None
    return graph.preparation if graph and maps_under(graph.nodes, graph.outputs[0]) else None


def resize(draft: Draft) -> Choice:
    if own := own_preparation(draft):
        return Choice(own.resize, "the model was trained so")
    if needed_side(as_boxed(draft.train)) > max(MOST_SIDE, *draft.given.get("image_size", [0])):
        why = "the objects are too small for the pictures to be shrunk, so those are taken in tiles; see --resize pad"
        return Choice(TILE, why, is_risky=True)
    return Choice("pad", "the whole picture fits, in its own shape")


def image_size(draft: Draft) -> Choice:
    data = as_boxed(draft.train)
    if own := own_preparation(draft):
        return Choice(own.shape[1:], "the model was trained so")
    if draft["resize"] == TILE:
        large = np.quantile((data.counted_boxes[:, 2:4] - data.counted_boxes[:, :2]).max(axis=1), 0.95) * zoom(data)
        return Choice(
            (in_units(min(max(TILE_SIDE, 4 * large), MOST_SIDE)),) * 2, "a tile's overlap holds a large object"
        )
    longest = float(np.median([max(boxed.size) for boxed in data.pictures]))
    side = min(max(needed_side(data), min(LEAST_SIDE, longest)), MOST_SIDE)
    shares = np.quantile([np.divide(boxed.size[::-1], max(boxed.size)) for boxed in data.pictures], 0.8, axis=0)
    return Choice(
        tuple(in_units(side * share) for share in shares), f"small boxes get about {SMALL_BOX} pixels, or more"
    )


def in_units(side: float) -> int:
    return UNIT * max(2, math.ceil(side / UNIT - 0.25))


def zoom(data: BoxedImages) -> float:
    return float(f"{min(1, SMALL_BOX / small_side(data, False)):.2g}")


def preparation(draft: Draft) -> Preparation:
    data, own, (height, width) = as_boxed(draft.train), own_preparation(draft), draft["image_size"]
    if draft["resize"] == "crop":
        raise ArgumentError("a crop would cut objects off; to detect, --resize is pad, stretch or tile")
    factor = 1 if draft["resize"] != TILE else own.zoom if own and own.resize == TILE else zoom(data)
    return Preparation(data.shape[0], height, width, draft["resize"], scale=data.scale, zoom=factor)


def epochs(draft: Draft) -> Choice:
    steps = int(np.clip(PIXELS / BATCH / math.prod(draft["image_size"]), *STEPS)) * (
        1 if draft.trained else FROM_SCRATCH
    )
    each = ceil_div(len(training_views(as_boxed(draft.train), preparation(draft))), draft["batch_size"])
    return Choice(int(np.clip(round(steps / each), *EPOCHS)), f"it takes about {steps} steps")


def flip(draft: Draft) -> Choice:
    data = as_boxed(draft.train)
    objects = []
    for *corners, label, row in data.counted_boxes:
        boxed = data.pictures[int(row)]
        box = np.divide(corners, boxed.size * 2)
        objects.append(LabelledObject(boxed.pixels, box, int(label), int(data.group_keys[int(row)])))
    return flip_choice(objects, data.classes or ())


DEFAULTS: Rules = {
    "model": Choice(None),
    "resize": resize,
    "image_size": image_size,
    "batch_size": Choice(BATCH, "a picture has many cells to learn from"),
    "epochs": epochs,
    "flip": flip,
    "shift": lambda draft: Choice(min(draft["image_size"]) // 8),
    "scale": Choice(0.3),
    "fill": Choice("zero", "a repeated border would smear the objects on it"),
    "views": lambda draft: Choice(VIEWS if draft["freeze"] is True else None),
    "warmup": Choice(0.1),
    "clip_norm": Choice(10.0),
}
