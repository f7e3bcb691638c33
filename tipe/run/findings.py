"""`Findings`: what a run finds out before it trains and needs at its end. Its checkpoints hold them."""

from dataclasses import dataclass, field

from tipe.engine import machine
from tipe.graph.card import Calibration
from tipe.support.version import __version__
from tipe.tasks.probe import Suspect
from tipe.training.ranks import Ranks


@dataclass(frozen=True)
class Conditions:
    """What a run's exact result depends on, apart from its data and settings. `ranks` is the count of MPI ranks."""

    version: str
    instruction_set: str
    ranks: int

    @classmethod
    def now(cls, ranks: Ranks) -> "Conditions":
        """Return the conditions of this process."""
        return cls(__version__, machine.instruction_set(), ranks.size)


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
        conditions: Those under which it began.
        was_changed_on_resume: Whether it was resumed with other settings or conditions, so that no command repeats it.
    """

    reasons: dict[str, str] = field(default_factory=dict)
    cautions: tuple[str, ...] = ()
    suspects: tuple[Suspect, ...] = ()
    calibration: Calibration = field(default_factory=Calibration)
    head_alone: bool = False
    given: tuple[str, ...] | None = None
    without_effect: tuple[str, ...] = ()
    conditions: Conditions | None = None
    was_changed_on_resume: bool = False
