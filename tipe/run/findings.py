"""`Findings`: what a run finds out before it trains and needs at its end. Its checkpoints hold them."""

from dataclasses import dataclass, field

from tipe.graph.card import Calibration
from tipe.tasks.probe import Suspect


@dataclass(frozen=True)
class Findings:
    """The names of the fields are those in a checkpoint.

    Attributes:
        reasons: Why each setting has its value, by name.
        cautions: The notes that the run printed before it trained, without the user's folders.
        suspects: The training images whose labels look most wrong.
        calibration: What to apply to the finished model, if there is no validation split to fit that on.
        head_alone: Whether only the head of a pretrained backbone is trained, so that stored features stay valid.
        given: The names of the settings that the user gave. None if a command could not give all that the run got.
        without_effect: The names of the settings whose values make no difference to the run.
        was_changed_on_resume: Whether it was resumed with another length, so that no one command repeats it.
    """

    reasons: dict[str, str] = field(default_factory=dict)
    cautions: tuple[str, ...] = ()
    suspects: tuple[Suspect, ...] = ()
    calibration: Calibration = field(default_factory=Calibration)
    head_alone: bool = False
    given: tuple[str, ...] | None = None
    without_effect: tuple[str, ...] = ()
    was_changed_on_resume: bool = False
