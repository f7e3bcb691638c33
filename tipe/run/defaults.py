"""The defaults of a run, where neither its task nor its starting point has another."""

from tipe.rules import Choice, Draft, Rules
from tipe.run.config import SETTINGS
from tipe.support.chunks import ceil_div

EPOCHS, MOST_EPOCHS = 8, 30
LEAST_STEPS = 600  # that a schedule needs to settle
SMALL_SET = 1000  # images, under which smaller batches give it those steps
VIEWS = 4  # of each image, for frozen layers to be run on
LARGE_MODEL = 10**6  # parameters, from which the usual rate wrecks a network that has no BatchNorm
LARGE_ZOO_MODELS = ("alexnet", "vgg16")


def validation(draft: Draft) -> Choice:
    return Choice(0.0, "after its folds, the model learns from everything") if draft["folds"] else Choice(0.1)


def model(draft: Draft) -> Choice | None:
    channels, *sides = draft.train.shape
    if draft.trained:
        return None
    if channels == 1 and 12 <= min(sides) <= max(sides) <= 32:
        return Choice("lenet5", "the images are small and grey")
    return Choice("resnet20", "it takes images of any shape")


def batch_size(draft: Draft) -> Choice:
    if len(draft.train) < SMALL_SET:
        return Choice(16, f"under {SMALL_SET:,} images need smaller batches, to give enough steps")
    return Choice(64)


def epochs(draft: Draft) -> Choice:
    needed = ceil_div(LEAST_STEPS, ceil_div(len(draft.train), draft["batch_size"]))
    if needed > EPOCHS:
        return Choice(min(needed, MOST_EPOCHS), f"a schedule needs about {LEAST_STEPS} steps to settle")
    return Choice(EPOCHS)


def usual_rate(draft: Draft) -> Choice:
    return Choice(0.05 if draft["optimizer"] == "sgd" else 0.004)


def lr(draft: Draft) -> Choice:
    trained = draft.trained
    is_large = trained.graph.ends["parameter"] > LARGE_MODEL if trained else draft["model"] in LARGE_ZOO_MODELS
    if is_large and not draft["freeze"]:
        return Choice(0.005 if draft["optimizer"] == "sgd" else 0.0003, "the usual rate can wreck so large a network")
    return usual_rate(draft)


def clip_norm(draft: Draft) -> Choice | None:
    is_needed = draft["class_weights"] == "balanced" and not draft.trained
    return Choice(1.0, "a batch with a rare image has a far longer gradient") if is_needed else None


def views(draft: Draft) -> Choice | None:
    return Choice(min(VIEWS, draft["epochs"]), "frozen layers run once for each view") if draft["freeze"] else None


def shift(draft: Draft) -> Choice:
    shape = draft.trained.input_shape if draft.trained else draft.train.shape
    return Choice(1) if len(shape) == 3 else Choice(0, "the model takes no images")


GENERAL: Rules = {name: Choice(field.default) for name, field in SETTINGS.items()} | {
    "validation": validation,
    "model": model,
    "batch_size": batch_size,
    "epochs": epochs,
    "lr": lr,
    "weight_decay": lambda draft: Choice(0.01 if draft["optimizer"] == "adamw" else 0.0),
    "clip_norm": clip_norm,
    "views": views,
    "shift": shift,
}
