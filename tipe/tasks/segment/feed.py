"""Pictures with masks as a network takes them: random patches to learn from, and whole pictures to be tested on."""

import numpy as np

from tipe.augment import Warp
from tipe.data.arrays import match_classes
from tipe.data.dataset import Dataset
from tipe.data.labels.masks.dataset import IGNORED, MaskedImages, as_masked
from tipe.errors import ArgumentError, DataError, ShapeError
from tipe.evaluation import Evaluation
from tipe.graph import Shape
from tipe.ops.loss import Loss
from tipe.support.memory import copied
from tipe.tasks.base import Task
from tipe.tasks.feed import Batch, Feed, ImageFeed
from tipe.tasks.segment.loss import DiceCrossEntropy
from tipe.tasks.segment.metrics import confusion_of, evaluation_of
from tipe.tasks.segment.patches import BATCH, Patches
from tipe.tasks.segment.tiling import logit_bands

CHECKED_SIDE, CHECKED_PIXELS = 1024, 2**22  # of a picture, and of all, in the validation after each epoch
EXPORTED = 64  # patches, to calibrate an export on and to test it on
UNLABELLED = "masks_unlabelled"  # metadata: it is there if the training masks marked unlabelled pixels with 255


class MaskFeed(Feed):
    """Its samples are the pictures. An evaluation's loss is taken on each whole picture, as on a patch."""

    data: MaskedImages
    loss: DiceCrossEntropy

    def __init__(self, task: Task, data: Dataset, loss: Loss) -> None:
        if not isinstance(loss, DiceCrossEntropy):
            raise ArgumentError(f"masks are learned with DiceCrossEntropy, not with {type(loss).__name__}")
        has_white = not task.graph.card.masks_had_unlabelled
        super().__init__(task, as_masked(data, task.count, has_white), loss)
        if data.shape[0] != (channels := task.network.input_shape[0]):
            raise ShapeError(f"the model takes pictures of {channels} channel(s), but the data's have {data.shape[0]}")
        found = [name for name in self.data.classes or () if has_white or name != str(IGNORED)]
        places = match_classes(found, task.names)  # by name, or else in order
        if places is None and len(found) != task.count:
            raise DataError(f"the masks have the classes {found!r:.300}, but the model has {task.names!r:.300}")
        self.numbers = np.full(256, IGNORED, np.uint8)  # the network's, for each byte of the masks
        self.numbers[list(map((self.data.classes or ()).index, found))] = (
            range(len(found)) if places is None else places
        )

    def measure(self, rows: range) -> dict[str, np.ndarray]:
        count = self.task.count
        confusions, losses = np.zeros((len(self), count, count), np.int64), np.zeros(len(self), np.float32)
        for row in rows:
            scene, entropy, overlaps, totals = self.data.items[row], 0.0, np.ones(count), np.ones(count)
            for band, logits in logit_bands(self.task.network, scene.picture):
                mask = self.numbers[copied(scene.mask[band])]
                confusions[row] += confusion_of(mask, logits.argmax(axis=0), count)
                logs, truth = logits - logits.max(axis=0), mask == np.arange(count)[:, None, None]
                logs -= np.log(np.exp(logs).sum(axis=0))
                chances = np.exp(logs) * (mask != IGNORED)
                entropy -= (logs * truth).sum(dtype=np.float64)
                overlaps += 2 * (chances * truth).sum(axis=(1, 2))
                totals += (chances + truth).sum(axis=(1, 2))
            losses[row] = entropy / max(1, confusions[row].sum()) + self.loss.dice * (1 - np.mean(overlaps / totals))
        return {"confusions": confusions, "losses": losses}

    def conclude(self, arrays: dict[str, np.ndarray]) -> Evaluation:
        losses = arrays["losses"]
        rest = {"loss": float(losses.mean()), "losses": losses, "confidence": np.full(len(self), np.nan, np.float32)}
        return evaluation_of(arrays["confusions"], **self.about, **rest)

    def for_training(self, seed: int) -> Feed:
        return PatchFeed(self.task, self.data, self.loss, seed)

    def for_validation(self) -> Feed:
        """The middles of the first pictures, so that it takes little of an epoch however large they are."""
        items = [scene.middle(CHECKED_SIDE) for scene in self.data.items]
        count = 1 + np.searchsorted(np.cumsum([scene.mask.size for scene in items]), CHECKED_PIXELS)
        return MaskFeed(self.task, MaskedImages.of(items[:count], self.data.classes), self.loss)

    def for_export(self) -> ImageFeed:
        patches = Patches(self.data, self.task.shape[1:], 0, self.numbers)
        return ImageFeed(self.task, patches.sample(EXPORTED), self.loss)


class PatchFeed(MaskFeed):
    """Its samples are an epoch's patches."""

    batch_size = BATCH

    def __init__(self, task: Task, data: Dataset, loss: Loss, seed: int) -> None:
        super().__init__(task, data, loss)
        self.patches = Patches(self.data, task.shape[1:], seed, self.numbers)

    def __len__(self) -> int:
        return self.patches.count

    def batch(self, rows: np.ndarray, part: slice, epoch: int) -> Batch:
        pictures, masks = self.patches.batch(epoch, rows)
        labels = masks.reshape(len(rows), -1).astype(np.float32)
        return Batch.of([pictures[part]], labels, part, self.loss, self.task.size)


def move_masks(masks: np.ndarray, plane: Shape, warp: Warp) -> np.ndarray:
    """What comes in from outside is ignored."""
    return warp.maps(masks.reshape(-1, 1, *plane), nearest=True, outside=IGNORED).reshape(masks.shape)
