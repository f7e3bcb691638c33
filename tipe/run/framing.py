"""Chooses how images are fitted to a pretrained network's input, on a sample and before they are all decoded."""

import math
from dataclasses import dataclass, replace

import numpy as np

from tipe.data.loading import SurveyedData
from tipe.graph.preparation import Preparation
from tipe.network.ridge import Ridge
from tipe.run import probe
from tipe.run.fine_tuning import BY_PROBE, ENOUGH_CORRELATION, trains_only_a_head
from tipe.run.request import Request
from tipe.run.start import Start
from tipe.run.workspace import Workspace
from tipe.tasks import TASKS
from tipe.tasks.choices import Choice

MEASURED_IMAGES = 100
MOST_TRIED_IMAGES = 200  # a framing is tried on an eighth of the set, up to so many; a larger input on just so many
MOST_ENLARGED_IMAGES = 3000  # past which four times the pixels cost too much time and space
LEAST_GAIN = 0.015  # in the probe's correlation, for which a larger input is worth its cost
LONG_ASPECT = 1.5  # past which a square input would squash the images too much
MOST_PIXEL_GROWTH = 3  # over the network's usual input
SIDE_UNIT = 32  # a backbone halves the sides five times, so they are multiples of this


def choose_framing(
    surveyed: SurveyedData, request: Request, start: Start, workspace: Workspace
) -> tuple[Preparation | None, dict[str, Choice]]:
    """Return how the pending images are to be decoded, and the settings that say so, each with its reason.

    They are stretched to the network's usual size, unless they are long, or a linear probe does better with the
    model's own crop or with a larger input. The preparation is None if there is nothing to choose.
    """
    given = request.settings
    may_choose = "resize" in start.assumed and "resize" not in given and not start.teacher
    if not (start.model and surveyed.pending and may_choose and start.is_probed_for(TASKS[surveyed.data.task])):
        return None, {}
    usual = surveyed.pending.preparation
    may_resize = "image_size" in start.assumed and "image_size" not in given
    sizes = surveyed.sizes(MEASURED_IMAGES)
    size = shaped_size(sizes, usual.shape[1:]) if may_resize and len(sizes) else usual.shape[1:]
    is_long = size != usual.shape[1:]
    whole, whole_choices = at_size(usual, size, "the images are long") if is_long else (usual, {})

    trial = Trial(surveyed, request, start, workspace)
    count = min(max(probe.TRIED_IMAGES, len(surveyed.data.train) // 8), MOST_TRIED_IMAGES)
    stretched = trial.ridges(whole, count)
    if not stretched:
        return whole, whole_choices
    trained_with = start.model.expectations.image_preparation()
    cropped = replace(usual, resize=trained_with.resize, crop=trained_with.crop)
    if trained_with.resize != "stretch" and is_clearly_better(trial.ridges(cropped, count), stretched):
        return cropped, {"resize": Choice(cropped.resize, f"{BY_PROBE}; --resize stretch shows the whole image", True)}

    # Small defects can vanish between a backbone's cells. That is looked into only where the usual size does poorly.
    is_affordable = trains_only_a_head(given) and MOST_TRIED_IMAGES <= len(surveyed.data.train) <= MOST_ENLARGED_IMAGES
    has_detail = len(sizes) and np.median(sizes.max(axis=1)) >= max(usual.shape[1:])
    if may_resize and not is_long and is_affordable and has_detail and best_correlation(stretched) < ENOUGH_CORRELATION:
        doubled, choices = at_size(usual, (2 * usual.height, 2 * usual.width), "a larger input shows what matters")
        small, large = (best_correlation(trial.ridges(way, MOST_TRIED_IMAGES)) for way in (usual, doubled))
        if large > small + LEAST_GAIN:
            return doubled, choices
    return whole, whole_choices


def at_size(usual: Preparation, size: tuple[int, ...], why: str) -> tuple[Preparation, dict[str, Choice]]:
    """Return the preparation at another height and width, and the setting that says so."""
    height, width = size
    choice = Choice((height, width), f"{why}, so they get {height}x{width} pixels; see --image-size", is_risky=True)
    return replace(usual, height=height, width=width), {"image_size": choice}


@dataclass(frozen=True)
class Trial:
    """Probes a pretrained backbone on a sample of the training images, whose files are not yet decoded."""

    surveyed: SurveyedData
    request: Request
    start: Start
    workspace: Workspace

    def ridges(self, preparation: Preparation, count: int) -> list[Ridge]:
        """Return a cross-validated ridge regression on so many images for each form of head, the usual one first.

        There is none if a file is unreadable, which is reported later, when the whole set is decoded.
        """
        task = TASKS[self.surveyed.data.task]
        train = probe.ProbeData(task, self.surveyed.data.train)
        rows = train.order[:count]
        sample = self.surveyed.sample(rows, preparation)
        if len(sample) < len(rows):
            return []
        backbone = probe.Backbone.of(self.request.settings, self.start, task, sample, self.workspace.store)
        return [train.ridge(rows, features) for features in backbone.features(sample, backbone.forms).values()]


def best_correlation(ridges: list[Ridge]) -> float:
    """Return the highest correlation of any of the regressions' held-out predictions with the labels."""
    return max((ridge.correlation for ridge in ridges), default=0)


def is_clearly_better(ridges: list[Ridge], others: list[Ridge]) -> bool:
    """Return whether the usual head predicts the labels better in the `ridges` than in the `others`, beyond chance."""
    if not ridges:
        return False
    # How well each prediction matches its label, scaled so that merely larger predictions gain nothing.
    ours, theirs = (one.agreement(one.predictions) / (one.predictions.std() + 1e-30) for one in (ridges[0], others[0]))
    return probe.is_clearly_positive(ours) and probe.is_clearly_positive(ours - theirs)


def shaped_size(sizes: np.ndarray, usual: tuple[int, ...]) -> tuple[int, ...]:
    """Return the input's height and width for images of those `sizes`, which are rows of a height and a width.

    If most are long in the same direction, the longer side grows and the shorter one stays, so that no detail is lost.
    It grows no further than the images' own length, or MOST_PIXEL_GROWTH times.
    """
    low, aspect, high = np.quantile(sizes[:, 0] / sizes[:, 1], [0.25, 0.5, 0.75])
    if low < LONG_ASPECT and high > 1 / LONG_ASPECT:
        return usual
    axis = 0 if aspect > 1 else 1
    length = min(usual[axis] * min(max(aspect, 1 / aspect), MOST_PIXEL_GROWTH), np.median(sizes[:, axis]))
    size = list(usual)
    size[axis] = max(usual[axis], SIDE_UNIT * math.floor(length / SIDE_UNIT + 0.5))
    return tuple(size)
