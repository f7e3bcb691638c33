"""Images with masks as a network takes them: random patches to train on, and whole images to be measured on."""

import numpy as np

from tipe.augment import Augment, Warp
from tipe.data.arrays import match_classes
from tipe.data.dataset import Dataset
from tipe.data.labels.masks.dataset import IGNORED, MaskedImage, MaskedImages, as_masked
from tipe.errors import ArgumentError, DataError, ShapeError
from tipe.evaluation import Evaluation
from tipe.graph import Shape
from tipe.ops.loss import Loss
from tipe.support.memory import copy_and_release
from tipe.tasks.feed import Batch, Feed, ImageFeed, Measures
from tipe.tasks.predictor import Predictor
from tipe.tasks.segment.loss import DiceCrossEntropy
from tipe.tasks.segment.metrics import confusion_of, evaluation_of
from tipe.tasks.segment.patches import BATCH, Patches
from tipe.tasks.segment.tiling import logit_bands, zoom_of

# The validation after each epoch takes the middle of each image, until it has so many pixels in all.
VALIDATED_SIDE = 1024
VALIDATED_PIXELS = 2**22
EXPORTED_PATCHES = 64  # to calibrate an export on, and to test it on


class MaskFeed(Feed):
    """A feed whose samples are whole images, which are run in tiles.

    Attributes:
        network_classes: For each byte of the data's masks, the network's class number, or IGNORED.
    """

    data: MaskedImages
    loss: DiceCrossEntropy

    def __init__(self, predictor: Predictor, data: Dataset, loss: Loss) -> None:
        """Check the data and the loss against a segmentation network, and match the masks' classes with its own.

        This sets `network_classes`, a table from each byte of a mask to the network's class number, or to IGNORED.
        """
        if not isinstance(loss, DiceCrossEntropy):
            raise ArgumentError(f"masks are learned with DiceCrossEntropy, not with {type(loss).__name__}")
        # The byte 255 (IGNORED) usually marks unlabelled pixels. It may instead be the white of a black-and-white mask,
        # unless the model's metadata (its card) says that its training masks had unlabelled pixels.
        white_is_a_class = not predictor.graph.card.masks_had_unlabelled
        super().__init__(predictor, as_masked(data, predictor.count, white_is_a_class), loss)
        channels = predictor.network.input_shape[0]
        if data.shape[0] != channels:
            raise ShapeError(f"the model takes images of {channels} channel(s), but the data's have {data.shape[0]}")

        all_classes = self.data.classes or ()
        classes = [name for name in all_classes if white_is_a_class or name != str(IGNORED)]
        places = match_classes(classes, predictor.names)  # each class's index in the network, or None if names differ
        if places is None and len(classes) != predictor.count:
            raise DataError(f"the masks have the classes {classes!r:.300}, but the model has {predictor.names!r:.300}")
        self.network_classes = np.full(256, IGNORED, np.uint8)
        mask_bytes = [all_classes.index(name) for name in classes]
        self.network_classes[mask_bytes] = range(len(classes)) if places is None else places  # in order, or by name

    def measure(self, rows: range) -> Measures:
        """Segment the images at `rows`, and return each one's confusion matrix of pixels and its loss.

        The other images' entries are zero, so that MPI ranks can add their arrays up.
        """
        count = self.predictor.count
        confusions = np.zeros((len(self), count, count), np.int64)
        losses = np.zeros(len(self), np.float32)
        for row in rows:
            confusions[row], losses[row] = self.measure_image(self.data.items[row])
        return {"confusions": confusions, "losses": losses}

    def measure_image(self, item: MaskedImage) -> tuple[np.ndarray, float]:
        """Return one image's confusion matrix of pixels, and its loss, taken as if the image were a single patch."""
        count = self.predictor.count
        confusion = np.zeros((count, count), np.int64)
        cross_entropy = 0.0
        # The numerator and the denominator of each class's Dice score. Both start at 1, as they do in the loss.
        overlaps = np.ones(count)
        totals = np.ones(count)
        # A band of rows at a time, to save memory. The logits are (classes, rows, width).
        for band, logits in logit_bands(self.predictor.network, item.pixels):
            mask = self.network_classes[copy_and_release(item.mask[band])]  # in the network's class numbers
            confusion += confusion_of(mask, logits.argmax(axis=0), count)
            one_hot = mask == np.arange(count)[:, None, None]
            logs = logits - logits.max(axis=0)
            logs -= np.log(np.exp(logs).sum(axis=0))
            probabilities = np.exp(logs) * (mask != IGNORED)
            cross_entropy -= (logs * one_hot).sum(dtype=np.float64)
            overlaps += 2 * (probabilities * one_hot).sum(axis=(1, 2))
            totals += (probabilities + one_hot).sum(axis=(1, 2))
        dice_loss = 1 - np.mean(overlaps / totals)
        # `self.loss.dice` is the weight of the Dice term.
        return confusion, cross_entropy / max(1, confusion.sum()) + self.loss.dice * dice_loss

    def evaluation(self, measures: Measures) -> Evaluation:
        """Return the evaluation from each image's confusion matrix and loss. A mask has no confidence, so it is NaN."""
        losses = measures["losses"]
        confidence = np.full(len(self), np.nan, np.float32)
        fields = self.evaluation_fields | {"loss": float(losses.mean()), "losses": losses, "confidence": confidence}
        return evaluation_of(measures["confusions"], **fields)

    def for_training(self, seed: int, augment: Augment | None) -> Feed:
        """Return a feed of random patches of these images, at places that `seed` decides."""
        return PatchFeed(self.predictor, self.data, self.loss, seed)

    def for_validation(self) -> Feed:
        """Return a feed (a source of batches) that is quick to score each epoch: centre crops of the first images.

        It ends with the image that brings the total to VALIDATED_PIXELS.
        """
        zoom = zoom_of(self.predictor.network)
        middles = [item.middle(round(VALIDATED_SIDE / zoom)) for item in self.data.items]
        count = 1 + np.searchsorted(np.cumsum([item.mask.size for item in middles]), VALIDATED_PIXELS / zoom)
        return MaskFeed(self.predictor, MaskedImages.of(middles[:count], self.data.classes), self.loss)

    def for_export(self) -> ImageFeed:
        """Return a feed of fixed patches of the network's input size, to calibrate and test an export on."""
        patches = Patches(self.data, self.predictor.shape[1:], 0, self.network_classes, zoom_of(self.predictor.network))
        return ImageFeed(self.predictor, patches.sample(EXPORTED_PATCHES), self.loss)


