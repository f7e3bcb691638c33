"""Objects in a picture: where they are, and how many."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tipe.augment import Augment, Warp
from tipe.data.arrays import match_classes
from tipe.data.dataset import Dataset
from tipe.data.labels.boxes.dataset import BoxedImage, BoxedImages, as_boxed
from tipe.data.labels.boxes.layouts import LAYOUTS
from tipe.data.labels.values import RawLabels
from tipe.data.options import ReadOptions
from tipe.data.raw import RawSplit
from tipe.errors import DataError, ShapeError
from tipe.evaluation import Evaluation
from tipe.graph import Graph, Node, maps_under
from tipe.graph.preparation import TILE, Preparation
from tipe.network import Network
from tipe.ops.boxes import MOST_BOXES
from tipe.ops.loss import Loss, Targets
from tipe.rules import Draft
from tipe.support.chunks import ceil_div
from tipe.support.files import PathLike
from tipe.support.native import Clock
from tipe.support.text import counted
from tipe.tasks.base import Task
from tipe.tasks.detect import finding, head, windows
from tipe.tasks.detect.defaults import DEFAULTS, preparation
from tipe.tasks.detect.feed import MOST_TARGETS, BoxFeed
from tipe.tasks.detect.loss import IGNORED, NONE
from tipe.tasks.detect.metrics import FALSE, FOUND, NO_CLASS, DetectEvaluation, threshold_of
from tipe.tasks.feed import Feed
from tipe.tasks.records import PredictOptions, Record

PREVIEWED, SHOWN_SIDE = 16, 384  # pictures; and pixels of one that is drawn on
UNSURE = 0.7  # of the threshold
GREEN, RED, YELLOW = (40, 200, 90), (255, 40, 40), (255, 220, 0)


class Detect(Task):
    """What reads or draws pictures is imported where it is used, since that takes time."""

    name, purpose = "detect", "finds and counts objects in a picture"
    evaluation, losses, defaults = DetectEvaluation, ("boxes",), DEFAULTS
    calibrates = True
    unused = ("class_weights", "label_smoothing", "average_flips", "dropout", "stages", "peaks")
    cells, source = None, "boxes as Pascal VOC, COCO, YOLO or labelme write them, or in a table with a row for each"
    has_classes, has_linear_head, layouts = True, False, LAYOUTS
    backbone, keeps_early_layers = head.BACKBONE, True
    legend = "Red boxes were missed, yellow ones are false alarms, and green ones were found."

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        if not (maps := maps_under(self.graph.nodes, self.graph.outputs[0])):
            raise ShapeError(f"to detect, a model must end in tipe's finished boxes, but this one gives {self.shape}")
        self.count, record = network.shapes[maps[0]][0], network.preparation
        self.least_zoom = record.zoom if record and record.resize == TILE else 0

    @classmethod
    def read_parts(cls, parts: Mapping[str, RawSplit], raw: RawLabels, options: ReadOptions) -> dict[str, Dataset]:
        raise DataError(f"to detect, {raw.first.source} needs {cls.source}")

    @classmethod
    def counts(cls, data: Dataset) -> list[int]:
        return np.bincount(as_boxed(data).counted_boxes[:, 4].astype(int), minlength=len(data.classes or ())).tolist()

    @classmethod
    def describe(cls, parts: list[Dataset]) -> str:
        boxes = np.concatenate([as_boxed(part).counted_boxes for part in parts])
        sides = np.sqrt(np.prod(boxes[:, 2:4] - boxes[:, :2], axis=1)) if len(boxes) else [0]
        sizes = "from {:,.0f} to {:,.0f} pixels (median {:,.0f})".format(*np.quantile(sides, [0, 1, 0.5]))
        most, classes = max(as_boxed(part).most for part in parts), counted(len(parts[0].classes or ()), "class")
        return f"at the largest, with up to {most:,} boxes each, {sizes}, of {classes}"

    @classmethod
    def preview(cls, data: Dataset, augment: Any) -> tuple[str, Any, list[str]]:
        from tipe.tasks.detect.drawing import as_planes, colours, drawn

        data = as_boxed(data)
        record = preparation(Draft({}, [cls.defaults], data, None, False))
        views, palette = windows.training_views(data, record), colours(len(data.classes or ()))
        some = windows.Windows(
            views[:: ceil_div(len(views), PREVIEWED)], record, max(2, data.most), np.arange(len(palette))
        )
        images, targets = some.read(slice(None)), some.labels
        if isinstance(augment, Augment):
            images = Warp(augment, Clock()).images(images)
            targets = windows.moved(targets, Warp(augment, Clock()), record.shape)
        marks = ([(row, palette[int(row[4])], "") for row in rows.reshape(-1, 5) if row[4] >= 0] for rows in targets)
        pictures = [
            drawn(image, record.shape[:0:-1], boxes, SHOWN_SIDE // 2)
            for image, boxes in zip(images, marks, strict=True)
        ]
        return "Training pictures, with their boxes", [as_planes(picture) / 255 for picture in pictures], []

    @classmethod
    def output_count(cls, train: Dataset) -> int:
        if not len(as_boxed(train).counted_boxes):
            raise DataError("the training pictures have no boxes")
        return len(train.classes or ())

    @classmethod
    def examples(cls, draft: Draft) -> Dataset:
        data, record = as_boxed(draft.train), preparation(draft)
        return windows.Windows(windows.training_views(data, record), record, 2, np.arange(len(data.classes or ())))

    @classmethod
    def keeps_head(cls, network: Network, train: Dataset, had_classes: bool) -> bool:
        graph = network.graph
        return (
            bool(maps_under(graph.nodes, graph.outputs[0]))
            and match_classes(train.classes or (), graph.classes or ()) is not None
        )

    @classmethod
    def new_head(cls, graph: Graph, count: int, seed: int) -> Graph:
        graph = head.detector_over(graph, count, seed)
        graph.task = cls.name
        return graph

    @classmethod
    def heads(cls, graph: Graph) -> list[Node]:
        return [node for node in graph.nodes if node.outputs[0] in maps_under(graph.nodes, graph.outputs[0])[:1]]

    @classmethod
    def calibration(cls, held_out: Evaluation) -> dict[str, Any]:
        assert isinstance(held_out, DetectEvaluation)
        return {"thresholds": [held_out.best_threshold()]}

    @classmethod
    def preparation_of(cls, network: Network) -> Preparation | None:
        """A classifier's crop would cut objects off."""
        record = network.preparation
        return (
            replace(record, resize="pad", crop=1) if record and (record.resize == "crop" or record.crop < 1) else record
        )

    @classmethod
    def chosen_preparation(cls, draft: Draft) -> Preparation:
        return preparation(draft)

    def preparation_after(self, data: Dataset) -> Preparation:
        return replace(self.pictures_for(self.network), scale=as_boxed(data).scale)

    def adopt(self, data: Dataset) -> None:
        """A new head starts with boxes of the usual size."""

        super().adopt(data)
        graph, data, record = self.graph, as_boxed(data), self.pictures_for(self.network)
        sides = [max(boxed.size) for boxed in data.pictures]
        graph.card = replace(graph.card, image_sides=(min(sides), max(sides)))
        maker = next(node for node in graph.nodes if node.outputs == graph.raw_outputs[1:2])
        if (
            len(maker.inputs) > 2
            and not (bias := graph.array(maker.inputs[2])).any()
            and len(boxes := data.counted_boxes)
        ):
            zoom = record.zoom if record.resize == TILE else max(record.shape[1:]) / np.median(sides)
            bias[:] = np.log(np.median(boxes[:, 2:4] - boxes[:, :2]) * zoom / 2 / graph.nodes[-1].attributes["stride"])
            self.network.engine.note_update()

    def adapted(self, feed: Feed) -> tuple[Graph, Loss]:
        """With room for twice the objects that a window has."""
        labels = feed.for_training(0).for_export().labels
        most = int(np.count_nonzero(labels[:, 4::5] >= 0, axis=1).max())
        if most >= MOST_TARGETS:
            raise DataError(f"an image has {MOST_TARGETS:,} objects or more; give --resize tile, or a smaller tile")
        return self.graph if 2 * most <= self.shape[0] else head.with_count(
            self.graph, min(2 * most, MOST_BOXES)
        ), feed.loss

    def feed(self, data: Dataset, loss: Loss) -> Feed:
        return BoxFeed(self, data, loss)

    def with_answers(self, train: Dataset, pictures: list[Any], places: np.ndarray) -> Dataset:
        """In a box that the teacher is unsure of, nothing is learned."""
        record = self.pictures_for(self.network)
        threshold = threshold_of(self.graph)
        boxed = as_boxed(train).pictures.copy()
        for one in pictures:
            rows = finding.boxes_in(self.network, one.pixels, record, size := one.header.size[::-1])[0]
            rows = rows[np.isin(rows[:, 5], places) & (rows[:, 4] >= UNSURE * threshold)]
            kinds = (rows[:, 5:] == places).argmax(axis=1)
            boxed.append(BoxedImage(one.pixels, np.c_[rows[:, :4].round(1), kinds, rows[:, 4] < threshold], size))
        return BoxedImages.of(boxed, train.classes)

    def mover(self, augment: Augment) -> Callable[[Targets, Warp], Targets]:
        return lambda targets, warp: {"boxes": windows.moved(targets["boxes"], warp, self.network.input_shape)}

    @property
    def convention(self) -> str:
        return (
            "a row for each box, best first: left, top, right and bottom in the input's pixels, the score, and "
            f"the class. Those with a score of {threshold_of(self.graph)} or more count; rows of zeros fill the rest"
        )

    def judge(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return outputs.reshape(-1, *self.shape), np.full(len(outputs), threshold_of(self.graph))

    def conclude(self, labels: np.ndarray, predictions: np.ndarray, **rest: Any) -> Evaluation:
        """On windows. A box that is ignored there excuses a prediction of any class."""
        rows = labels.reshape(len(labels), -1, 5)
        objects = np.concatenate(
            [np.where(rows[..., 4:] >= 0, rows, [0, 0, 0, 0, NO_CLASS]), 0 * rows[..., 4:]], axis=2
        )
        rows = rows[:, (rows[..., 4] == IGNORED).any(axis=0)]
        kinds = (np.where(rows[..., 4:] == IGNORED, kind, NONE) for kind in range(self.count))
        excused = [np.concatenate([rows[..., :4], kind, np.ones_like(kind)], axis=2) for kind in kinds]
        return DetectEvaluation(
            np.nan, labels=np.concatenate([objects, *excused], axis=1), predictions=predictions, **rest
        )

    def illustration(self, evaluation: Any, data: Dataset, row: int) -> np.ndarray:
        from tipe.tasks.detect.drawing import as_planes, drawn

        boxed, ours = as_boxed(data).pictures[row], evaluation.predictions[row]
        kinds = {GREEN: ours[evaluation.with_fate(FOUND)[row]], YELLOW: ours[evaluation.with_fate(FALSE)[row]]}
        kinds[RED] = evaluation.labels[row][evaluation.is_missed[row]]
        return as_planes(
            drawn(boxed.pixels, boxed.size, [(box, c, "") for c, boxes in kinds.items() for box in boxes], SHOWN_SIDE)
        )

    def overlays(self, evaluation: Any, data: Dataset, path: PathLike | None) -> Any:
        from tipe.support.canvas import gallery

        worst = evaluation.mistakes(8)
        captions = [f"{row['missed']} missed, {row['false alarms']} false" for row in worst]
        images = [self.illustration(evaluation, data, row["index"]) / 255 for row in worst]
        return gallery(path, self.legend if worst else "No mistakes", images, captions, side=2.8)

    def predict(self, files: Any, options: PredictOptions) -> Iterator[Record]:
        from tipe.tasks.detect.predicting import box_records

        return box_records(self, files, options)

    def records(self, outputs: np.ndarray, options: PredictOptions) -> list[Record]:
        from tipe.tasks.detect.predicting import record_of

        return [record_of(rows, self.names, threshold_of(self.graph)) for rows in self.judge(outputs)[0]]

    @classmethod
    def rows(cls, record: Record) -> list[list[tuple[str, object]]]:
        """One for each box, or a blank one."""
        cells = [
            [box["label"], round(box["score"], 4), *(round(edge, 2) for edge in box["box"])] for box in record["boxes"]
        ]
        return [
            list(zip(("label", "score", "left", "top", "right", "bottom"), row, strict=True))
            for row in cells or [[None] * 6]
        ]

    @staticmethod
    def words(record: Record) -> list[tuple[str, str]]:
        return [
            ("objects", ", ".join(f"{count:,} {name}" for name, count in record["counts"].items() if count) or "none")
        ]

    def web(self) -> tuple[Path, dict[str, Any]]:
        from tipe.tasks.detect.drawing import colours

        return super().web()[0], {
            "classes": self.names,
            "colours": colours(self.count),
            "threshold": threshold_of(self.graph),
        }
