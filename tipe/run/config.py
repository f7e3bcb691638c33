"""The settings that define a run of `tipe.train`."""

import dataclasses
import os
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from tipe import zoo
from tipe.augment import FILLS, Augment
from tipe.data.options import MASK_VALUES, ORIENTATIONS
from tipe.engine.machine import FLOAT32, PRECISIONS
from tipe.errors import ArgumentError, one_of, suggest, whole
from tipe.graph.preparation import LAYOUTS, RESIZES, TILE
from tipe.ops.loss import LOSSES
from tipe.support.records import conform
from tipe.tasks import TASKS
from tipe.training.schedule import KINDS
from tipe.zoo.hub import DEFAULT

MOST_FOLDS = 100
PATH_SETTINGS = {"data", "model", "pretrained", "teacher", "unlabelled"}  # whose values may be paths
CHOICES: dict[str, Collection[str]] = {
    "task": TASKS,
    "resize": [*RESIZES, TILE],
    "orientation": ORIENTATIONS,
    "mask_values": MASK_VALUES,
    "layout": LAYOUTS,
    "normalize": ("data", "imagenet", "none"),
    "loss": LOSSES,
    "optimizer": ("adamw", "adam", "sgd"),
    "schedule": KINDS,
    "fill": FILLS,
    "precision": PRECISIONS,
}
# setting: (another, the values of it without which the first would be ignored)
NEEDS = {
    **dict.fromkeys(["momentum", "nesterov"], ("optimizer", ["sgd"])),
    **dict.fromkeys(["betas", "eps"], ("optimizer", ["adam", "adamw"])),
    **dict.fromkeys(["milestones", "gamma"], ("schedule", ["step"])),
    **dict.fromkeys(["label_smoothing", "class_weights"], ("loss", ["cross-entropy"])),
}


@dataclass(frozen=True)
class Recipe:
    """The options of `tipe train`, by the same names. None leaves one to be chosen from the data and the model."""

    data: str | None = None
    task: str | None = None
    image_size: tuple[int, ...] | None = None
    channels: int | None = None
    resize: str | None = None
    layout: str | None = None
    validation: float = 0.1

    model: str | None = None
    pretrained: str | None = None
    input_shape: tuple[int, ...] | None = None
    normalize: str | None = None
    dropout: float | None = None
    new_head: bool | None = None
    freeze: tuple[str, ...] | bool | None = None  # layers' names, or True for all that the run has not added

    epochs: int | None = None
    batch_size: int | None = None
    seed: int = 0
    patience: int | None = None
    loss: str | None = None
    label_smoothing: float = 0.1
    class_weights: tuple[float, ...] | str | None = None

    optimizer: str = "adamw"
    lr: float | None = None
    weight_decay: float | None = None
    betas: tuple[float, ...] = (0.9, 0.999)
    eps: float = 1e-8
    momentum: float = 0.9
    nesterov: bool | None = None
    clip_norm: float | None = None
    schedule: str = "linear"
    warmup: float = 0.2
    milestones: tuple[float, ...] = (0.5, 0.75)
    gamma: float = 0.1

    shift: int | None = None
    flip: bool | None = None
    average_flips: bool | None = None
    rotate: float = 0.0
    scale: float = 0.0
    erase: float = 0.0
    fill: str = "auto"
    crop: float | None = None
    views: int | None = None

    target: tuple[str, ...] | None = None
    group: str | None = None
    skip_unreadable: bool | None = None
    ignore: str | None = None

    orientation: str | None = None
    mask_values: str | None = None

    folds: int | None = None
    stages: int | None = None
    peaks: bool | None = None
    teacher: str | None = None
    unlabelled: str | None = None
    precision: str = FLOAT32

    def __post_init__(self) -> None:
        conform(self)
        for name, choices in CHOICES.items():
            if getattr(self, name) is not None:
                one_of(name, getattr(self, name), choices)

    def check_needs(self, given: dict[str, Any]) -> None:
        """Refuse settings that others leave without effect."""
        for name in given.keys() & NEEDS.keys():
            other, values = NEEDS[name]
            if getattr(self, other) not in (*values, None):
                raise ArgumentError(f"{flag(name)} needs {flag(other)} {' or '.join(values)}")
        if self.model is not None and self.pretrained is not None:
            raise ArgumentError("--model and --pretrained both name the model; give one of them")
        if self.views is not None and not self.freeze and not self.teacher:
            raise ArgumentError("--views needs --freeze: they are what the frozen layers are run on")
        if self.unlabelled and not self.teacher:
            raise ArgumentError("--unlabelled needs --teacher, a model to answer for those pictures")
        if self.folds and self.teacher:
            raise ArgumentError("--folds cannot judge a taught model, since its teacher may know every fold")
        if self.folds and given.keys() & {"validation", "patience"}:
            raise ArgumentError(
                "with --folds the model learns from everything, so leave out --validation and --patience"
            )
        if self.average_flips and not self.flip:
            raise ArgumentError("--average-flips needs --flip, so that the model learns mirror images")


SETTINGS = {field.name: field for field in dataclasses.fields(Recipe)}


def augment_of(settings: Any) -> Augment:
    moves = {name: settings[name] for name in ("shift", "flip", "rotate", "scale", "erase", "fill", "crop")}
    return Augment(**{name: value for name, value in moves.items() if value is not None})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def normal_form(settings: dict[str, Any]) -> dict[str, Any]:
    """Those that are given, as a Recipe holds them. Paths are made absolute, so that a run resumes from anywhere."""
    if name := min(settings.keys() - SETTINGS, default=None):
        raise ArgumentError(f"there is no setting {name!r}; {suggest(name, SETTINGS)}")
    given = {name: value for name, value in settings.items() if value is not None}
    if isinstance(given.get("pretrained"), bool) and given.pop("pretrained"):
        given["pretrained"] = DEFAULT
    for name in given.keys() & PATH_SETTINGS:
        given[name] = value = os.fspath(given[name]) if isinstance(given[name], os.PathLike) else given[name]
        if isinstance(value, str) and os.path.exists(path := os.path.expanduser(value)) and value not in zoo.NAMES:
            given[name] = os.path.abspath(path)
    if isinstance(target := given.get("target"), str):
        given["target"] = [target]
    if isinstance(given.get("ignore"), int):
        given["ignore"] = str(given["ignore"])
    if isinstance(size := given.get("image_size"), int):
        given["image_size"] = (size, size)
    if isinstance(freeze := given.get("freeze"), str):
        given["freeze"] = [freeze]
    elif isinstance(freeze, tuple | list) and not freeze:  # as a bare --freeze gives
        given["freeze"] = True
    for name in given.keys() & {"epochs", "batch_size", "stages"}:
        whole(flag(name), given[name])
    if whole("--folds", given.get("folds", 0), 0, MOST_FOLDS) == 1:
        raise ArgumentError("--folds must be at least 2, or 0 to test on a part that is held out")
    recipe = Recipe(**given)
    return {name: getattr(recipe, name) for name in given}
