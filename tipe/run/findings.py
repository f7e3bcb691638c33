"""`Findings`: what a run finds out before it trains and needs at its end. Its checkpoints hold them."""

from dataclasses import dataclass, field

from tipe.graph.card import Calibration
from tipe.tasks.probe import Suspect


@dataclass(frozen=True)
class Findings:
    """The names of the fields are those in a checkpoint.

    Attributes:
        reasons: Why each setting has its value, by name.
        cautions: The reasons for those choices that could spoil the result.
        suspects: The training images whose labels look most wrong.
        calibration: What to apply to the finished model, if there is no validation split to fit that on.
        head_alone: Whether only the head of a pretrained backbone is trained, so that stored features stay valid.
    """

    reasons: dict[str, str] = field(default_factory=dict)
    cautions: tuple[str, ...] = ()
    suspects: tuple[Suspect, ...] = ()
    calibration: Calibration = field(default_factory=Calibration)
    head_alone: bool = False