class PatchFeed(MaskFeed):
    """A feed whose samples are random patches, which are others in each epoch."""

    batch_size = BATCH

    def __init__(self, predictor: Predictor, data: Dataset, loss: Loss, seed: int) -> None:
        """Set up a sampler of patches of the height and width of the network's output, at places drawn from `seed`."""
        super().__init__(predictor, data, loss)
        self.patches = Patches(self.data, predictor.shape[1:], seed, self.network_classes, zoom_of(predictor.network))

    def __len__(self) -> int:
        return self.patches.count

    def batch(self, rows: np.ndarray, share: slice, epoch: int) -> Batch:
        """Return a training batch of random patches. `rows` are their indices among the patches of that `epoch`.

        `share` is the slice of the batch that this MPI process computes, and only that is returned. All the patches are
        cut even so, because the summed loss is divided by a number that comes from the whole batch's labels.
        """
        images, masks = self.patches.batch(epoch, rows)
        labels = masks.reshape(len(rows), -1).astype(np.float32)
        return Batch.of([images[share]], labels, share, self.loss, self.predictor.size)


def move_masks(masks: np.ndarray, plane: Shape, warp: Warp) -> np.ndarray:
    """Return a batch of masks, moved as the augmentation's `warp` moved their images.

    `plane` is a mask's height and width, since the masks may be flat. Pixels that come in from outside get the value
    IGNORED, and add no loss.
    """
    return warp.maps(masks.reshape(-1, 1, *plane), nearest=True, outside=IGNORED).reshape(masks.shape)
