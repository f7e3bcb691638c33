"""Every setting of `tipe.train`, declared once.

The checks, the options of `tipe train`, and the signature and docstring of `tipe.train` all come from here.
A default that depends on the data is None here, and is chosen in `resolve.py`.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tipe import zoo
from tipe.augment import FILLS, Augment
from tipe.data.options import ReadSettings
from tipe.data.sources.finding import NAMES
from tipe.data.sources.selection import names_from_root
from tipe.engine.machine import FLOAT32, PRECISIONS
from tipe.errors import ArgumentError, check_choice, check_float, check_int
from tipe.nn.losses import CrossEntropy
from tipe.ops.loss import LOSSES, Loss
from tipe.support.settings import declarations, flag, given_settings, setting, setting_fields
from tipe.tasks import TASKS
from tipe.training.optimizers import SGD, Adam, AdamW, Optimizer
from tipe.training.schedule import KINDS, Schedule
from tipe.zoo.hub import DEFAULT_PRESET

MOST_FOLDS = 100
STRIDES = (4, 8, 16)
DATA_HELP = (
    "a folder of images, with any labels, boxes or masks; a table of labels; IDX, CSV, .npz or CIFAR-10 files; "
    f"a zip or tar archive; or one of {', '.join(NAMES)}"
)
WITH_SGD = ("optimizer", ("sgd",))
WITH_ADAM = ("optimizer", ("adam", "adamw"))
WITH_STEP_SCHEDULE = ("schedule", ("step",))
WITH_CROSS_ENTROPY = ("loss", ("cross-entropy",))


def whole_number(name: str, value: object) -> int:
    """Return the value of the setting `name`, or raise ArgumentError unless it is a whole number from 1 up."""
    return check_int(flag(name), value)


def fraction(name: str, value: object) -> float:
    """Return the value of the setting `name`, or raise ArgumentError unless it is at least 0 and less than 1."""
    return check_float(flag(name), value, 0, 1)


def share(name: str, value: object) -> float:
    """Return the value of the setting `name`, or raise ArgumentError unless it lies between 0 and 1."""
    return check_float(flag(name), value, 0, 1, "()")


def fold_count(name: str, value: object) -> int:
    """Return a number of folds, if it is 0 or at least 2.

    `name` is the setting's name, for the error message. 0 turns cross-validation off.
    """
    count = check_int(flag(name), value, 0, MOST_FOLDS)
    if count == 1:
        raise ArgumentError("--folds must be at least 2, or 0 to test on a split that is held out")
    return count


def zoom_factor(name: str, value: object) -> float:
    """Return the value of the setting `name`, or raise ArgumentError unless it is from 0.01 to 1."""
    return check_float(flag(name), value, 0.01, 1, "[]")


def cell_side(name: str, value: object) -> int:
    """Return the value of the setting `name`, or raise ArgumentError unless a backbone has a stage of that stride."""
    stride = check_int(flag(name), value)
    if stride not in STRIDES:
        raise ArgumentError(f"{flag(name)} must be 4, 8 or 16, not {stride}")
    return stride


def pretrained_source(name: str, value: object) -> object:
    """Return the value of the setting `pretrained`, with True turned into the default preset and False into None.

    A preset is a short name for some pretrained weights. Any other value, such as a path, is returned as it is. `name`
    is not used: every setting's converter is given it.
    """
    if isinstance(value, bool):
        return DEFAULT_PRESET if value else None
    return value


def frozen_layers(name: str, value: object) -> object:
    """Return the value of the setting `freeze`, with its two short forms expanded.

    One layer's name becomes a list of it. An empty list, which a bare --freeze gives, becomes True: every layer but the
    head. `name` is not used: every setting's converter is given it.
    """
    if isinstance(value, str):
        return [value]
    return True if isinstance(value, tuple | list) and not value else value


@dataclass(frozen=True, kw_only=True)
class DataSettings(ReadSettings):
    """What to train on, and how to split it."""

    data: str | None = setting(
        f"{DATA_HELP} (default: mnist-sample; for train.py, datasets/mnist)",
        is_path=True,
        may_change=True,  # since it may have moved. It is known by its fingerprint
        command_line={"metavar": "D"},
    )
    validation: float = setting(
        "the share held out to choose the best epoch, if the data has no such split", 0.1, convert=fraction
    )
    folds: int | None = setting(
        "cross-validate in K folds, and then train on everything; 0 holds a fifth out (default: 5 if the data has no "
        "test split, and only the head of a preset is trained or a fifth would hold too few groups)",
        convert=fold_count,
        command_line={"metavar": "K"},
    )
    teacher: str | None = setting(
        "a trained model to distil: its predictions are trained on beside the labels",
        is_path=True,
        command_line={"metavar": "MODEL"},
    )
    unlabelled: str | None = setting(
        "a folder of more images, for the teacher to label", is_path=True, command_line={"metavar": "DIR"}
    )


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """What to start from, and which of its layers to train."""

    model: str | None = setting(
        f"{', '.join(zoo.NAMES)}, or a model file to fine-tune "
        "(default: lenet5 for grey images of 12 to 32 pixels, else resnet20; unet to segment)",
        is_path=True,
        command_line={"metavar": "NAME|FILE"},
    )
    pretrained: str | None = setting(
        "start from pretrained weights: the preset best, fast or small; or a Hugging Face repository of timm's, a "
        f"folder or a .safetensors file; alone, it means {DEFAULT_PRESET}. The defaults then become those of "
        "fine-tuning",
        convert=pretrained_source,
        is_path=True,
        command_line={"nargs": "?", "const": DEFAULT_PRESET, "metavar": "SOURCE"},
    )
    input_shape: tuple[int, ...] | None = setting(
        "one sample's shape, if an ONNX file leaves it open", command_line={"metavar": "C,H,W"}
    )
    normalize: str | None = setting(
        "put a layer in front with the data's or ImageNet's mean and standard deviation",
        choices=("data", "imagenet", "none"),
    )
    dropout: float | None = setting(
        "the dropout before a zoo model's last layer (default: 0.5 for alexnet and vgg16, else 0)"
    )
    new_head: bool | None = setting("give a model file a new last layer even if it has as many classes as the data")
    stages: int | None = setting(
        "how many of the backbone's last stages a new head sees (default: chosen for a preset, else 1)",
        convert=whole_number,
    )
    peaks: bool | None = setting(
        "whether the head sees the earlier stages through max pooling, beside average pooling", is_negatable=True
    )
    zoom: float | None = setting(
        "the factor that images are scaled by before they are cut into tiles, to segment or detect (default: by "
        "the labels)",
        convert=zoom_factor,
    )
    stride: int | None = setting(
        "the output stride of a new detector or keypoint model: 4, 8 or 16 (default: chosen from the labels)",
        convert=cell_side,
    )
    freeze: tuple[str, ...] | bool | None = setting(
        "freeze these layers: names, prefixes or globs; alone or True, the whole backbone",
        convert=frozen_layers,
        is_negatable=True,
        command_line={"nargs": "*", "metavar": "LAYER"},
    )


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """How long to train, and what to minimise."""

    epochs: int | None = setting(
        "the number of epochs, in total (default: 8, or up to 30 for a small set; fine-tuning, detection and "
        "keypoints go on while they improve)",
        convert=whole_number,
        may_change=True,
    )
    batch_size: int | None = setting(
        "the number of images in each step (default: 64, or 16 for under 1000 images)", convert=whole_number
    )
    seed: int = setting("the seed of the initial weights, shuffling, dropout and augmentation", 0)
    precision: str = setting(
        "mixed, or bf16, rounds the operands of large products to 16 bits, which is faster; tests and exports stay in "
        "float32 (default: mixed if only the last layer of a large pretrained network is trained; else fp32)",
        FLOAT32,
        choices=PRECISIONS,
    )
    patience: int | None = setting("stop after this many epochs without a better validation result", may_change=True)
    loss: str | None = setting(
        "the loss function (default: cross-entropy to classify, bce for multilabel, mse to regress, dice to segment)",
        choices=LOSSES,
    )
    label_smoothing: float = setting("the label smoothing of cross-entropy", 0.1, needs=WITH_CROSS_ENTROPY)
    class_weights: tuple[float, ...] | str | None = setting(
        "for cross-entropy: how much each class's images count; `balanced`; `none`; or `corrected`, which shifts the "
        "logits after training (default: that, for uneven classes on a pretrained network)",
        needs=WITH_CROSS_ENTROPY,
        command_line={"metavar": "W,W,..."},
    )
    recall: float | None = setting(
        "for two classes: choose the threshold that catches this share of one, such as 0.99", convert=share
    )
    positive: str | None = setting(
        "the class that --recall is to catch (default: the rare one)", command_line={"metavar": "CLASS"}
    )


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    """The update rule, and the schedule of its learning rate."""

    optimizer: str = setting("the optimiser", "adamw", choices=("adamw", "adam", "sgd"))
    lr: float | None = setting(
        "the peak learning rate (default: 0.004, or 0.05 with sgd; 0.0003 or 0.005 for alexnet, vgg16 and a large "
        "model file. Fine-tuning chooses one for each layer)"
    )
    weight_decay: float | None = setting("the weight decay (default: 0.01 with adamw, else 0)")
    betas: tuple[float, ...] = setting(
        "the decay rates of adam's and adamw's moments",
        (0.9, 0.999),
        needs=WITH_ADAM,
        command_line={"metavar": "B1,B2"},
    )
    eps: float = setting("the epsilon of adam and adamw", 1e-8, needs=WITH_ADAM)
    momentum: float = setting("the momentum of sgd", 0.9, needs=WITH_SGD)
    nesterov: bool | None = setting("for sgd: Nesterov's momentum", needs=WITH_SGD)
    clip_norm: float | None = setting(
        "clip the gradient's norm to this (default: 1 for a new model with balanced class weights)"
    )
    schedule: str = setting(
        "how the learning rate falls after the warm-up. Fine-tuning and detection take `adaptive` unless --epochs is "
        "given: it holds the rate while the run improves",
        "linear",
        choices=KINDS,
    )
    warmup: float = setting("the share of the steps over which the learning rate rises", 0.2)
    milestones: tuple[float, ...] = setting(
        "for the step schedule: where the learning rate drops, as shares of the run",
        (0.5, 0.75),
        needs=WITH_STEP_SCHEDULE,
    )
    gamma: float = setting("for the step schedule: the factor at each milestone", 0.1, needs=WITH_STEP_SCHEDULE)


@dataclass(frozen=True, kw_only=True)
class AugmentationSettings:
    """The random changes to the training images."""

    shift: int | None = setting(
        "move each image by up to this many pixels (default: 1, or 0 to regress or if the model takes no images)"
    )
    flip: bool | None = setting(
        "mirror half of the images (default: only when fine-tuning, segmenting or detecting)", is_negatable=True
    )
    crop: float | None = setting(
        "take a random crop, of at least this share of the area (default: 0.5 when fine-tuning, else 1)"
    )
    views: int | None = setting(
        "how many augmented versions of each image the frozen layers, or the teacher, are run on"
    )
    average_flips: bool | None = setting(
        "with --flip: the tested and exported model averages each image and its mirror image"
    )
    rotate: float = setting("rotate by up to this many degrees", 0.0)
    scale: float = setting("zoom by up to this fraction", 0.0)
    erase: float = setting("the probability of blanking a random rectangle", 0.0)
    fill: str = setting(
        "what fills the gap that a shift or rotation leaves; auto is black for an image on black, and else its border",
        "auto",
        choices=FILLS,
    )


# By their headings in `tipe train --help`.
GROUPS: dict[str, type] = {
    "data": DataSettings,
    "model": ModelSettings,
    "training": TrainingSettings,
    "optimiser": OptimizerSettings,
    "augmentation": AugmentationSettings,
}


@dataclass(frozen=True, kw_only=True)
class Recipe(AugmentationSettings, OptimizerSettings, TrainingSettings, ModelSettings, DataSettings):
    """The settings of a run: the options of `tipe train`, by the same names. `help(tipe.train)` describes each.

    A setting that is None is left to be chosen from the data and the model, or does not apply.

    Example:
        >>> tipe.Recipe(epochs=3).optimizer
        'adamw'
    """

    def __post_init__(self) -> None:
        """Check and convert each setting, and refuse an unknown task."""
        super().__post_init__()
        if self.task is not None:
            check_choice("task", self.task, TASKS)


FIELDS = setting_fields(Recipe)
SETTINGS = declarations(Recipe)


def checked_settings(arguments: Mapping[str, object]) -> dict[str, Any]:
    """Return the user's keyword `arguments` that are not None, checked and converted by building a `Recipe` of them.

    Paths are made absolute, so that a run can be resumed from any folder.
    """
    given = given_settings(arguments, SETTINGS)
    recipe = Recipe(**given)
    checked = {name: getattr(recipe, name) for name in given if getattr(recipe, name) is not None}
    for name, value in checked.items():
        # A built-in architecture's name, such as "resnet20", stays a name even if a file has it too.
        if SETTINGS[name].is_path and value not in zoo.NAMES and os.path.exists(os.path.expanduser(value)):
            checked[name] = os.path.abspath(os.path.expanduser(value))
    for name in ("images", "labels"):  # which start inside the data
        if name in checked and os.path.isdir(checked.get("data", "")):
            names = (names_from_root(pattern, Path(checked["data"]), flag(name)) for pattern in checked[name])
            checked[name] = tuple("/".join(path) or "." for path in names)
    return checked


def check_combination(recipe: Recipe, given: Mapping[str, object]) -> None:
    """Refuse settings that contradict each other, and `given` ones that others would leave without effect.

    `recipe` has every setting, with defaults filled in. `given` has only those that the user gave.
    """
    for name in given:
        # None, or (another setting, the values of it with which this one has an effect).
        needs = SETTINGS[name].needs
        # The other setting may also be None, which means that it is yet to be chosen.
        if needs and getattr(recipe, needs[0]) not in (*needs[1], None):
            raise ArgumentError(f"{flag(name)} needs {flag(needs[0])} {' or '.join(needs[1])}")
    if recipe.model is not None and recipe.pretrained is not None:
        raise ArgumentError("--model and --pretrained both name the model; give one of them")
    # Views are fixed augmented copies of each image. A teacher is a trained model whose predictions are trained on.
    if recipe.views is not None and not recipe.freeze and not recipe.teacher:
        raise ArgumentError("--views needs --freeze: they are what the frozen layers are run on")
    if recipe.unlabelled and not recipe.teacher:
        raise ArgumentError("--unlabelled needs --teacher, a model to label those images")
    if recipe.folds and recipe.teacher:
        raise ArgumentError("--folds cannot be used with --teacher, which may have been trained on every fold")
    if recipe.folds and ("validation" in given or "patience" in given):
        raise ArgumentError("with --folds the model is trained on everything, so leave out --validation and --patience")
    if recipe.average_flips and not recipe.flip:
        raise ArgumentError("--average-flips needs --flip, so that the model is trained on mirror images")
    for make in (optimizer_of, schedule_of, augment_of):  # each of which refuses values out of range
        make(recipe)


def optimizer_of(recipe: Recipe) -> Optimizer:
    """Return the optimiser that a recipe describes."""
    learning_rate = recipe.lr or 0.0
    weight_decay = recipe.weight_decay or 0.0
    if recipe.optimizer == "sgd":
        return SGD(learning_rate, recipe.momentum, weight_decay, bool(recipe.nesterov))
    adam = Adam if recipe.optimizer == "adam" else AdamW
    return adam(learning_rate, recipe.betas, recipe.eps, weight_decay)  # type: ignore[arg-type]


def schedule_of(recipe: Recipe) -> Schedule:
    """Return the schedule of the learning rate that a recipe describes."""
    return Schedule(recipe.schedule, recipe.warmup, recipe.milestones, recipe.gamma)


def augment_of(recipe: Recipe) -> Augment:
    """Return the augmentation that a recipe describes, which may be one that changes nothing."""
    return Augment(
        shift=recipe.shift or 0,
        flip=bool(recipe.flip),
        rotate=recipe.rotate,
        scale=recipe.scale,
        erase=recipe.erase,
        fill=recipe.fill,
        crop=1.0 if recipe.crop is None else recipe.crop,
    )


def loss_of(recipe: Recipe) -> Loss:
    """Return the loss that a recipe (a run's settings) names. Its defaults must have been filled in."""
    loss_class = LOSSES[str(recipe.loss)]
    if loss_class is not CrossEntropy:
        return loss_class()
    class_weights = None if recipe.class_weights in ("none", "corrected") else recipe.class_weights
    # With "samples", a sample's whole loss is multiplied by its class's weight. PyTorch instead weights each class's
    # term within the loss, which differs if labels are smoothed.
    return CrossEntropy(recipe.label_smoothing, class_weights, weigh="samples")
