"""The defaults of `segment`. docs/segmentation.md has the measurements behind them."""

from dataclasses import dataclass
from typing import Self

from tipe.data.dataset import Dataset
from tipe.data.labels.masks.dataset import as_masked
from tipe.graph.ends import has_per_pixel_output
from tipe.graph.preparation import TILE, Preparation
from tipe.network import Network
from tipe.support.chunks import ceil_div
from tipe.tasks.choices import Choices
from tipe.tasks.defaults import Defaults, Situation, choose_adaptive_length, choose_usual_learning_rate
from tipe.tasks.mirroring import choose_flip, sided_class_among
from tipe.tasks.segment.patches import BATCH, patches_in_an_epoch
from tipe.tasks.segment.regions import regions_of
from tipe.tasks.segment.zooming import thicknesses_of, zoom_for, zoomed_size

PATCH_SIDE = 128
PATCH_UNIT = 32  # an encoder halves the sides five times, so they are multiples of this
LEAST_STEPS = 400
LEAST_EPOCHS = 20
MOST_STEPS = 2000  # of fine-tuning


@dataclass(frozen=True)
class SegmentDefaults(Defaults):
    """A U-Net, trained on patches, at a scale that suits the masks.

    Attributes:
        shape: The channels, and the greatest height and width, of the training images.
        pixel_count: The number of pixels in all of them.
        sided_class: A class that a mirror would change, if there is one.
        thicknesses: How thick each class's regions are, in pixels.
        trained_size: The height and width of the patches of a starting model that segments already.
        trained_zoom: What that model scales images by.
    """

    unused = ("resize", "class_weights", "label_smoothing", "views", "average_flips", "stages", "peaks")
    own = ("zoom",)
    gains_from_pretraining = False
    folds_replace_few_groups = False

    shape: tuple[int, ...]
    pixel_count: int
    sided_class: str | None = None
    thicknesses: tuple[float, ...] = ()
    trained_size: tuple[int, ...] | None = None
    trained_zoom: float = 1.0

    @classmethod
    def measure(cls, train: Dataset, start: Network | None) -> Self:
        """Return an instance with the facts about the training images from which the defaults are chosen.

        `sided_class` is a class that a mirror would change, such as a left lung. `trained_size` is the input's height
        and width, if the run starts from a network, `start`, that segments already.
        """
        data = as_masked(train)
        classes = data.classes or ()
        has_several_objects = len(classes) > 2  # beside the background
        return cls(
            shape=data.shape,
            pixel_count=sum(item.mask.size for item in data.items),
            sided_class=sided_class_among(regions_of(data) if has_several_objects else [], classes),
            thicknesses=thicknesses_of(data),
            trained_zoom=start.preparation.zoom if start and start.preparation else 1.0,
            trained_size=start.input_shape[1:] if start and has_per_pixel_output(start.graph, start.shapes) else None,
        )

    def choose(self, choices: Choices, situation: Situation) -> None:
        """Set the model, the patch size, the length of training and the augmentation, unless they are decided already.

        The first default for a setting holds, so a starting model's patch size wins over the general one.
        `self.pixel_count` is the pixels of the images that were measured, and `situation.growth` is the number of
        images that the run trains on, divided by the number measured. `situation.has_start` says whether the run starts
        from an existing model.
        """
        if not situation.has_start:
            choices.default("model", "unet", "it is small enough to train on a few images")
        if self.trained_size:
            choices.default("image_size", self.trained_size, "the model was trained on such patches")
            choices.default("zoom", self.trained_zoom, "the model was trained so")
        zoom = zoom_for(self.thicknesses, min(self.shape[1:]), min(choices["image_size"] or [PATCH_SIDE]))
        if zoom < 1:
            reason = f"the regions are too large for a patch to show, so the images are scaled by {zoom:g}; see --zoom"
            choices.default("zoom", zoom, reason, is_risky=True)
        choices.default("zoom", 1.0)
        # The largest height and width of the images, rounded so that the encoder can halve them five times, and capped.
        plane = zoomed_size(self.shape[1:], choices["zoom"])
        sides = tuple(min(PATCH_SIDE, max(1, round(side / PATCH_UNIT)) * PATCH_UNIT) for side in plane)
        choices.default("image_size", sides, "patches need little memory")

        choices.default("batch_size", BATCH, "a patch has many pixels to train on")
        pixel_count = round(self.pixel_count * situation.growth * choices["zoom"] ** 2)
        steps_an_epoch = ceil_div(patches_in_an_epoch(pixel_count, choices["image_size"]), choices["batch_size"])
        if situation.has_start:
            choose_adaptive_length(choices, steps_an_epoch, MOST_STEPS, LEAST_EPOCHS)
        epochs = max(LEAST_EPOCHS, ceil_div(LEAST_STEPS, steps_an_epoch))
        choices.default("epochs", epochs, f"it takes at least {LEAST_EPOCHS} epochs and {LEAST_STEPS} steps")
        if situation.has_start:  # the usual rate is safe, since the layers that are trained already get a lower one
            choose_usual_learning_rate(choices)

        choose_flip(choices, self.sided_class)  # no flips if a mirror would change that class
        choices.default("shift", 0, "patches are cut at random places already")
        choices.default("views", None)  # no fixed augmented copies of the images

    def preparation(self, resize: str | None, image_size: tuple[int, int] | None, zoom: float | None) -> Preparation:
        """Return how images become the input: scaled by `zoom`, in tiles of `image_size`. `resize` is ignored."""
        assert image_size
        return Preparation(self.shape[0], *image_size, resize=TILE, zoom=zoom or 1)
