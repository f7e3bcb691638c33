"""What a task answers for. The defaults serve one that gives a row of numbers for each picture."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from tipe.augment import Augment, Warp
from tipe.data.arrays import match_classes, visible
from tipe.data.dataset import Dataset
from tipe.data.labels.values import Labelling, RawLabels, as_datasets
from tipe.data.options import NUMBERS, ReadOptions
from tipe.data.raw import RawSplit
from tipe.data.sources.tree import Layout
from tipe.data.splitting import shuffled
from tipe.errors import ArgumentError, DataError, FormatError, ShapeError, instance
from tipe.evaluation import Evaluation
from tipe.graph import Graph, Node
from tipe.graph.ends import head_of
from tipe.graph.preparation import Preparation
from tipe.network import Network, editing, layout
from tipe.ops import Op
from tipe.ops.loss import LOSSES, Loss, Targets
from tipe.rules import Draft, Rules
from tipe.support.files import PathLike
from tipe.support.terminal import note
from tipe.support.text import amount, counted
from tipe.tasks.calibration import divide_logits
from tipe.tasks.feed import Feed, ImageFeed
from tipe.tasks.records import PredictOptions, Record

TASKS: dict[str, type["Task"]] = {}  # a subclass that has a name enters itself
PREVIEWED = 32  # images


class Task:
    """The class reads data and sets a run up. An instance says what one network's first output means."""

    name: ClassVar[str]
    purpose: ClassVar[str] = "estimates numbers from a picture"
    evaluation: ClassVar[type[Evaluation]]  # which has the metrics, and what makes an epoch better
    losses: ClassVar[tuple[str, ...]] = ("mse", "bce")  # that it can learn with, the default first
    defaults: ClassVar[Rules] = {}  # of a run's settings, where they differ from the general ones
    unused: ClassVar[tuple[str, ...]] = ()  # the settings that a run refuses
    cells: ClassVar[str | None] = NUMBERS  # what its labels are in a table; None if it takes neither tables nor classes
    source: ClassVar[str] = "labels"  # what a set for it must have
    layouts: ClassVar[tuple[Layout, ...]] = ()  # that recognise the folders which are laid out in ways of its own
    has_classes: ClassVar[bool] = False  # whether the outputs stand for classes, and not for measures
    has_linear_head: ClassVar[bool] = True  # whether all that it adds to a backbone is one layer on the features
    chart: ClassVar[str | None] = None  # the function in the plots.py of its folder that draws an evaluation
    backbone: ClassVar[Any] = None  # the layers that its head goes on, in a run that names no model
    keeps_early_layers: ClassVar[bool] = False  # of a pretrained backbone, if it has no linear head
    legend: ClassVar[str] = ""  # what the marks on an `illustration` mean
    least_zoom: float = 1  # to which a large picture may be shrunk before a teacher labels it
    last_op: ClassVar[Op | None] = None  # that a new run puts after the logits

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            TASKS[cls.name] = cls

    def __init__(self, network: Network) -> None:
        self.network, self.graph = network, network.graph
        self.shape, self.size, self.ending = network.output_shape, network.output_size, network.ending
        self.count = self.size  # of the things that have names

    # Reading data

    @classmethod
    def read_parts(cls, parts: Mapping[str, RawSplit], raw: RawLabels, options: ReadOptions) -> dict[str, Dataset]:
        """From images with labels in arrays, folders or tables."""
        return as_datasets(parts, *cls.read_labels(raw), cls.name, options)

    @classmethod
    def read_labels(cls, raw: RawLabels) -> Labelling:
        return raw.as_numbers()

    @classmethod
    def counts(cls, data: Dataset) -> list[int]:
        """The images of each class."""
        size, labels = len(data.classes or ()) if cls.has_classes else 0, data.labels
        if not size:
            return []
        return (np.bincount(labels, minlength=size) if labels.ndim == 1 else (labels > 0.5).sum(axis=0)).tolist()

    @classmethod
    def describe(cls, parts: list[Dataset]) -> str:
        """The labels, in words that follow "images of 1x28x28,"."""
        if cls.has_classes and parts[0].classes:
            return f"in {len(parts[0].classes)} classes"
        labels = np.concatenate([part.labels for part in parts])
        return f"with {counted(labels[0].size, 'target')} from {amount(labels.min())} to {amount(labels.max())}"

    @classmethod
    def preview(cls, data: Dataset, augment: Any) -> tuple[str, Any, list[str]]:
        """A title, some images as training sees them, and their captions."""
        rows = shuffled(len(data), 0, 0)[:PREVIEWED]
        images = data.read(rows).reshape(len(rows), *(1, *data.shape)[-3:])
        title = "Training images, augmented" if augment else "Training images"
        return title, visible(augment(images) if augment else images), [cls.caption(y, data) for y in data.labels[rows]]

    @classmethod
    def caption(cls, label: np.ndarray, data: Dataset) -> str:
        return ", ".join(map(amount, label.ravel()[:4].tolist()))

    # Setting a run up

    @classmethod
    def default_loss(cls) -> Loss:
        return LOSSES[cls.losses[0]]()

    @classmethod
    def output_count(cls, train: Dataset) -> int:
        """The classes or targets that a head needs. Data that cannot be learned from is refused here."""
        return len(train.classes) if train.classes else math.prod(train.labels.shape[1:])

    @classmethod
    def examples(cls, draft: Draft) -> Dataset:
        """Training images of the shape that the network is to take."""
        return draft.train

    @classmethod
    def chosen_preparation(cls, draft: Draft) -> Preparation | None:
        """How the network is to take pictures, if that is not how they were read."""
        return None

    @classmethod
    def keeps_head(cls, network: Network, train: Dataset, had_classes: bool) -> bool:
        """Whether a trained network's head fits the data."""
        names, known = train.classes, network.graph.classes
        are_others = cls.has_classes and had_classes and names and known and match_classes(names, known) is None
        return network.output_size == cls.output_count(train) and not are_others

    @classmethod
    def new_head(cls, graph: Graph, count: int, seed: int) -> Graph:
        return editing.replace_head(graph, count, seed)

    @classmethod
    def heads(cls, graph: Graph) -> list[Node]:
        """The layers that have weights for each class."""
        return head_of(graph)[:1]

    @classmethod
    def with_head(cls, network: Network, classes: int | tuple[str, ...], seed: int) -> Network:
        """A copy with a new head, which keeps what the old one knew of the `classes` that stay, if some change."""
        names, old = None if isinstance(classes, int) else classes, network.graph
        graph = cls.new_head(old, classes if isinstance(classes, int) else len(classes), seed)
        graph.classes = names
        if cls.has_classes and set(names or ()) != set(old.classes or ()):
            for before, after in zip(cls.heads(old), cls.heads(graph), strict=False):
                editing.carry_classes(old, graph, before, after)
        (network := Network(graph, seed)).forget_fit()
        return network

    @classmethod
    def probe_targets(cls, train: Dataset) -> tuple[np.ndarray, np.ndarray]:
        """For a ridge regression: a row of targets of like spread for each sample, and the sample's weight."""
        rows = train.labels.reshape(len(train), -1).astype(np.float64)
        return rows / (rows.std(axis=0) + 1e-30), np.ones(len(rows))

    @classmethod
    def suspects(cls, train: Dataset, features: list[np.ndarray]) -> list[dict[str, Any]]:
        """The training samples whose labels look wrong beside their pretrained features, which come in blocks."""
        return []

    calibrates: ClassVar[bool] = False  # whether it has a `calibration`

    @classmethod
    def calibration(cls, held_out: Evaluation) -> dict[str, Any]:
        """What `calibrate` is to do to a model that has given these answers on pictures that it did not learn."""
        return {}

    def calibrate(self, calibration: dict[str, Any]) -> None:
        """In place."""
        if "temperature" in calibration:
            divide_logits(self.network, calibration["temperature"])
        if "thresholds" in calibration:
            thresholds = calibration["thresholds"]
            if (
                "temperature" in calibration and not self.graph.card.calibration.temperature
            ):  # the head could not be scaled
                odds = (np.array(thresholds) / (1 - np.array(thresholds)).clip(1e-9)) ** calibration["temperature"]
                thresholds = (odds / (1 + odds)).tolist()
            self.graph.card = replace(
                self.graph.card, calibration=replace(self.graph.card.calibration, thresholds=tuple(thresholds))
            )

    # Training

    @classmethod
    def preparation_of(cls, network: Network) -> Preparation | None:
        return network.preparation

    @classmethod
    def pictures_for(cls, network: Network, digit: bool | None = None) -> Preparation:
        """The preparation of a network that must take pictures."""
        instance("digit", digit, bool | None, "True, False or None")
        if len(network.graph.inputs) > 1 or not (record := cls.preparation_of(network)):
            raise ShapeError(f"the model does not take pictures: its input has the shape {network.input_shape}")
        return record if digit is None else replace(record, digit=digit)

    def preparation_after(self, data: Dataset) -> Preparation | None:
        """The preparation of the network, once it has learned from `data`."""
        return layout.preparation_for(self.graph, self.network.preparation, data)

    def adopt(self, data: Dataset) -> None:
        """Give the graph the preparation and the classes of the data that it is about to learn."""
        graph = self.graph
        graph.preparation = self.preparation_after(data)
        if data.classes and not set(data.classes) <= set(graph.classes or ()):
            graph.classes = data.classes if len(data.classes) == self.count else None

    def adapted(self, feed: Feed) -> tuple[Graph, Loss]:
        """For a new run: the graph, or a copy with the last layers that the task needs; and the loss for that."""
        has_it = not self.last_op or self.ending.op == self.last_op.kind
        return self.graph if has_it else editing.with_ending(self.graph, self.last_op), feed.loss

    def feed(self, data: Dataset, loss: Loss) -> Feed:
        return ImageFeed(self, data, loss)

    def matched_labels(self, data: Dataset) -> np.ndarray:
        """The data's labels, with its classes or targets matched to the network's by name."""
        known, labels = self.graph.classes, data.labels
        if not data.classes or (labels.ndim == 1 and self.size == 1):  # two classes, as 0 and 1
            return labels
        places = match_classes(data.classes, known or tuple(map(str, range(self.size))))
        if places is None and known:
            unknown = [name for name in data.classes if name not in known]
            raise DataError(f"the model does not know the classes {unknown!r:.300}; it has {known!r:.300}")
        if places is None or labels.ndim == 1:
            return labels if places is None else places[labels]
        if len(places) < self.size and not self.has_classes:
            raise DataError(f"the model gives {known!r:.300}, but the data has only {data.classes!r:.300}")
        columns = np.zeros((len(labels), self.size), np.float32)
        columns[:, places] = labels
        return columns

    def mover(self, augment: Augment) -> Callable[[Targets, Warp], Targets] | None:
        """What moves the targets with their images, if they must move. By default those of an image's size do."""
        picture = layout.as_image_shape(self.network.input_shape, self.network.layout, self.shape)
        if picture is None and self.size not in self.shape and augment.moves:
            note(
                f"augmentation moves the images but not their targets, {self.shape}, which are of another size; "
                "if they are places in the image, write your own augmentation"
            )

        def move(targets: Targets, warp: Warp) -> Targets:
            maps = warp.maps(targets["target"].reshape(-1, *picture or ()), nearest=self.has_classes)
            return targets | {"target": maps.reshape(len(maps), -1)}

        return move if picture else None

    def doubts(self, augment: Augment) -> list[str]:
        """How that augmentation may falsify the labels."""
        return []

    pupil_calibration: ClassVar[dict[str, Any]] = {}  # for `calibrate`, to undo any sharpening in `soft_labels`

    def soft_labels(self, outputs: np.ndarray, places: np.ndarray) -> np.ndarray:
        """What a pupil is to learn from a teacher's outputs. Its own are at those `places` among them."""
        return outputs[:, places]

    def with_answers(self, train: Dataset, pictures: list[Any], places: np.ndarray) -> Dataset:
        """Without a linear head: the set, and then those whole pictures with this teacher's answers as their labels."""
        raise ArgumentError(f"the task {self.name} cannot be taught")

    def hits(self, outputs: np.ndarray, targets: Targets) -> float:
        """How many samples are right, for the running accuracy; NaN where that has no meaning."""
        return math.nan

    # Results. `outputs` has a flat row for each sample.

    @property
    def names(self) -> tuple[str, ...]:
        """Of the outputs."""
        return self.graph.classes or tuple(map(str, range(self.count)))

    @property
    def convention(self) -> str:
        """What the output holds, for those who deploy the model."""
        return "a value for each target, in the units of the training data"

    def judge(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """An evaluation's `predictions`, and the `confidence` that `conclude` is given."""
        return outputs, np.full(len(outputs), np.nan, np.float32)

    def conclude(self, labels: np.ndarray, predictions: np.ndarray, **rest: Any) -> Evaluation:
        """The evaluation, from all the samples' arrays."""
        return self.evaluation(math.nan, labels=labels, predictions=predictions, **rest)

    def chosen(self, outputs: np.ndarray) -> np.ndarray:
        """The output of each sample that an explanation is about."""
        return outputs.argmax(axis=1) if self.has_classes else np.zeros(len(outputs), np.int64)

    def overlays(self, evaluation: Any, data: Dataset, path: PathLike | None) -> Any:
        """A figure of the worst pictures under their labels and answers, for a task whose answers have places."""
        raise ArgumentError(f"the task {self.name} has nothing to lay over a picture")

    def illustration(self, evaluation: Any, data: Dataset, row: int) -> np.ndarray:
        """The CHW picture that shows a mistake in a report."""
        return data.read(row)

    def predict(self, files: Any, options: PredictOptions) -> Iterator[Record]:
        from tipe.tasks.predicting import image_records  # the readers take time to import

        return image_records(self, files, options)

    def records(self, outputs: np.ndarray, options: PredictOptions) -> list[Record]:
        """Predictions, as `tipe predict --json` prints them."""
        options.refuse_threshold(self.name)
        names = self.names
        return [{"values": dict(zip(names, row, strict=True))} for row in outputs.tolist()]

    @staticmethod
    def columns(record: Record) -> list[tuple[str, object]]:
        """A record as a row of CSV: each cell with its heading."""
        return list(record["values"].items())

    @classmethod
    def rows(cls, record: Record) -> list[list[tuple[str, object]]]:
        """All the rows of CSV that it takes."""
        return [cls.columns(record)]

    @staticmethod
    def words(record: Record) -> list[tuple[str, str]]:
        """A record as a row of a table for people."""
        return [(name, amount(value)) for name, value in record["values"].items()]

    def web(self) -> tuple[Path, dict[str, Any]]:
        """The script that gives its records in a web export, and the facts that this needs."""
        if not (script := Path(inspect.getfile(type(self))).with_name("answer.js")).exists():
            raise FormatError(f"the task {self.name} cannot be exported to the web: there is no {script}")
        return script, {"classes": self.graph.classes}
