"""Decides from a run's history whether it is still improving, and so how long an adaptive schedule goes on."""

import math

from tipe.training.state import Progress

# The recent epochs are compared with those before them. They are a share of all, but never so few that luck decides.
RECENT_SHARE = 1 / 3
FEWEST_RECENT_EPOCHS = 4
FEWEST_RECENT_STEPS = 100
LEAST_SCORE_GAIN = 0.01  # as a share of the validation score
LEAST_LOSS_DROP = 0.2  # as a share of the loss, which goes on falling after that has ceased to matter
FALL_SHARE = 1 / 3  # of an adaptive run, over which its learning rate falls


def is_improving(progress: Progress) -> bool:
    """Return whether the recent epochs did clearly better than all those before, or there are too few to tell.

    The validation data judges that, by its score or its loss. Without any, the training loss does.
    """
    if not progress.epoch:
        return True
    recent = max(fewest_recent(progress.step / progress.epoch), int(RECENT_SHARE * progress.epoch))
    if progress.epoch <= recent:
        return True
    standings = progress.standings()
    if not standings:
        return has_risen([-row["loss"] for row in progress.rows()], recent, LEAST_LOSS_DROP)
    scores = [standing.score for standing in standings]
    negated_losses = [-standing.loss for standing in standings]
    return has_risen(scores, recent, LEAST_SCORE_GAIN) or has_risen(negated_losses, recent, LEAST_LOSS_DROP)


def fewest_recent(steps_an_epoch: float) -> int:
    """Return the fewest epochs without a gain from which a run counts as no longer improving."""
    return max(FEWEST_RECENT_EPOCHS, math.ceil(FEWEST_RECENT_STEPS / max(1, steps_an_epoch)))


def has_risen(values: list[float], recent: int, least_share: float) -> bool:
    """Return whether the best of the last `recent` values exceeds the best before them by that share of its size."""
    before = max(values[:-recent])
    return max(values[-recent:]) - before > least_share * abs(before)


def ended_too_soon(progress: Progress) -> bool:
    """Return whether a finished run was still improving, and did not end because it had stopped doing so."""
    return progress.last_epoch == progress.epochs and not progress.out_of_patience() and is_improving(progress)


def fewest_epochs(most: int, steps_an_epoch: int) -> int:
    """Return the epochs of the shortest run that an adaptive schedule makes."""
    return min(math.ceil((fewest_recent(steps_an_epoch) + 1) / (1 - FALL_SHARE)), most)


def fall_of(progress: Progress, warmup: float) -> tuple[int, int] | None:
    """Return the epochs between which an adaptive schedule's rate is to fall, if that is to begin now; or else None.

    It begins once the run has stopped improving, or as late as still ends it within `progress.epochs`. `warmup` is the
    share of those epochs over which the rate rose.
    """
    done = progress.epoch
    if done >= progress.epochs - math.ceil(FALL_SHARE * progress.epochs):
        return done, progress.epochs
    if done < warmup * progress.epochs or is_improving(progress):
        return None
    return done, min(math.ceil(done / (1 - FALL_SHARE)), progress.epochs)
