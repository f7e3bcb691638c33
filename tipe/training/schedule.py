"""Learning rate schedules. Checkpoints store a schedule under the names of its fields."""

import math
from dataclasses import dataclass

from tipe.errors import check_choice, check_float, check_int
from tipe.support.records import conform

KINDS = ("constant", "linear", "cosine", "one-cycle", "step", "adaptive")
ONE_CYCLE_WARMUP = 0.3  # the default fraction of the run
ONE_CYCLE_AMPLITUDE = 0.48  # (1 - 1/25) / 2, for a half cosine that rises from 1/25 to 1


@dataclass(frozen=True)
class Schedule:
    """A learning rate schedule: a factor on the optimiser's learning rate that changes over the steps of a `fit`.

    Times are fractions of the whole run, so one schedule suits any number of epochs.

    Args:
        kind: What the factor does after the warm-up. "constant" stays at 1. "linear" and "cosine" fall from 1 to zero.
            "one-cycle" falls as "cosine" does. "step" is multiplied by `gamma` at each of the `milestones`.
            "adaptive" stays at 1 while the run improves, and then falls to zero over half as many epochs again, which
            ends the run. `epochs` is then the most that it may take.
        warmup: The fraction of the run, in [0, 1), over which the factor rises to 1. It rises in a line from zero, or
            for "one-cycle" along a cosine from 1/25. The default is 0.3 for "one-cycle", and 0 for the others.
        milestones: For "step", the fractions of the run at which the factor changes.
        gamma: For "step", what the factor is multiplied by at each milestone.

    Raises:
        ArgumentError: A setting is of the wrong type or out of range.

    Example:
        >>> schedule = tipe.Schedule("step", milestones=(0.5,), gamma=0.1)
        >>> [schedule.factor(step, 4) for step in range(4)]
        [1.0, 1.0, 0.1, 0.1]
    """

    kind: str = "linear"
    warmup: float | None = None
    milestones: tuple[float, ...] = (0.5, 0.75)
    gamma: float = 0.1

    def __post_init__(self) -> None:
        """Check every setting's type and range."""
        conform(self)
        check_choice("schedule", self.kind, KINDS)
        check_float("warmup", self.warmup or 0, 0, 1)
        check_float("gamma", self.gamma)
        for milestone in self.milestones:
            check_float("each milestone, a fraction of the run,", milestone, 0, 1)

    def factor(self, step: int, steps: int) -> float:
        """Compute the schedule's value at one update.

        Args:
            step: The update's number, counted from 0.
            steps: The number of updates in the whole run.

        Returns:
            The number that the optimiser's learning rate is multiplied by for that update.
        """
        step = check_int("step", step, 0, 2**63)
        steps = check_int("steps", steps, step + 1, 2**63)
        default_warmup = ONE_CYCLE_WARMUP if self.kind == "one-cycle" else 0
        warmup = default_warmup if self.warmup is None else self.warmup
        warmup_steps = int(warmup * steps)
        if step < warmup_steps:
            warmup_progress = (step + 1) / (warmup_steps + 1)
            if self.kind == "one-cycle":
                return 1 - ONE_CYCLE_AMPLITUDE * (1 + math.cos(math.pi * warmup_progress))
            return warmup_progress

        decay_progress = (step - warmup_steps) / (steps - warmup_steps)
        if self.kind in ("constant", "adaptive"):  # the latter's fall depends on the run, so `fit` works it out
            return 1.0
        if self.kind == "linear":
            return 1 - decay_progress
        if self.kind == "step":
            milestones_passed = sum(step >= milestone * steps for milestone in self.milestones)
            return self.gamma**milestones_passed
        return (1 + math.cos(math.pi * decay_progress)) / 2  # "cosine" and "one-cycle"


@dataclass(frozen=True)
class OwnSchedule:
    """A placeholder that a checkpoint holds for a user's schedule function, which must be given again to resume.

    Attributes:
        name: The function's name.
    """

    name: str

    def __post_init__(self) -> None:
        """Convert each field to its annotated type, or raise ArgumentError."""
        conform(self)
