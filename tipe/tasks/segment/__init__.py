"""A class for each pixel."""

import math
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tipe.augment import Augment, Warp
from tipe.data.dataset import Dataset
from tipe.data.labels.masks import layouts
from tipe.data.labels.masks.dataset import IGNORED, MaskedImage, MaskedImages, as_masked
from tipe.data.labels.values import RawLabels
from tipe.data.options import ReadOptions
from tipe.data.raw import RawSplit
from tipe.errors import DataError, ShapeError
from tipe.evaluation import Evaluation
from tipe.graph import Graph, Node
from tipe.graph.ends import gives_image
from tipe.graph.preparation import TILE, Preparation
from tipe.network import Network
from tipe.ops import shapes_of
from tipe.ops.loss import Loss, Targets
from tipe.rules import Draft
from tipe.support.files import PathLike
from tipe.support.memory import copied
from tipe.support.text import percent
from tipe.tasks.base import Task
from tipe.tasks.feed import Feed
from tipe.tasks.records import PredictOptions, Record
from tipe.tasks.segment import head, tiling
from tipe.tasks.segment.defaults import DEFAULTS
from tipe.tasks.segment.feed import UNLABELLED as UNLABELLED
from tipe.tasks.segment.feed import MaskFeed, move_masks
from tipe.tasks.segment.metrics import SegmentEvaluation, confusion_of, evaluation_of
from tipe.tasks.segment.patches import Patches

EXAMPLES, SHOWN_SIDE = 64, 384  # patches; and pixels of a mistake in a report


