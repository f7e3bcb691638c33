"""`Objective`: the losses of a task, and the batches and targets that they are computed on."""

from collections.abc import Callable

from tipe.augment import Augment, Warp
from tipe.data.dataset import Dataset
from tipe.network import layout
from tipe.ops.loss import LOSSES, Loss, Targets
from tipe.support.terminal import note
from tipe.tasks.feed import Feed, ImageFeed
from tipe.tasks.predictor import Predictor

TargetMover = Callable[[Targets, Warp], Targets]  # moves a batch's targets as an augmentation has moved its images


class Objective:
    """What is minimised for a row of numbers for each image.

    Attributes:
        losses: The names of the losses that the task can be trained with, the default first.
    """

    losses: tuple[str, ...] = ("mse", "bce", "l1", "huber")

    def default_loss(self) -> Loss:
        """Return the task's default loss, which is the first that `losses` names, with its default settings."""
        return LOSSES[self.losses[0]]()

    def feed(self, predictor: Predictor, data: Dataset, loss: Loss) -> Feed:
        """Return a feed, which gives `data` in batches: inputs for the predictor's network, and targets for `loss`."""
        return ImageFeed(predictor, data, loss)

    def target_mover(self, predictor: Predictor, augment: Augment) -> TargetMover | None:
        """Return the function that moves targets with their images, or None if the targets stay as they are.

        An augmentation such as a flip or a shift moves the images. By default, targets are moved in the same way if
        they are maps of the image's height and width.
        """
        network = predictor.network
        image_shape = layout.as_image_shape(network.input_shape, network.layout, predictor.shape)
        if image_shape is None:
            # `predictor.shape` is one output's shape, and `size` its number of values. If one axis holds them all, as
            # in (4,) or (4, 1, 1), they are a plain vector, and no map that ought to have moved with the image.
            is_row = predictor.size in predictor.shape
            if augment.moves and not is_row:
                note(
                    f"augmentation moves the images but not their targets, {predictor.shape}, which are of another "
                    "size; if they are places in the image, write your own augmentation"
                )
            return None

        def move(targets: Targets, warp: Warp) -> Targets:
            # `warp` holds the batch's random moves. Values that stand for classes must not be interpolated.
            maps = warp.maps(targets["target"].reshape(-1, *image_shape), nearest=predictor.has_classes)
            return targets | {"target": maps.reshape(len(maps), -1)}

        return move

    def augmentation_warnings(self, predictor: Predictor, augment: Augment) -> list[str]:
        """Return a warning for each way in which an augmentation may make the labels wrong. By default, none."""
        return []
