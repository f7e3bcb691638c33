"""Pictures with masks as a model takes them: random patches to learn from, and whole pictures to be tested on."""

import math
from typing import Any

import numpy as np

from tipe.dataset import Dataset
from tipe.dataset.arrays import IGNORED, as_batch, match_classes
from tipe.dataset.scenes import Scenes, copied
from tipe.dataset.splitting import scrambled
from tipe.errors import ArgumentError, DataError, ShapeError
from tipe.evaluation import Evaluation
from tipe.model.feed import Feed
from tipe.model.tiling import logit_bands
from tipe.ops.loss import DiceCrossEntropy, Loss
from tipe.runtime.runner import Runner
from tipe.tasks.segment import Segment, confusion_of

# An epoch has as many patches as would cover the pictures once, within these bounds and in whole batches.
FEWEST_PATCHES, MOST_PATCHES, BATCH = 64, 960, 16
RARE, SOUGHT = 0.05, 1 / 3  # if classes have under this share of the pixels, this share of the patches is put on them
CHECKED_SIDE, CHECKED_PIXELS = 1024, 2**22  # of a picture, and of all, in the validation after each epoch


class Patches:
    """A patch is a function of the seed, the epoch and its own number. `numbers` gives each class another."""

    def __init__(self, data: Scenes, size: tuple[int, ...], seed: int = 0, numbers: np.ndarray | None = None) -> None:
        self.data, self.size, self.seed = data, np.array(size), seed
        self.numbers = np.arange(256, dtype=np.uint8) if numbers is None else numbers
        self.ends = np.cumsum([scene.mask.size for scene in data.scenes])
        self.count = min(max(BATCH * round(self.ends[-1] / math.prod(size) / BATCH), FEWEST_PATCHES), MOST_PATCHES)
        self.spots = [  # for each rare class, some of its pixels, numbered through all the pictures
            np.concatenate([end - s.mask.size + s.spots(number) for s, end in zip(data.scenes, self.ends, strict=True)])
            for number, pixels in enumerate(data.counts)
            if 0 < pixels < RARE * data.counts.sum()
        ]

    def patch(self, epoch: int, number: int) -> tuple[np.ndarray, np.ndarray]:
        """It lies anywhere around a random pixel, and is then moved into the picture: so the edges get their share."""
        draws = (scrambled(8 * number + np.arange(5), self.seed, 2**32 + epoch) >> np.uint64(11)) / 2.0**53
        pixel = int(draws[0] * self.ends[-1])
        if self.spots and draws[1] < SOUGHT:
            spots = self.spots[int(draws[2] * len(self.spots))]
            pixel = spots[int(draws[0] * len(spots))]
        scene = self.data.scenes[row := int(np.searchsorted(self.ends, pixel, "right"))]
        place = divmod(pixel - self.ends[row] + scene.mask.size, scene.mask.shape[1])
        top, left = (place - (draws[3:] * self.size).astype(int)).clip(0, (scene.mask.shape - self.size).clip(0))
        picture, mask = scene.window(top, left, *self.size)
        return picture, self.numbers[mask]

    def batch(self, epoch: int, numbers: Any) -> tuple[np.ndarray, np.ndarray]:
        pictures, masks = zip(*(self.patch(epoch, number) for number in numbers), strict=True)
        return as_batch(np.stack(pictures)), np.stack(masks)

    def sample(self, count: int) -> Dataset:
        """A plain set of fixed patches."""
        return Dataset(*self.batch(0, range(count)), task="segment")


def mask_numbering(data: Scenes, task: Segment) -> np.ndarray:
    """The model's number for each byte of the masks. Classes match by name, or else in order."""
    found, numbers = data.classes or (), np.full(256, IGNORED, np.uint8)
    places = match_classes(found, task.names)
    if places is None and len(found) != task.count:
        raise DataError(f"the masks have the classes {found!r:.300}, but the model has {task.names!r:.300}")
    numbers[: len(found)] = np.arange(len(found)) if places is None else places
    return numbers


class SceneFeed(Feed):
    """Its samples are the pictures. An evaluation's loss is taken on each whole picture, as on a patch."""

    data: Scenes
    task: Segment

    def __init__(self, runner: Runner, task: Segment, data: Scenes, loss: Loss) -> None:
        self.runner, self.engine, self.task, self.data, self.given = runner, runner.engine, task, data, None
        self.numbers, self.labels = mask_numbering(data, task), np.zeros((0, 0))
        if not isinstance(loss, DiceCrossEntropy):
            raise ArgumentError(f"masks are learned with DiceCrossEntropy, not with {type(loss).__name__}")
        if data.shape[0] != (channels := next(iter(task.graph.inputs.values()))[0]):
            raise ShapeError(f"the model takes pictures of {channels} channel(s), but the data's have {data.shape[0]}")

    def measure(self, loss: Loss, rows: range) -> dict[str, np.ndarray]:
        count = self.task.count
        confusions, losses = np.zeros((len(self), count, count), np.int64), np.zeros(len(self), np.float32)
        for row in rows:
            scene, entropy, overlaps, totals = self.data.scenes[row], 0.0, np.ones(count), np.ones(count)
            for band, logits in logit_bands(self.runner, self.task, scene.picture):
                mask = self.numbers[copied(scene.mask[band])]
                confusions[row] += confusion_of(mask, logits.argmax(axis=0), count)
                logs, truth = logits - logits.max(axis=0), mask == np.arange(count)[:, None, None]
                logs -= np.log(np.exp(logs).sum(axis=0))
                chances = np.exp(logs) * (mask != IGNORED)
                entropy -= (logs * truth).sum(dtype=np.float64)
                overlaps += 2 * (chances * truth).sum(axis=(1, 2))
                totals += (chances + truth).sum(axis=(1, 2))
            losses[row] = entropy / max(1, confusions[row].sum()) + vars(loss)["dice"] * (
                1 - np.mean(overlaps / totals)
            )
        return {"confusions": confusions, "losses": losses}

    def conclude(self, loss: Loss, arrays: dict[str, np.ndarray]) -> Evaluation:
        names, losses = self.task.names, arrays["losses"]
        rest = {"loss": float(losses.mean()), "losses": losses, "confidence": np.full(len(self), np.nan, np.float32)}
        return self.task.of_confusions(arrays["confusions"], classes=names, files=self.data.files, **rest)

    def patches(self, seed: int = 0) -> Patches:
        return Patches(self.data, self.task.shape[1:], seed, self.numbers)

    def for_training(self, seed: int) -> Feed:
        return PatchFeed(self, self.patches(seed))

    def for_validation(self) -> Feed:
        """The middles of the first pictures, so that it takes little of an epoch however large they are."""
        scenes = [scene.middle(CHECKED_SIDE) for scene in self.data.scenes]
        count = 1 + np.searchsorted(np.cumsum([scene.mask.size for scene in scenes]), CHECKED_PIXELS)
        return SceneFeed(self.runner, self.task, Scenes(scenes[:count], self.data.classes or ()), self.task.loss)


class PatchFeed(Feed):
    """Its samples are an epoch's patches."""

    is_fixed = False

    def __init__(self, scenes: SceneFeed, patches: Patches) -> None:
        vars(self).update(vars(scenes))
        self.patches = patches

    def __len__(self) -> int:
        return self.patches.count

    def batch(self, rows: np.ndarray, part: slice, epoch: int) -> tuple[list[np.ndarray], np.ndarray]:
        pictures, masks = self.patches.batch(epoch, rows)
        return [pictures[part]], masks.reshape(len(rows), -1).astype(np.float32)
