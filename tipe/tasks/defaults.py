"""`Defaults`: the settings in which a task differs from the general ones."""

from dataclasses import dataclass
from typing import ClassVar, Self

from tipe.data.dataset import Dataset
from tipe.graph.preparation import Preparation
from tipe.network import Network
from tipe.tasks.choices import Choices

USUAL_LEARNING_RATE = 0.004
USUAL_SGD_LEARNING_RATE = 0.05
ADAPTIVE = "adaptive"  # the schedule
WARMUP_STEPS = 40
LONGEST_WARMUP = 0.2  # as a share of the run


@dataclass(frozen=True)
class Situation:
    """What a task's defaults may depend on, beyond the labels.

    Attributes:
        has_start: Whether the run starts from a model, and not from a name in the zoo.
        is_pretrained: Whether that is a large pretrained network.
        growth: How many times as many images the run trains on as were measured. A validation split makes it less
            than 1, and folds or unlabelled images more.
        holds_out: Whether the run will have predictions on held-out images, to be calibrated on.
    """

    has_start: bool = False
    is_pretrained: bool = False
    growth: float = 1.0
    holds_out: bool = True


@dataclass(frozen=True)
class Defaults:
    """A task's defaults. A subclass's fields are facts about the labels, which `measure` finds and `choose` uses.

    Only `measure` sees the data, so the choices can be tested without any.

    Attributes:
        unused: The settings that have no meaning for the task, which a run refuses.
        own: The settings that have a meaning only for the tasks that name them here.
        gains_from_pretraining: Whether a run on few photos should advise `--pretrained`.
        folds_replace_few_groups: Whether to cross-validate if a held-out fifth would have only a few groups. Each
            group has one label, so such a metric is mostly luck. That is not so where an image has many labels.
    """

    unused: ClassVar[tuple[str, ...]] = ()
    own: ClassVar[tuple[str, ...]] = ()
    gains_from_pretraining: ClassVar[bool] = True
    folds_replace_few_groups: ClassVar[bool] = True

    @classmethod
    def measure(cls, train: Dataset, start: Network | None) -> Self:
        """Return an instance whose fields describe the training split, and any network that the run starts from.

        A subclass records facts such as the size of each class, from which its `choose` decides default settings. This
        base class records none.
        """
        return cls()

    def head_only_reason(self) -> str | None:
        """Return a reason to train only the head of a pretrained network, or None. A task's subclass may give one."""
        return None

    def choose(self, choices: Choices, situation: Situation) -> None:
        """Decide the settings in which the task differs from the general ones.

        A subclass records them in `choices`. `situation` tells what the run starts from. This class decides none.
        """

    def preparation(
        self, resize: str | None, image_size: tuple[int, int] | None, zoom: float | None
    ) -> Preparation | None:
        """Return how an image is to become the network's input, or None to keep the way that the data was read.

        The arguments are the run's settings: a method such as "pad", the input's height and width, and the scale of
        an image that is cut into tiles.
        """
        return None


def choose_adaptive_length(choices: Choices, steps_an_epoch: int, most_steps: int, least_epochs: int) -> None:
    """Let a run go on while it improves, for up to about `most_steps`, unless the user has said how it is to go.

    It may always take `least_epochs`, however long those are.
    """
    epochs = max(round(most_steps / steps_an_epoch), least_epochs)
    if not choices.any_given("epochs", "schedule"):
        choices.default("schedule", ADAPTIVE, "the run goes on while it improves")
    if choices["schedule"] == ADAPTIVE:
        warmup = WARMUP_STEPS / (choices["epochs"] or epochs) / steps_an_epoch
        choices.default("warmup", float(f"{min(warmup, LONGEST_WARMUP):.2g}"), f"it takes about {WARMUP_STEPS} steps")
    choices.default("epochs", epochs, f"it takes up to about {epochs * steps_an_epoch:,} steps")


def choose_usual_learning_rate(choices: Choices) -> None:
    """Set the learning rate that suits new layers under the chosen optimiser, unless it is decided already."""
    choices.default("lr", USUAL_SGD_LEARNING_RATE if choices["optimizer"] == "sgd" else USUAL_LEARNING_RATE)
