"""The feeds that a detector trains on: crops of its images, or of a frozen backbone's stored feature maps."""

import math
from dataclasses import replace

import numpy as np

from tipe.augment import Augment, Warp
from tipe.data.arrays import as_batch
from tipe.data.labels.views import View, window
from tipe.data.splitting import scrambled
from tipe.errors import ShapeError
from tipe.network import Network, sharing
from tipe.support.threads import parallel_map
from tipe.tasks.detect.crops import BATCH, SIDE_UNIT, Crop, Crops
from tipe.tasks.detect.loss import TARGET_COLUMNS, BoxLoss
from tipe.tasks.detect.windows import Windows, clipped_targets, compacted, warp_targets
from tipe.tasks.feed import Batch, Feed, Frozen
from tipe.tasks.predictor import Predictor

MOST_STORED_BYTES = 2**31  # of feature maps. It is no share of the memory, since a run must go the same way anywhere
DROPOUT = 0.3  # of the stored features' channels
STORED_TYPE = np.dtype(np.float16)
LARGEST_STORED = float(np.finfo(STORED_TYPE).max)


class CropFeed(Feed):
    """A feed whose samples are random crops, which are others in each epoch.

    Attributes:
        network: The detector at the crops' size, on the same weights.
    """

    batch_size = BATCH
    network: Network
    data: Windows
    loss: BoxLoss

    def __init__(self, predictor: Predictor, data: Windows, loss: BoxLoss, seed: int, augment: Augment | None) -> None:
        """Set up crops of the windows in `data`, which are whole images or tiles. The feed applies the `augment`."""
        super().__init__(predictor, data, loss)
        self.seed = seed
        self.augment = augment
        self.crops = Crops(data, seed)
        try:
            self.network = sharing.at_size(predictor.network, self.crops.size)
        except ShapeError:  # a backbone with a layer that works at only one size
            self.network = predictor.network
        self.preparation = replace(data.window_preparation, height=self.shape[1], width=self.shape[2])

    def __len__(self) -> int:
        return self.crops.count

    @property
    def shape(self) -> tuple[int, ...]:
        """The CHW shape of a crop."""
        return self.network.input_shape

    def batch(self, rows: np.ndarray, share: slice, epoch: int) -> Batch:
        """Return this MPI rank's `share` of the crops of an `epoch` that have the numbers `rows`.

        All the crops' boxes are worked out even so, because the summed loss is divided by their number.
        """
        crops = [self.crops.crop(epoch, row) for row in rows]
        views = [self.view_of(crop) for crop in crops]
        labels = np.stack(
            [self.data.targets_in(crop.window, view, self.preparation) for crop, view in zip(crops, views, strict=True)]
        )
        sources = [(self.data.views[crop.window][0].pixels, view) for crop, view in zip(crops, views, strict=True)]
        cut = list(parallel_map(lambda source: window(*source, self.preparation), sources[share]))
        images = as_batch(np.array(cut).reshape(-1, *self.shape))
        batch = Batch.of([images], labels, share, self.loss, self.predictor.size)._replace(network=self.network)
        if not self.augment or not len(images):
            return batch
        # The zoom is part of the cut, where it neither blurs the image nor leaves a border.
        step = epoch * len(self) + int(rows[0])
        warp = Warp.at(replace(self.augment, scale=0), self.seed, step, share.start)
        boxes = warp_targets(batch.targets["boxes"], warp, self.shape)
        return batch._replace(inputs=[warp.images(images)], targets={"boxes": boxes}, is_augmented=True)

    def view_of(self, crop: Crop) -> View:
        """Return where a crop lies in its image, and the size that the image is scaled to for it."""
        _, whole = self.data.views[crop.window]
        zoom = 1 + (2 * crop.variant - 1) * (self.augment.scale if self.augment else 0)
        corner = crop.corner(np.array(self.shape[:0:-1]), self.crops.regions[crop.window], zoom)
        left, top = np.rint(corner + zoom * np.array([whole.left, whole.top])).astype(int).tolist()
        width, height = (max(1, round(zoom * side)) for side in whole.size)
        return View((width, height), left, top)

    def with_stored_features(self, frozen: Frozen) -> Feed:
        """Return a feed that crops the frozen layers' feature maps, if they can be cropped and fit in memory."""
        shapes = [self.predictor.network.shapes[name] for name in frozen.names]
        _, height, width = self.data.shape
        if any(side % SIDE_UNIT for side in (height, width)) or any(len(shape) != 3 for shape in shapes):
            return self
        strides = [height // rows for _, rows, _ in shapes]
        if any(SIDE_UNIT % s or shape[1:] != (height / s, width / s) for s, shape in zip(strides, shapes, strict=True)):
            return self
        stored_bytes = STORED_TYPE.itemsize * frozen.views * len(self.data) * sum(map(math.prod, shapes))
        return FeatureCropFeed(self, frozen, strides) if stored_bytes <= MOST_STORED_BYTES else self


class FeatureCropFeed(Feed):
    """A feed whose samples are crops of feature maps. The frozen layers run once for each view of a window.

    A view is a fixed augmented version of the window, and the first is the window itself.
    """

    batch_size = BATCH

    def __init__(self, images: CropFeed, frozen: Frozen, strides: list[int]) -> None:
        """Run the `frozen` layers on the windows of a feed of `images`. `strides` has each map's pixels for a cell."""
        super().__init__(images.predictor, images.data, images.loss)
        self.images = images
        self.network = images.network
        self.input_names = frozen.names
        self.strides = strides
        self.size = np.array(images.shape[:0:-1])  # a crop's width and height
        self.regions = [self.stored_region(region) for region in images.crops.regions]
        self.views: list[list[tuple[list[np.ndarray], np.ndarray]]] = []  # the maps and the boxes, as [window][view]
        for row in frozen.shown(range(len(images.data))):
            self.views.append([self.stored_view(row, view) for view in range(frozen.views)])

    def __len__(self) -> int:
        return len(self.images)

    def stored_region(self, region: np.ndarray) -> np.ndarray:
        """Return the edges of the part of a window to keep: its image, in whole cells, and at least a crop."""
        window_size = np.array(self.images.data.shape[:0:-1])
        start = np.minimum(region[:2] // SIDE_UNIT * SIDE_UNIT, window_size - self.size)
        end = np.maximum(-(-region[2:] // SIDE_UNIT) * SIDE_UNIT, start + self.size)
        return np.concatenate([start, end])

    def stored_view(self, row: int, view: int) -> tuple[list[np.ndarray], np.ndarray]:
        """Return the feature maps of the kept part of one view of a window, and its boxes in the window's pixels."""
        windows = self.images.data
        image = as_batch(windows.read([row]))
        boxes = windows.labels[[row]]
        if view and self.images.augment:
            warp = Warp.at(self.images.augment, self.images.seed, view, row)
            image = warp.images(image)
            boxes = warp_targets(boxes, warp, windows.shape)
        assert self.input_names
        maps = self.predictor.network.outputs(self.input_names, 1, lambda rows: [image[rows]])
        kept = [cut(one[0], self.regions[row] // stride) for one, stride in zip(maps, self.strides, strict=True)]
        return [as_stored(one) for one in kept], boxes.reshape(-1, TARGET_COLUMNS)

    def batch(self, rows: np.ndarray, share: slice, epoch: int) -> Batch:
        """Return this MPI rank's `share` of the crops of an `epoch` that have the numbers `rows`."""
        samples = [self.sample(self.images.crops.crop(epoch, row)) for row in rows]
        labels = np.stack([boxes for _, boxes in samples])
        inputs = []
        for level in range(len(self.strides)):
            features = np.array([maps[level] for maps, _ in samples], np.float32)[share]
            if self.images.augment:
                features *= channel_masks(rows[share], features.shape[1], self.images.seed, epoch, level)
            inputs.append(features)
        batch = Batch.of(inputs, labels, share, self.loss, self.predictor.size)
        return batch._replace(input_names=self.input_names, network=self.network, is_augmented=True)

    def sample(self, crop: Crop) -> tuple[list[np.ndarray], np.ndarray]:
        """Return a crop's feature maps and its flat targets. It starts at a whole cell of the coarsest map."""
        views = self.views[crop.window]
        maps, boxes = views[int(crop.variant * len(views))]
        region = self.regions[crop.window]
        corner = SIDE_UNIT * np.rint(crop.corner(self.size, region) / SIDE_UNIT).astype(int)
        edges = np.concatenate([corner, corner + self.size]) - np.tile(region[:2], 2)
        targets = clipped_targets(boxes - (*corner, *corner, 0), self.images.shape)
        maps = [cut(one, edges // stride) for one, stride in zip(maps, self.strides, strict=True)]
        if self.images.augment and self.images.augment.flip and crop.variant * len(views) % 1 < 0.5:
            maps = [one[:, :, ::-1] for one in maps]
            targets[:, [0, 2]] = self.size[0] - targets[:, [2, 0]]
        return maps, compacted(targets, len(boxes)).ravel()


def channel_masks(rows: np.ndarray, channels: int, seed: int, epoch: int, level: int) -> np.ndarray:
    """Return the factors of channel dropout for the crops at those `rows`, as (crops, channels, 1, 1).

    Stored features cannot be zoomed, so without it a head learns a few hundred images by heart.
    """
    numbers = (rows[:, None] * 2**4 + level) * 2**16 + np.arange(channels)
    is_kept = scrambled(numbers, seed, 2**33 + epoch) >= np.uint64(DROPOUT * 2**64)
    return (is_kept / np.float32(1 - DROPOUT)).astype(np.float32)[..., None, None]


def cut(feature_map: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return the part of a CHW map within the `edges`: left, top, right and bottom."""
    left, top, right, bottom = edges
    return feature_map[:, top:bottom, left:right]


def as_stored(feature_map: np.ndarray) -> np.ndarray:
    """Return a copy of a feature map in half precision."""
    return feature_map.clip(-LARGEST_STORED, LARGEST_STORED).astype(STORED_TYPE)
