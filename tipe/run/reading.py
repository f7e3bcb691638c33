"""The second stage of a run: read its data. The framing is chosen on a sample, before all the images are decoded."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tipe import zoo
from tipe.data import Data, Dataset
from tipe.data.labels.guess import options_for
from tipe.data.loading import SurveyedData, survey
from tipe.data.options import READ_SETTINGS, ReadOptions
from tipe.errors import DataError
from tipe.model import Model
from tipe.ops.loss import LOSSES
from tipe.run import audit, teaching
from tipe.run.facts import DataSummary
from tipe.run.framing import choose_framing
from tipe.run.request import Request
from tipe.run.resolve import check_suits_task
from tipe.run.start import Start
from tipe.run.workspace import Workspace
from tipe.support.terminal import note
from tipe.tasks import TASKS, Task
from tipe.tasks.choices import Choice
from tipe.tasks.guess import task_named, task_of_loss

LARGE_GROUP = 3  # images, on average, from which the groups and not the images limit what a test can show


@dataclass(frozen=True)
class LoadedData:
    """A run's data, as it was read.

    Attributes:
        data: The source's splits, each of which states the task.
        unlabelled: Further images for a teacher to label.
        framing: The values of `resize` or `image_size`, if they were chosen on a sample.
    """

    data: Data
    unlabelled: Dataset | None = None
    framing: Mapping[str, Choice] = field(default_factory=dict)

    @property
    def task(self) -> Task:
        """What the run is to predict."""
        return TASKS[self.data.task]

    @property
    def summary(self) -> DataSummary:
        """The task, shape and sizes of the data, from which the run's defaults are chosen."""
        data = self.data
        test_groups = len(np.unique(data.test.group_keys))
        # A group is a set of related images, such as one patient's. If groups are large, their number limits what a
        # test can show. Runs of consecutive frames cut from one clip (`has_stretches`) do not count as such groups.
        has_large_groups = len(data.test) >= LARGE_GROUP * test_groups and not data.test.origin.has_stretches
        # Cross-validation can replace a test split of few groups only if tipe made the split (`unsplit` then has all
        # the images), and no class is a single group, which its own fold could not train on.
        suits_folds = has_large_groups and data.unsplit and not audit.is_alone_in_its_class(data.unsplit).any()
        return DataSummary(
            task=data.task,
            shape=data.train.shape,
            train_count=len(data.train),
            unsplit_count=len(data.unsplit) if data.unsplit else None,
            has_validation=data.validation is not None,
            test_group_count=test_groups if suits_folds else None,
            unlabelled_count=teaching.count_new(self.unlabelled, data) if self.unlabelled else 0,
            framing=self.framing,
        )


def survey_data(request: Request, start: Start, workspace: Workspace) -> SurveyedData:
    """Read a new run's labels and make its splits. Refuse settings that do not suit the task.

    Image files are not yet decoded at full size. The user's settings override those that a pretrained model implies,
    such as its image size.
    """
    assumed = {name: choice.value for name, choice in start.assumed.items()}
    result = survey_with({**assumed, **request.settings}, request, start.model, workspace)
    task = TASKS[result.data.task]
    check_suits_task(request.settings, task, start.is_probed_for(task))
    task.labels.output_count(result.data.train)  # called only to raise if nothing can be learned from the labels
    return result


