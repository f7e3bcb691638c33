"""`TrainingSession`: a network in training, with its optimiser's state and its place in the run.

`Trainer` is the public face of a session, and guesses what its user leaves open. `tipe.train` has decided everything
before it trains, so it uses a session directly.
"""

import functools
from collections.abc import Collection
from dataclasses import replace

import numpy as np
from zlib_ng import zlib_ng

from tipe import checkpoint as checkpoints
from tipe.augment import Augment, OwnAugment
from tipe.data.batches import Batches
from tipe.data.dataset import Dataset
from tipe.engine.machine import FLOAT32
from tipe.errors import ArgumentError, CorruptError, FormatError
from tipe.graph.joined import JoinedGraph
from tipe.network import Network
from tipe.ops.loss import Loss, ObjectiveMean
from tipe.support.chunks import ceil_div
from tipe.support.files import PathLike
from tipe.support.terminal import note
from tipe.tasks import Task, outputs
from tipe.tasks.feed import Feed, Frozen, ImageFeed
from tipe.training import feature_cache
from tipe.training.base_session import BaseSession, Execution
from tipe.training.feature_cache import CachedFeed, FrozenLayers
from tipe.training.loop import Callback, FitOptions, Validator, shared_evaluation
from tipe.training.schedule import OwnSchedule
from tipe.training.state import LOST, Progress, Settings, read_run
from tipe.training.stepper import UserFunctions
from tipe.training.supervised import FeedBatches, SupervisedStepper


