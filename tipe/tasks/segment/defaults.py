"""The recipe for masks. docs/segment.md has the measurements."""

from tipe.data.labels.masks.dataset import as_masked
from tipe.graph.ends import gives_image
from tipe.rules import Choice, Draft, Rules
from tipe.support.chunks import ceil_div
from tipe.tasks.mirroring import flip_choice
from tipe.tasks.segment.patches import BATCH, Patches
from tipe.tasks.segment.regions import regions_of

PATCH, PATCH_UNIT = 128, 32  # pixels of a side: the usual, and what an encoder's halvings need
STEPS, LEAST_EPOCHS = 400, 20


def image_size(draft: Draft) -> Choice:
    if draft.trained and gives_image(draft.trained.graph, draft.trained.shapes):
        return Choice(draft.trained.input_shape[1:], "the patches that the model was trained on")
    sides = tuple(min(PATCH, max(1, round(side / PATCH_UNIT)) * PATCH_UNIT) for side in draft.train.shape[1:])
    return Choice(sides, "patches keep the full resolution, in memory that does not depend on the pictures' size")


def epochs(draft: Draft) -> Choice:
    steps = ceil_div(Patches(as_masked(draft.train), draft["image_size"]).count, draft["batch_size"])
    return Choice(max(LEAST_EPOCHS, ceil_div(STEPS, steps)), f"at least {LEAST_EPOCHS}, and {STEPS} steps")


def flip(draft: Draft) -> Choice:
    data = as_masked(draft.train)
    classes = data.classes or ()
    return flip_choice(regions_of(data) if len(classes) > 2 else [], classes)


DEFAULTS: Rules = {
    "model": lambda draft: None if draft.trained else Choice("unet", "it is small enough to learn from a few pictures"),
    "image_size": image_size,
    "batch_size": Choice(BATCH, "a patch has many pixels to learn from"),
    "epochs": epochs,
    "flip": flip,
    "shift": Choice(0, "patches are cut at random places already"),
    "views": Choice(None),
}
