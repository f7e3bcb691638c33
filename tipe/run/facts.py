"""All that a run's settings are chosen from, as plain frozen values: its start, its data, and the evidence."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tipe.tasks.choices import Choice
from tipe.tasks.defaults import Defaults


@dataclass(frozen=True)
class StartSummary:
    """The model that a run starts from.

    Attributes:
        input_shape: The shape of its input. None if the run builds a new model from the zoo.
        parameter_count: Its size.
        assumed: The settings that follow from a pretrained model, such as its image size.
    """

    input_shape: tuple[int, ...] | None = None
    parameter_count: int = 0
    assumed: Mapping[str, Choice] = field(default_factory=dict)

    @property
    def has_model(self) -> bool:
        """Whether the run starts from an existing model."""
        return self.input_shape is not None


@dataclass(frozen=True)
class DataSummary:
    """A run's data, before any validation split is held out.

    Attributes:
        task: The name of the task.
        shape: The shape of an image.
        train_count: The number of images in the training split.
        unsplit_count: The number of all the images, if the source had no test split of its own.
        has_validation: Whether the source has a validation split of its own.
        test_group_count: The number of groups in the fifth that is held out, if those are groups of many images.
        unlabelled_count: The number of further images for a teacher to label.
        framing: The settings for how the images were made to fit, if they were chosen on a sample of them.
    """

    task: str
    shape: tuple[int, ...]
    train_count: int
    unsplit_count: int | None = None
    has_validation: bool = False
    test_group_count: int | None = None
    unlabelled_count: int = 0
    framing: Mapping[str, Choice] = field(default_factory=dict)


class HeadForm(NamedTuple):
    """What a new dense head sees: the backbone's last `stages`, by average pooling and perhaps `max_pooling` too."""

    stages: int
    max_pooling: bool


@dataclass(frozen=True)
class ProbeResult:
    """What a ridge regression on a frozen backbone's features has shown, by cross-validation on the training split.

    Attributes:
        form: The best form for the head. None if the head is not a new dense layer, so that it has no choice.
        penalty: The best ridge penalty.
        correlation: That of the held-out predictions with the labels, from -1 to 1.
        feature_count: The number of features that the head takes.
        feature_sum: The mean, over the images, of the sum of those features' magnitudes.
        flips_harm: Whether mirror images lose their labels. False if that was not tried.
        crops_harm: Whether random crops do. False if that was not tried.
    """

    form: HeadForm | None
    penalty: float
    correlation: float
    feature_count: int
    feature_sum: float
    flips_harm: bool = False
    crops_harm: bool = False


@dataclass(frozen=True)
class Evidence:
    """What was measured on the training split.

    Attributes:
        task_defaults: The facts about the labels that the task chooses its defaults by.
        probe: The result of probing a pretrained backbone. None if the run has none, or its head cannot be probed.
    """

    task_defaults: Defaults
    probe: ProbeResult | None = None