class TrainingSession(BaseSession):
    """Trains a `network` in place, by a loss on its outputs. `BaseSession` describes the other arguments."""

    _stepper: SupervisedStepper

    def __init__(
        self,
        network: Network,
        settings: Settings,
        progress: Progress,
        execution: Execution,
        slots: dict[str, np.ndarray] | None = None,
        functions: UserFunctions | None = None,
    ) -> None:
        """Set up the training of the `network`, from where `progress` stands."""
        self.network = network
        super().__init__(settings, progress, execution, slots, functions)

    @classmethod
    def resume(cls, path: PathLike, execution: Execution, functions: UserFunctions | None = None) -> "TrainingSession":
        """Return the session that wrote a checkpoint, exactly as it was then.

        A checkpoint holds only the names of a user's `functions`, so those must be given again.
        """
        saved = checkpoints.read(path, with_slots=True)
        needs_code = f"{path} was trained by an objective, or holds several models; build them, and use tipe.restore"
        if isinstance(saved.graph, JoinedGraph):
            raise FormatError(needs_code)
        if saved.run is None:
            raise FormatError(f"{path} holds a model but no run to resume; train it anew with Trainer(tipe.load(...))")
        settings, progress = read_run(saved.run, path)
        if isinstance(settings.loss, ObjectiveMean):
            raise FormatError(needs_code)
        check_resumable(settings, saved.slots, functions or UserFunctions(), path)
        return cls(Network(saved.graph, settings.seed), settings, progress, execution, saved.slots, functions)

    def new_stepper(self, settings: Settings, slots: dict[str, np.ndarray] | None) -> SupervisedStepper:
        """Return the object that computes and applies updates, for those settings and the network as it now is."""
        return SupervisedStepper(self.network, settings, self.ranks, slots, self.functions, self.profile)

    @property
    def stepper(self) -> SupervisedStepper:
        """The object that computes and applies updates, for the network as it now is.

        Another session's `fit` may have added last layers to the network. That gives it a new engine, and so it needs a
        new stepper.
        """
        if self._stepper.engine is not self.network.engine:
            self.renew_stepper(self.settings)
        return self._stepper

    def fit_batches(self, data: Batches, validation: Batches | None, options: FitOptions) -> None:
        """Train on any source of batches, by the session's loss. The network gets no last layers."""
        planned = self.planned(data, validation, options)
        if planned:
            self.network.drop_calibration()  # a fitted temperature or threshold is stale once the weights change
            self.run_epochs(planned, data, self._validator_of_batches(validation) if validation else None, options)

    def _validator_of_batches(self, validation: Batches) -> Validator:
        """Return a function that evaluates the network on a source of batches. Each MPI rank runs all of them."""
        return functools.partial(outputs.evaluate, self.network, validation, self.settings.loss)

    def fit(
        self,
        task: Task,
        loss: Loss | None,
        data: Dataset,
        validation: Dataset | Batches | None,
        options: FitOptions,
        frozen_layers: FrozenLayers | None = None,
        may_add_layers: bool = True,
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
            may_add_layers: Whether a new run gives the network any last layers that the task needs, such as a sigmoid.
        """
        progress = self.progress
        # An old checkpoint stored no split of its data, so the run adopts the present one. If its validation images
        # differ from the original ones, they are marked LOST, and the run goes on without validation.
        take_over_split(progress, self.network, data, validation)
        if progress.validation == LOST:
            validation = None
            options = replace(options, patience=None)
        planned = self.planned(data, validation, options)
        if not planned:
            return

        # `progress.data` is the training data's fingerprint, which is set once training has begun.
        is_new = progress.data is None
        # A feed gives the batches. The task may have chosen or adapted the feed's loss, so the stepper, which computes
        # and applies the updates, is made anew for that loss.
        feed = prepare_network(task, self.network, data, loss, is_new, may_add_layers)
        self.renew_stepper(replace(self.settings, loss=feed.loss))
        augment = self.settings.augment
        feed = feed.for_training(self.settings.seed, augment if isinstance(augment, Augment) else None)
        if is_new and options.batch_size is None:
            planned = replace(planned, batch_size=feed.batch_size)
        # In validation, class weights count in the score and not in the loss.
        unweighted_loss, _ = feed.loss.unweighted()
        validation_feed = None
        if isinstance(validation, Dataset):
            validation_feed = task.feed(self.network, validation, unweighted_loss).for_validation()

        stepper = self.stepper
        samples_of_this_rank = ceil_div(min(planned.batch_size, len(feed)), self.ranks.size)
        is_verbose = options.verbose and self.ranks.rank == 0
        frozen_layers = frozen_layers or FrozenLayers(self.ranks, is_verbose, self.settings.precision)
        feed, validation_feed = self._with_cached_activations(feed, validation_feed, frozen_layers)
        engine = (feed.network or self.network).engine
        with engine.lock:  # so that a batch too large for the memory is refused before anything is written
            engine.plan(replace(stepper.job, inputs=feed.input_names), samples_of_this_rank)

        validator: Validator | None = None
        if validation_feed:
            validator = functools.partial(shared_evaluation, validation_feed, self.ranks)
        elif isinstance(validation, Batches):
            validator = self._validator_of_batches(validation)
        if feed.input_names and (options.on_step or options.on_epoch):
            options = replace(options, on_epoch=guarding_frozen_weights(stepper, options.on_epoch))
        # On the cached outputs of frozen layers (`input_names` is set), an epoch takes far less time than a save.
        self.run_epochs(
            planned, FeedBatches(feed, self.ranks), validator, options, saves_each_epoch=not feed.input_names
        )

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
        if not (names and views) or self.functions.augment:
            return feed, validation_feed
        if not isinstance(feed, ImageFeed):  # it cuts its samples from whole images, so it must cut their features
            frozen = Frozen(names, views, frozen_layers.shown)
            feed = feed.with_stored_features(frozen)
            if feed.input_names and validation_feed:
                validation_feed = validation_feed.with_stored_features(frozen)
            return feed, validation_feed
        if feature_cache.cache_bytes(feed, names, views) > feature_cache.MOST_BYTES:
            return feed, validation_feed
        augmented = feature_cache.FixedViews(views, stepper.augment, self.settings.seed, stepper.moves_targets)
        feed = CachedFeed(feed, names, frozen_layers, augmented)
        if isinstance(validation_feed, ImageFeed):
            validation_feed = CachedFeed(validation_feed, names, frozen_layers.in_precision(FLOAT32))
        return feed, validation_feed


def guarding_frozen_weights(stepper: SupervisedStepper, on_epoch: Callback | None) -> Callback:
    """Return a callback that calls `on_epoch`, and then stops the run if a callback has changed a frozen weight."""

    def checksums() -> dict[str, int]:
        places = stepper.graph.places
        return {name: zlib_ng.crc32(places[name].values.data) for name in places if name not in stepper.live}

    at_the_start = checksums()

    def guarded(row: dict[str, float]) -> None:
        if on_epoch:
            on_epoch(row)
        changed = [name for name, checksum in checksums().items() if checksum != at_the_start[name]]
        if changed:
            raise ArgumentError(
                f"the frozen {changed[0]!r} has changed, but `fit` ran the frozen layers only once, at its start. "
                "Call `fit` anew after each change, or use `step`"
            )

    return guarded


def prepare_network(
    task: Task, network: Network, data: Dataset, loss: Loss | None, is_new: bool, may_add_layers: bool
) -> Feed:
    """Adapt a network to the data, in place, and return the feed that gives its batches and holds the loss.

    The network takes on the task, the data's class names, and its preparation (how an image becomes the input). In a
    new run that `may_add_layers`, the task also adds the last layers that it needs, such as a sigmoid. None is removed.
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
    if not may_add_layers:
        return feed
    completed, loss = task.head.completed(feed)
    if completed is not graph:
        network.extend(completed)
    return task.feed(network, data, loss)


def check_resumable(settings: Settings, slots: Collection[str], functions: UserFunctions, path: PathLike) -> None:
    """Refuse a checkpoint that lacks one of the state arrays, or whose run had other functions of the user's own."""
    if not set(slots) >= set(settings.slots):
        raise CorruptError(f"{path} is corrupt: its optimiser needs {settings.slots}")
    for argument, stored, given in [
        ("augment", settings.augment, functions.augment),
        ("schedule", settings.schedule, functions.schedule),
    ]:
        if isinstance(stored, OwnAugment | OwnSchedule) and given is None:
            raise ArgumentError(f"{path} was trained with the function {stored.name!r}; give it as {argument}=")
        if given is not None and not isinstance(stored, OwnAugment | OwnSchedule):
            raise ArgumentError(f"{path} was not trained with a function of your own, so it takes no {argument}=")


def take_over_split(progress: Progress, network: Network, data: Dataset, validation: Dataset | Batches | None) -> None:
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
    if not data.is_uniform:  # an epoch of crops or patches has other samples than it had, so it starts again
        progress.position = 0
        progress.loss_sum = 0.0
        progress.sums = {}
    if data.fingerprint() != progress.data:
        note(
            "this run was started by an earlier release, whose split of the data cannot be rebuilt. It goes on from "
            "its weights and its step, and reports no metric on images that it may have been trained on"
        )
        progress.data = data.fingerprint()
        progress.position = min(progress.position, len(data) - 1)
        network.note_training_data(data)
    if (validation.fingerprint() if validation else None) != progress.validation:
        if progress.validation:
            note("the run's validation images cannot be rebuilt, so it goes on without any, and keeps its last epoch")
        progress.validation = LOST
        progress.patience = None
        progress.merits = ()
