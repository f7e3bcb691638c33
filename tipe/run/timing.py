"""Tells the user, soon after a run's start, about how long it will take."""

import math
from collections.abc import Callable

from tipe.run.config import Recipe
from tipe.run.setup import Setup
from tipe.run.splits import RunSplits
from tipe.run.workspace import Workspace
from tipe.training.length import fewest_epochs

FINISHING_SECONDS = 5  # for the report and the exports


def announce_frozen_time(recipe: Recipe, splits: RunSplits, workspace: Workspace) -> None:
    """Say how long a run that trains only a head has left, going by the time that its backbone has taken so far.

    Training the head costs next to nothing, and the first view of each training image has been run already.
    """
    images = ((recipe.views or 1) - 1) * len(splits.samples) + len(splits.data.validation or ())
    images += len(splits.data.test) if splits.has_test_split else 0
    seconds = images * workspace.store.seconds_an_image + FINISHING_SECONDS
    workspace.say(f"This will take about {duration(seconds)} more.")


def time_announcer(setup: Setup, runs: float, workspace: Workspace) -> Callable[[float, int], None]:
    """Return a function that is given an epoch's seconds and steps, and says how long so many such `runs` take."""

    def announce(epoch_seconds: float, steps_an_epoch: int) -> None:
        progress = setup.session.progress

        def time_until(last_epoch: int) -> str:
            return duration((runs * last_epoch - progress.epoch) * epoch_seconds + FINISHING_SECONDS)

        longest = time_until(progress.last_epoch)
        shortest = longest
        if setup.session.settings.is_adaptive and not progress.fall:
            shortest = time_until(max(fewest_epochs(progress.epochs, steps_an_epoch), progress.epoch))
        if shortest == longest:
            workspace.say(f"This will take about {longest}.")
        else:
            workspace.say(f"This will take from {shortest} to about {longest}: it ends once it stops improving.")

    return announce


def duration(seconds: float) -> str:
    """Return a rough length of time in words."""
    if seconds < 90:
        return f"{10 * math.ceil(seconds / 10)} seconds"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} minutes"
    return f"{seconds / 3600:.1f} hours"
