"""The feed that a keypoint model trains on: small random crops, most of them around a point."""

import math
from dataclasses import replace

import numpy as np

from tipe.augment import Augment, Warp
from tipe.data.arrays import as_batch
from tipe.data.labels.points.dataset import PosedImages, subject_sides
from tipe.data.labels.views import View, views_of, window
from tipe.data.splitting import uniform_draws
from tipe.errors import ShapeError
from tipe.network import Network
from tipe.ops.loss import Loss
from tipe.support.threads import parallel_map
from tipe.tasks.feed import Batch, Feed
from tipe.tasks.keypoints import head
from tipe.tasks.keypoints.loss import as_targets
from tipe.tasks.keypoints.symmetry import partners_of, warped_points
from tipe.tasks.predictor import Predictor
from tipe.tasks.pyramid import COARSEST_STRIDE

BATCH = 16  # which fills the widest vector
CROPS_AN_EPOCH = 400
LEAST_SIDE = 128
MOST_SIDE = 192
BACKGROUND_SHARE = 0.2  # of the crops, which lie anywhere
JITTER = 0.4  # of a crop's side, by which its point may lie from its middle


class PointCropFeed(Feed):
    """A feed whose samples are random crops. One depends only on the seed, the epoch and its number in that epoch.

    Attributes:
        network: The model at the crops' size, on the same weights.
        points: The data's points in the network's order, as (images, points, 2).
    """

    batch_size = BATCH
    network: Network
    data: PosedImages

    def __init__(self, predictor: Predictor, data: PosedImages, loss: Loss, seed: int, augment: Augment | None) -> None:
        """Choose the crops' size from that of the subject. The feed applies the `augment`."""
        super().__init__(predictor, data, loss)
        self.seed = seed
        self.augment = augment or Augment()
        self.points = predictor.matched_labels(data)
        self.partners = partners_of(predictor.names)
        preparation = predictor.image_preparation()
        self.views = [views_of(preparation, item.size)[0] for item in data.items]
        self.network = at_crop_size(predictor, self.crop_side())

        # A crop is turned inside a larger cut-out, so that no corner of it is empty.
        _, height, width = self.network.input_shape
        angle = math.radians(min(self.augment.rotate, 45))
        self.margin = math.ceil(max(height, width) * (math.cos(angle) + math.sin(angle) - 1) / 2)
        self.cut_out = replace(preparation, height=height + 2 * self.margin, width=width + 2 * self.margin)

    def __len__(self) -> int:
        return CROPS_AN_EPOCH

    def crop_side(self) -> int:
        """Return a side in pixels that holds a typical subject, within the limits."""
        placed = [
            view.placed(points, item.size)
            for view, points, item in zip(self.views, self.points, self.data.items, strict=True)
        ]
        side = COARSEST_STRIDE * math.ceil(np.median(subject_sides(np.array(placed))) / COARSEST_STRIDE)
        return min(max(side, LEAST_SIDE), MOST_SIDE)

    def batch(self, rows: np.ndarray, share: slice, epoch: int) -> Batch:
        """Return this MPI rank's `share` of the crops of an `epoch` that have the numbers `rows`."""
        crops = [self.crop(epoch, number) for number in rows[share]]
        items = self.data.items
        shape = self.network.input_shape
        if not crops:
            nothing = {"target": np.zeros((0, self.predictor.size), np.float32)}
            return Batch([np.zeros((0, *shape), np.float32)], nothing, len(rows), network=self.network)
        cut_outs = parallel_map(lambda crop: window(items[crop[0]].pixels, crop[1], self.cut_out), crops)
        points = np.array([view.placed(self.points[row], items[row].size) for row, view in crops])

        # The zoom is part of the cut, where it neither blurs the image nor leaves a border.
        warp = Warp.at(replace(self.augment, scale=0), self.seed, epoch * len(self) + int(rows[0]), share.start)
        images = warp.images(as_batch(np.array(list(cut_outs))))
        points = warped_points(points, warp, self.cut_out.shape, self.partners) - self.margin
        images = as_batch(images[:, :, self.margin : self.margin + shape[1], self.margin : self.margin + shape[2]])
        targets = {"target": as_targets(points, shape)}
        return Batch([images], targets, len(rows), network=self.network, is_augmented=True)

    def crop(self, epoch: int, number: int) -> tuple[int, View]:
        """Return the row of a crop's image, and where its cut-out lies in that image."""
        draws = uniform_draws(number, 6, self.seed, 2**32 + epoch)  # 2**32 sets these apart from the seed's others
        image_draw, kind_draw, point_draw, zoom_draw = draws[:4]
        place_draws = draws[4:]
        row = int(image_draw * len(self.points))
        zoom = 1 + (2 * zoom_draw - 1) * self.augment.scale
        width, height = (max(1, round(zoom * side)) for side in self.views[row].size)
        size = np.array([width, height])
        crop_size = np.array(self.network.input_shape[:0:-1])

        visible = self.points[row][~np.isnan(self.points[row, :, 0])]
        if kind_draw < BACKGROUND_SHARE or not len(visible):
            middle = place_draws * size
        else:
            point = visible[int(point_draw * len(visible))] * size / self.data.items[row].size
            middle = point + (2 * place_draws - 1) * JITTER * crop_size
        # A crop may pass the image's edge by a little, as the padding of a whole image does.
        inset = np.minimum(JITTER * crop_size, size / 2)
        left, top = np.rint(middle.clip(inset, size - inset) - crop_size / 2 - self.margin).astype(int).tolist()
        return row, View((width, height), left, top)


def at_crop_size(predictor: Predictor, side: int) -> Network:
    """Return a network on the same weights for crops of that `side`, or the whole one if it takes only its own size."""
    network = predictor.network
    whole = predictor.image_preparation()
    try:
        graph = head.resized(
            network, whole, replace(whole, height=min(side, whole.height), width=min(side, whole.width))
        )
    except ShapeError:
        return network
    return Network(graph.sharing_weights_with(network.graph), network.seed, cache=network.engine.cache)
