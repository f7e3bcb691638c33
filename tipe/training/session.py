"""`TrainingSession`: a network in training, with its optimiser's state and its place in the run.

`Trainer` is the public face of a session, and guesses what its user leaves open. `tipe.train` has decided everything
before it trains, so it uses a session directly.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from tipe.augment import OwnAugment
from tipe.data.dataset import Dataset
from tipe.engine import machine
from tipe.errors import ArgumentError, CorruptError, DataError, FormatError
from tipe.formats import checkpoint as checkpoints
from tipe.network import Network
from tipe.ops.loss import Loss
from tipe.support.chunks import ceil_div
from tipe.support.files import PathLike
from tipe.support.terminal import note
from tipe.tasks import Task
from tipe.tasks.feed import Feed, ImageFeed
from tipe.training import feature_cache
from tipe.training.feature_cache import CachedFeed, FrozenLayers
from tipe.training.loop import FitOptions, Loop
from tipe.training.profile import Profile
from tipe.training.ranks import ranks_for
from tipe.training.state import LOST, Progress, Settings, read_run
from tipe.training.stepper import Stepper

AugmentFunction = Callable[..., Any]  # (images, targets, random) -> (images, targets)


@dataclass(frozen=True)
class Execution:
    """How steps are run: `distributed` among the processes that MPI started, and with a `profile` of every kernel."""

    distributed: bool = False
    profile: bool = False


class TrainingSession:
    """Trains a network in place.

    Args:
        network: The network.
        settings: The optimiser, the loss and all else that decides a step.
        progress: How far the run has come.
        execution: How the steps are run.
        slots: The optimiser's state, if the run is resumed.
        augment_function: The user's own augmentation, which `settings` holds only the name of.
    """

    def __init__(
        self,
        network: Network,
        settings: Settings,
        progress: Progress,
        execution: Execution,
        slots: dict[str, np.ndarray] | None = None,
        augment_function: AugmentFunction | None = None,
    ) -> None:
        """Set up training from where `progress` stands, and check that all MPI ranks start from the same state.

        `slots` has a resumed optimiser's state, such as Adam's moments. `augment_function` is the user's own
        augmentation, which `settings` holds only the name of.
        """
        if machine.usable(settings.precision) != settings.precision:
            note("bf16 is faster only on AMD's Zen 4 or later, and on Xeons with AMX, so the run is in float32")
        self.network = network
        self.progress = progress
        self.ranks = ranks_for(execution.distributed)
        self.profile = Profile() if execution.profile else None
        self._augment_function = augment_function
        self._stepper = Stepper(network, settings, self.ranks, slots, augment_function, self.profile)
        self._loop: Loop | None = None
        self.ranks.agree(
            {
                "instruction set": machine.instruction_set(),
                **{f"{name} setting": value for name, value in settings.to_json().items()},
                "layers": zlib_ng.crc32(repr(network.graph.nodes).encode()),
                "weights": zlib_ng.crc32(network.graph.values.data),
                "step": progress.step,
            }
        )

    @classmethod
    def resume(
        cls, path: PathLike, execution: Execution, augment_function: AugmentFunction | None = None
    ) -> "TrainingSession":
        """Return the session that wrote a checkpoint, exactly as it was then.

        A checkpoint holds only the name of a user's augmentation function (as an `OwnAugment`), so that must be given
        again as `augment_function`. The "slots" are the optimiser's state arrays, such as Adam's moments.
        """
        saved = checkpoints.read(path, with_slots=True)
        if saved.run is None:
            raise FormatError(f"{path} holds a model but no run to resume; train it anew with Trainer(tipe.load(...))")
        settings, progress = read_run(saved.run, path)
        if tuple(saved.slots) != settings.optimizer.slots:
            raise CorruptError(f"{path} is corrupt: its optimiser needs {settings.optimizer.slots}")
        if isinstance(settings.augment, OwnAugment) and augment_function is None:
            raise ArgumentError(f"{path} was trained with the function {settings.augment.name!r}; give it as augment=")
        if augment_function is not None and not isinstance(settings.augment, OwnAugment):
            raise ArgumentError(f"{path} was not trained with a function of your own, so it takes no augment=")
        return cls(Network(saved.graph, settings.seed), settings, progress, execution, saved.slots, augment_function)

    @property
    def settings(self) -> Settings:
        """The optimiser, the loss and all else that decides a step."""
        return self._stepper.settings

    @property
    def stepper(self) -> Stepper:
        """The object that computes and applies updates, for the network as it now is.

        Another session's `fit` may have added last layers to the network. That gives it a new engine, and so it needs a
        new stepper.
        """
        if self._stepper.engine is not self.network.engine:
            self._renew_stepper(self.settings)
        return self._stepper

    def _renew_stepper(self, settings: Settings) -> None:
        """Replace the stepper, which computes and applies updates, by one for these `settings` and the current network.

        The new one keeps the old one's `slots`: the optimiser's state arrays, such as Adam's moments.
        """
        slots = self._stepper.slots
        self._stepper = Stepper(self.network, settings, self.ranks, slots, self._augment_function, self.profile)

    def stop(self) -> None:
        """Ask a running `fit` to end after its current step."""
        if self._loop:
            self._loop.asked_to_stop = True

    def fit(
        self,
        task: Task,
        loss: Loss | None,
        data: Dataset,
        validation: Dataset | None,
        options: FitOptions,
        frozen_layers: FrozenLayers | None = None,
    ) -> None:
        """Train until the run's epochs are finished, or it is stopped.

        Args:
            task: What the network is to predict.
            loss: The loss that was chosen for the run. None takes the task's default.
            data: The training data.
            validation: The data that judges each epoch.
            options: How long to train, and what to save and report.
            frozen_layers: Runs the network's frozen first layers. Give a `FeatureStore` to keep their outputs on disk
                beyond this call.
        """
        progress = self.progress
        # An old checkpoint stored no split of its data, so the run adopts the present one. If its validation images
        # differ from the original ones, they are marked LOST, and the run goes on without validation.
        take_over_split(progress, self.network, data, validation)
        if progress.validation == LOST:
            validation = None
            options = replace(options, patience=None)
        planned = self._planned(data, validation, options)
        if options.epochs is not None and options.epochs <= progress.epoch:
            note(f"{progress.epoch} epochs are finished already, and `epochs` counts them too")
            return

        # `progress.data` is the training data's fingerprint, which is set once training has begun.
        is_new = progress.data is None
        # A feed gives the batches. The task may have chosen or adapted the feed's loss, so the stepper, which computes
        # and applies the updates, is made anew for that loss.
        feed = prepare_network(task, self.network, data, loss, is_new)
        self._renew_stepper(replace(self.settings, loss=feed.loss))
        feed = feed.for_training(self.settings.seed)
        if progress.position > len(feed):
            raise CorruptError(f"the run claims to be at sample {progress.position} of {len(feed)}")
        if is_new and options.batch_size is None:
            planned = replace(planned, batch_size=feed.batch_size)
        # In validation, class weights count in the score and not in the loss.
        unweighted_loss, _ = feed.loss.unweighted()
        validation_feed = task.feed(self.network, validation, unweighted_loss).for_validation() if validation else None

        stepper = self.stepper
        samples_of_this_rank = ceil_div(min(planned.batch_size, len(feed)), self.ranks.size)
        stepper.check_batch(samples_of_this_rank)
        frozen_layers = frozen_layers or FrozenLayers(self.ranks, options.verbose and self.ranks.rank == 0)
        feed, validation_feed = self._with_cached_activations(feed, validation_feed, frozen_layers)
        with stepper.engine.lock:  # so that a batch too large for the memory is refused before anything is written
            stepper.engine.plan(replace(stepper.job, inputs=feed.input_names), samples_of_this_rank)

        self.progress = planned
        self._loop = Loop(stepper, planned, feed, validation_feed, options)
        try:
            self._loop.run()
        finally:
            self._loop = None

    def _planned(self, data: Dataset, validation: Dataset | None, options: FitOptions) -> Progress:
        """Return a copy of the run's progress with its epochs, batch size, patience and data filled in.

        The data is recorded by its fingerprint, and is refused if it has changed since training began. LOST replaces
        the validation data's fingerprint if the run's checkpoint is too old for that split to be rebuilt. `position` is
        above 0 in the middle of an epoch.
        """
        progress = self.progress
        validation_fingerprint = validation.fingerprint() if validation else None
        plan: dict[str, Any] = {
            "epochs": options.epochs or progress.epochs or 1,
            "batch_size": options.batch_size or progress.batch_size,
            "patience": options.patience or progress.patience,
            "data": data.fingerprint(),
            "validation": LOST if progress.validation == LOST else validation_fingerprint,
        }
        self.ranks.agree(plan)  # checks that all MPI processes have the same plan
        planned = replace(progress, **plan)
        if planned.patience and not validation:
            raise ArgumentError("patience needs validation data to judge the epochs by")
        if progress.data is not None:
            check_same_data("training data", progress.data, planned.data)
            check_same_data("validation data", progress.validation, planned.validation)
        if progress.position and planned.batch_size != progress.batch_size:
            raise ArgumentError(f"the batch size cannot change from {progress.batch_size} in the middle of an epoch")
        return planned

    def _with_cached_activations(
        self, feed: Feed, validation_feed: Feed | None, frozen_layers: FrozenLayers
    ) -> tuple[Feed, Feed | None]:
        """Return the feeds with the frozen layers run already, if the samples repeat and their activations fit.

        A feed gives batches, and the new ones give cached activations in place of images. Samples repeat if there is no
        augmentation, or if it is limited to a number of `views`: fixed augmented versions of each image.
        """
        stepper = self.stepper
        # The last activations that do not depend on any trained (`live`) tensor. None if caching would save nothing.
        names = feature_cache.frontier(stepper.graph, stepper.live, stepper.loss_inputs)
        views = self.settings.views if self.settings.augment else 1
        if not (names and views and isinstance(feed, ImageFeed)) or self._augment_function:
            return feed, validation_feed
        if feature_cache.cache_bytes(feed, names, views) > feature_cache.MOST_BYTES:
            return feed, validation_feed
        augmented = feature_cache.FixedViews(views, stepper.augment, self.settings.seed, stepper.moves_targets)
        feed = CachedFeed(feed, names, frozen_layers, augmented)
        if isinstance(validation_feed, ImageFeed):
            validation_feed = CachedFeed(validation_feed, names, frozen_layers)
        return feed, validation_feed


def prepare_network(task: Task, network: Network, data: Dataset, loss: Loss | None, is_new: bool) -> Feed:
    """Adapt a network to the data, in place, and return the feed that gives its batches and holds the loss.

    The network takes on the task, the data's class names, and its preparation (how an image becomes the input). In a
    new run, the task may also add last layers that it needs, such as a sigmoid. It adds none if the user gave a `loss`
    and the data does not name this task, since the user has then built the model for that loss.
    """
    graph = network.graph
    predictor = task.bind(network)
    # The classes, the preparation and other metadata, which are put back if the data or the loss is refused.
    details_before = graph.details
    try:
        task.head.adopt(predictor, data)
        feed = task.feed(network, data, loss)
        feed.loss.target_shapes(predictor.shape)  # which refuses an output that the loss cannot take
    except BaseException:
        for name, value in details_before.items():
            setattr(graph, name, value)
        raise
    graph.task = task.name
    network.drop_calibration()  # a fitted temperature or threshold is stale once the weights change
    if not is_new:
        return feed
    # The model keeps checksums of its training images, so that it is never tested on them.
    network.note_training_data(data)
    if loss and data.task != task.name:
        return feed
    completed, loss = task.head.completed(feed)
    if completed is not graph:
        network.extend(completed)
    return task.feed(network, data, loss)


def check_same_data(what: str, started_with: str | None, given: str | None) -> None:
    """Refuse data whose fingerprint is not the one that the run was started with."""
    if given != started_with:
        raise DataError(
            f"this run was started on different {what}: {started_with or 'none'}, not {given or 'none'}. "
            "To train its model on other data, start a new run from it"
        )


def take_over_split(progress: Progress, network: Network, data: Dataset, validation: Dataset | None) -> None:
    """Let a run from a checkpoint of format 3 or earlier, which stored no split, resume on a new split of its files.

    A later release may split those files differently, which would otherwise be refused as a change of data. So the
    fingerprints in `progress` are changed in place: the training data's to that of `data`, and the validation data's to
    LOST if it differs. The run then forgets its validation scores (`merits`) and stops validating.
    """
    if not progress.split_may_differ or progress.data is None:
        return
    # The model's list of its training images must match the data, or be too incomplete to tell.
    are_same_files = data.hashes is not None and (
        network.was_trained_on_set(data) or not network.trained_on.is_complete
    )
    has_new_classes = set(data.classes or ()) - set(network.graph.classes or data.classes or ())
    if not are_same_files or has_new_classes:
        return  # `check_same_data` refuses the data, unless it is the very same
    progress.split_may_differ = False
    if data.fingerprint() != progress.data:
        note(
            "this run was started by an earlier release, whose split of the data cannot be rebuilt. It goes on from "
            "its weights and its step, and reports no metric on images that it may have been trained on"
        )
        progress.data = data.fingerprint()
        # The position within the epoch is kept only if the images are all of one size (uniform).
        progress.position = min(progress.position, len(data) - 1) if data.is_uniform else 0
        network.note_training_data(data)
    if (validation.fingerprint() if validation else None) != progress.validation:
        if progress.validation:
            note("the run's validation images cannot be rebuilt, so it goes on without any, and keeps its last epoch")
        progress.validation = LOST
        progress.patience = None
        progress.merits = ()