class Segment(Task):
    """A network with one channel, as many from elsewhere have, gives the second of two classes.

    What reads or draws pictures is imported where it is used, since that takes time.
    """

    name, purpose = "segment", "marks regions in a picture"
    evaluation, losses, defaults = SegmentEvaluation, ("dice",), DEFAULTS
    unused = ("resize", "class_weights", "label_smoothing", "views", "average_flips", "stages", "peaks")
    cells, source = None, "the folders images/ and masks/, masks beside their pictures, or polygons in JSON"
    layouts = layouts.LAYOUTS
    has_classes, has_linear_head = True, False
    legend = "Red is where the model differs from the mask."

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        if not gives_image(self.graph, network.shapes) or self.shape[0] > IGNORED:
            raise ShapeError(
                f"to segment, a model must give up to {IGNORED} classes for each pixel of an NCHW picture, "
                f"but this one takes {list(self.graph.inputs.values())} and gives {self.shape}"
            )
        self.count = max(2, self.shape[0])

    @classmethod
    def read_parts(cls, parts: Mapping[str, RawSplit], raw: RawLabels, options: ReadOptions) -> dict[str, Dataset]:
        from tipe.data.labels.masks.reading import from_arrays

        return dict(from_arrays(parts, options))

    @classmethod
    def counts(cls, data: Dataset) -> list[int]:
        return as_masked(data).counts.tolist()

    @classmethod
    def describe(cls, parts: list[Dataset]) -> str:
        return f"at the largest, with masks of {len(parts[0].classes or ())} classes (counted below in pixels)"

    @classmethod
    def preview(cls, data: Dataset, augment: Any) -> tuple[str, Any, list[str]]:
        from tipe.tasks.segment.plots import previewed_patches

        return "Training patches, and the same under their masks", previewed_patches(as_masked(data), augment), []

    @classmethod
    def output_count(cls, train: Dataset) -> int:
        if len(classes := as_masked(train).classes or ()) < 2:
            raise DataError(f"the masks mark nothing: they have only the value(s) {list(classes)}")
        return len(classes)

    @classmethod
    def examples(cls, draft: Draft) -> Dataset:
        return Patches(as_masked(draft.train), draft["image_size"]).sample(EXAMPLES)

    @classmethod
    def keeps_head(cls, network: Network, train: Dataset, had_classes: bool) -> bool:
        """Classes of other names match in order, since masks name them by their values."""
        is_fit = gives_image(network.graph, network.shapes) and not network.ending.op
        return is_fit and network.output_shape[0] == cls.output_count(train)

    @classmethod
    def new_head(cls, graph: Graph, count: int, seed: int) -> Graph:
        """New last convolutions; or for a classifier, a whole decoder."""
        graph = (head.with_classes if gives_image(graph, shapes_of(graph)) else head.unet_over)(graph, count, seed)
        graph.task = cls.name
        return graph

    @classmethod
    def heads(cls, graph: Graph) -> list[Node]:
        return head.last_convolutions(graph)

    @classmethod
    def preparation_of(cls, network: Network) -> Preparation | None:
        return (record := network.preparation) and replace(record, resize=TILE)

    def preparation_after(self, data: Dataset) -> Preparation:
        return Preparation.of(self.network.input_shape, resize=TILE, scale=data.preparation and data.preparation.scale)

    def adopt(self, data: Dataset) -> None:
        super().adopt(data)
        had = as_masked(data, self.count).has_ignored and str(IGNORED) not in self.names
        self.graph.card = replace(self.graph.card, masks_had_unlabelled=had)

    def feed(self, data: Dataset, loss: Loss) -> Feed:
        return MaskFeed(self, data, loss)

    def with_answers(self, train: Dataset, pictures: list[Any], places: np.ndarray) -> Dataset:
        """The masks lie in a temporary file. A class that only the teacher knows is ignored."""
        numbers, items = np.full(self.count, IGNORED, np.uint8), as_masked(train).items.copy()
        numbers[places], sizes = np.arange(len(places)), [one.pixels[0].size for one in pictures]
        with tempfile.TemporaryFile() as file:
            masks = np.split(np.memmap(file, np.uint8, "w+", shape=sum(sizes)), np.cumsum(sizes)[:-1])
        for one, mask in zip(pictures, masks, strict=True):
            mask[:] = numbers[self.mask_of(one.pixels)].ravel()
            items.append(MaskedImage(one.pixels, mask.reshape(one.pixels.shape[1:])))
        return MaskedImages.of(items, as_masked(train).classes)

    def mover(self, augment: Augment) -> Callable[[Targets, Warp], Targets]:
        return lambda targets, warp: {"target": move_masks(targets["target"], self.shape[1:], warp)}

    @property
    def names(self) -> tuple[str, ...]:
        known = self.graph.classes or ()
        return known if len(known) == self.count else tuple(map(str, range(self.count)))

    @property
    def convention(self) -> str:
        kind = "a probability" if self.ending.op in ("Softmax", "Sigmoid") else "a logit"
        if self.shape[0] == 1:
            return f"{kind} for each pixel; above {0.5 if self.ending.op else 0}, it is of the second class"
        return f"{kind} for each class and pixel; at a pixel, the largest wins"

    def judge(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found = tiling.logits_of(self.network, outputs).argmax(axis=1).astype(np.uint8)
        return found.reshape(len(found), math.prod(self.shape[1:])), np.full(len(found), np.nan, np.float32)

    def conclude(self, labels: np.ndarray, predictions: np.ndarray, **rest: Any) -> Evaluation:
        pairs = zip(labels, predictions, strict=True)
        return evaluation_of(np.array([confusion_of(mask, found, self.count) for mask, found in pairs]), **rest)

    def overlays(self, evaluation: Any, data: Dataset, path: PathLike | None) -> Any:
        from tipe.tasks.segment.plots import overlays

        return overlays(evaluation, data, self, path)

    def illustration(self, evaluation: Any, data: Dataset, row: int) -> np.ndarray:
        """Its middle, red where the model is wrong."""
        from tipe.tasks.segment.overlays import tinted

        feed = MaskFeed(self, data, self.default_loss())
        scene = feed.data.items[row].middle(SHOWN_SIDE)
        picture, truth = copied(scene.picture), feed.numbers[scene.mask]
        wrong = ((self.mask_of(picture) != truth) & (truth != IGNORED)).astype(np.uint8)
        return tinted(picture, wrong, np.array([(0, 0, 0), (255, 0, 0)], np.uint8)).transpose(2, 0, 1)

    def mask_of(self, picture: np.ndarray) -> np.ndarray:
        return tiling.mask_of(self.network, picture)

    def predict(self, files: Any, options: PredictOptions) -> Iterator[Record]:
        from tipe.tasks.segment.predicting import mask_records

        return mask_records(self, files, options)

    def records(self, outputs: np.ndarray, options: PredictOptions) -> list[Record]:
        return [{"shares": tiling.shares_of(mask, self.names)} for mask in self.judge(outputs)[0]]

    @staticmethod
    def columns(record: Record) -> list[tuple[str, object]]:
        return [("mask", record["mask"]), ("overlay", record["overlay"]), *record["shares"].items()]

    @staticmethod
    def words(record: Record) -> list[tuple[str, str]]:
        shares = ", ".join(f"{name}: {percent(share)}" for name, share in record["shares"].items() if share)
        return [("mask", record["mask"]), ("shares of the picture", shares)]

    def web(self) -> tuple[Path, dict[str, Any]]:
        from tipe.tasks.segment.overlays import colours

        return super().web()[0], {"classes": self.names, "colours": colours(self.names).tolist()}