def survey_with(
    settings: Mapping[str, Any], request: Request, model: Model | None, workspace: Workspace
) -> SurveyedData:
    """Read the labels as `settings` say, make the splits, and set the task on each split.

    Image files are not yet decoded at full size. `model` is the model that the run starts from, if any. A task that the
    settings or the architecture name comes first, then one that the data states, then the task of the user's loss, and
    last a guess from the labels.
    """
    stated_task = settings.get("task") or zoo.TASK_BY_ARCHITECTURE.get(settings.get("model", ""))
    loss_task = task_of_loss(LOSSES[settings["loss"]]()) if settings.get("loss") else None
    if isinstance(request.data_object, Data):
        result = SurveyedData(request.data_object)
    else:
        source = settings["data"] if request.data_object is None else request.data_object
        options = read_options({**settings, "task": stated_task}, loss_task, model)
        # Under MPI, the first rank fills the cache that the others then read.
        with workspace.writer_first():
            result = survey(source, options)

    data = result.data
    # Marks labels that are tipe's own uncorrected predictions, which cannot test a model.
    is_predicted = data.train.origin.is_predicted
    if not len(data.test) and is_predicted is not None and is_predicted.any():
        raise DataError(audit.ONLY_PREDICTIONS)
    if not len(data.test):
        raise DataError(f"{settings.get('data') or 'the data'} has too few images to hold any out for testing")
    if "validation" in request.settings and data.validation:
        note("the data has a validation split of its own, so --validation is not used")

    # Named classes, with one label for each image, mean classification.
    data_states_task = data.train.task or (data.train.classes and data.train.labels.ndim == 1)
    if stated_task:
        task = task_named(stated_task)
    elif loss_task and not data_states_task:
        task = loss_task
    else:
        task = TASKS[data.task]
    data = data.map(lambda split: split.with_task(task.name))
    # `unsplit` is all the images, from before tipe held out a test split, and cross-validation draws its folds from it.
    # If the user has changed the splits since, it is dropped, so that the folds respect them.
    if not is_as_loaded(data):
        data = replace(data, unsplit=None)
    if not data.unsplit:
        # A run saves its split as row numbers, which must then count from the training split's first image.
        data = replace(data, train=data.train.renumbered())
    if data.validation:
        data = replace(data, validation=audit.scorable(data.validation) or None)
    return replace(result, data=data)


def is_as_loaded(data: Data) -> bool:
    """Return whether the training and test splits together are exactly `data.unsplit`, with no validation split.

    `unsplit` is all the images, from before tipe held out a test split. It is None if the source had its own splits,
    and the result is then False. `source_rows` is each image's row in the set that it was taken from.
    """
    if data.unsplit is None or data.validation is not None:
        return False
    rows = np.concatenate([data.train.source_rows, data.test.source_rows])
    return np.array_equal(np.sort(rows), data.unsplit.source_rows)


def read_options(settings: Mapping[str, Any], loss_task: Task | None, model: Model | None) -> ReadOptions:
    """Return the options for reading training data under a run's settings.

    `loss_task` is the task that the user's loss hints at, and `model` is any model that the run starts from.
    """
    options = ReadOptions.of({name: settings.get(name) for name in READ_SETTINGS})
    # A label array with the images' height and width may be masks, or targets for the user's own model or loss. So it
    # is read as masks only if the user gave no loss, and no model other than a pretrained backbone.
    chooses_own_model = not settings.get("model") and (model is None or "pretrained" in settings)
    options = replace(
        options,
        loss_task=loss_task.name if loss_task else None,
        allows_masks=chooses_own_model and not settings.get("loss"),
    )
    options = options_for(model.expectations if model else None, options)  # adds how its last training data was read
    # `digit=False` turns off MNIST-style inverting and centring, which training never uses. `finds_scale` measures the
    # range of the pixel values in images with over 8 bits.
    preparation = replace(options.preparation, digit=False) if options.preparation else None
    return replace(options, preparation=preparation, finds_scale=True)


def decode_data(surveyed: SurveyedData, request: Request, start: Start, workspace: Workspace) -> LoadedData:
    """Choose how a new run's images are framed, and then decode them, once.

    Framing is how an image is fitted to the model's input. `surveyed` has the labels and splits, and its `pending` has
    the files that are still to be decoded. Any unlabelled images for a teacher model are read too.
    """
    preparation, framing = choose_framing(surveyed, request, start, workspace)
    with workspace.writer_first():  # under MPI, the first rank fills the cache that the others then read
        data = surveyed.decoded(preparation)
        unlabelled = teaching.read_unlabelled(request.settings, data)
    return LoadedData(data, unlabelled, framing)
