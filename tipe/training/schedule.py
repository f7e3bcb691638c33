"""How the learning rate changes over a run."""

import math
from dataclasses import dataclass

from tipe.errors import one_of, real, whole
from tipe.support.records import conform

KINDS = ("constant", "linear", "cosine", "one-cycle", "step")
ONE_CYCLE_WARMUP = 0.3


@dataclass(frozen=True)
class Schedule:
    """A factor on the learning rate, over the steps of a `fit`.

    It rises for the fraction `warmup` of them, and then is "constant", falls to zero ("linear",
    "cosine"), or is multiplied by `gamma` at each of the fractions in `milestones` ("step").
    "one-cycle" rises from 1/25 along a cosine, for 30% of the run unless `warmup` says otherwise.
    """

    kind: str = "linear"
    warmup: float | None = None
    milestones: tuple[float, ...] = (0.5, 0.75)
    gamma: float = 0.1

    def __post_init__(self) -> None:
        conform(self)
        one_of("schedule", self.kind, KINDS)
        real("warmup", self.warmup or 0, 0, 1)
        real("gamma", self.gamma)
        for milestone in self.milestones:
            real("each milestone, a fraction of the run,", milestone, 0, 1)

    def factor(self, step: int, steps: int) -> float:
        """The factor for update number `step`, from 0, of `steps`."""
        step, steps = whole("step", step, 0, 2**63), whole("steps", steps, 1, 2**63)
        usual = ONE_CYCLE_WARMUP if self.kind == "one-cycle" else 0
        warmup = usual if self.warmup is None else self.warmup
        rising = int(warmup * steps)
        if step < rising:
            risen = (step + 1) / (rising + 1)
            return 1 - 0.48 * (1 + math.cos(math.pi * risen)) if self.kind == "one-cycle" else risen
        fallen = (step - rising) / (steps - rising)
        if self.kind == "linear":
            return 1 - fallen
        if self.kind == "step":
            return self.gamma ** sum(step >= milestone * steps for milestone in self.milestones)
        return 1.0 if self.kind == "constant" else (1 + math.cos(math.pi * fallen)) / 2
