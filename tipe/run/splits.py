"""The splits that a run trains, validates and tests on, once its settings are resolved."""

from dataclasses import dataclass, replace

from tipe.data import Data, Dataset
from tipe.model import Model
from tipe.run import audit, teaching
from tipe.run.config import Recipe
from tipe.run.reading import LoadedData
from tipe.run.workspace import Workspace


@dataclass(frozen=True)
class RunSplits:
    """A run's data.

    Attributes:
        data: The user's images, in the run's splits. If folds take the place of a test split, `test` is `train`.
        samples: What the optimiser is given: the training split, or what a teacher has made of it.
    """

    data: Data
    samples: Dataset

    @property
    def has_test_split(self) -> bool:
        """Whether some images are held out for testing. If not, the folds give the metric."""
        return self.data.test is not self.data.train


def make_splits(recipe: Recipe, source: LoadedData, teacher: Model | None, workspace: Workspace) -> RunSplits:
    """Hold out the validation split, and let any teacher label the training images."""
    return with_teacher(divided(source.data, recipe), source.unlabelled, teacher, recipe, workspace)


def divided(data: Data, recipe: Recipe) -> Data:
    """Return the data with a validation split: the one that it has, or else the share `recipe.validation` of `train`.

    With cross-validation (`recipe.folds`), data that came without splits is not divided at all: `train` and `test` are
    both all of its images (`unsplit`), and the folds give the metric.
    """
    if recipe.folds and data.unsplit:
        return replace(data, train=data.unsplit, test=data.unsplit)
    if data.validation is not None or not recipe.validation:
        return data
    train, validation = data.train.split(recipe.validation)
    return replace(data, train=train, validation=validation or None)


def with_teacher(
    data: Data, unlabelled: Dataset | None, teacher: Model | None, recipe: Recipe, workspace: Workspace
) -> RunSplits:
    """Return the splits together with the samples to train on. Without a teacher, those are the training split.

    A teacher is a trained model to distil from. The samples are then the training images and any `unlabelled` ones,
    with targets that draw on its predictions. Test images that the teacher was trained on are dropped.
    """
    if not teacher:
        return RunSplits(data, data.train)
    workspace.say("Running the teacher on the training images.")
    samples = teaching.taught(data, unlabelled, teacher, recipe, workspace.store)
    # A student learns what its teacher remembers of an image, so such an image cannot test it.
    unseen = audit.scorable(data.test, audit.is_trained_on(data.test, teacher.network))
    return RunSplits(replace(data, test=unseen), samples)
