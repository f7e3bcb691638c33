"""`Trainer`: training, from one step to a run that can be stopped and resumed."""

import contextlib
import copy
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn, cast

import numpy as np
from numpy.typing import ArrayLike

from tipe.augment import Augment, OwnAugment
from tipe.checkpoint import Contents
from tipe.data.arrays import as_array, as_float32
from tipe.data.batches import Arrays, Batches, batches_of, unpack_arrays
from tipe.data.dataset import Dataset, as_dataset
from tipe.engine import machine
from tipe.errors import ArgumentError, DataError, ShapeError, check_float, check_int, check_type
from tipe.evaluation import Evaluation
from tipe.formats.several import Saved, graph_of, members_of, save_together
from tipe.graph.joined import parts_of
from tipe.model import Model
from tipe.network import card_after_training
from tipe.nn.formula import name_of
from tipe.ops.loss import Loss, ObjectiveMean
from tipe.support.files import PathLike
from tipe.support.text import listed
from tipe.tasks import outputs, task_of
from tipe.tasks.guess import task_for
from tipe.tasks.outputs import LossArgument
from tipe.training.base_session import BaseSession, Execution
from tipe.training.divergence import diverged, first_non_finite_gradient
from tipe.training.loop import Callback, FitOptions, check_suffix
from tipe.training.objective import ObjectiveSession
from tipe.training.optimizers import Adam, Optimizer
from tipe.training.patterns import frozen_tensors, learning_rate_factors
from tipe.training.profile import Profile
from tipe.training.schedule import OwnSchedule, Schedule
from tipe.training.session import TrainingSession
from tipe.training.state import History, Progress, Settings
from tipe.training.stepper import Outcome, UserFunctions


class Trainer(Saved):
    """Trains a model in place, by a loss on its outputs or by any objective.

    The same seed, data and settings give the same bits.

    Args:
        model: The model to train. With an objective it may be a list or a dict of models and of `nn.parameter`s, whose
            weights are then named "0.conv1.weight", or by the dict's keys.
        optimizer: The update rule and its learning rate. The default is `Adam()`.
        loss: What to minimise: a loss such as `CrossEntropy()`, or a function of two symbols, the output and the
            target; or a list of these, with one for each output. The default is that of the task.
        loss_weights: What each output's loss is multiplied by, in their sum.
        objective: What to minimise, in place of a loss: a function that gets a symbol for each array of a batch, and
            may call any models. It returns a value for each sample, or a dict with a "loss" and other values to log. It
            is traced once for each shape of batch, so a Python number that changes must come as an array instead.
        schedule: A `Schedule`, or a function from the share of the run that is done, in [0, 1), to a factor on the
            learning rate. By default the rate is constant.
        total_steps: The number of updates that the schedule spans. `step` and `apply` need it, and so does `fit` on
            data without a length.
        accumulate: The number of batches whose gradients are averaged for each update.
        ema: The decay of a moving average of the weights, such as 0.999. Validation, `best` and `averaged_model` use
            it.
        augment: An `Augment`, or a function `(images, targets, random) -> (images, targets)`.
        clip_norm: The greatest length of the whole gradient.
        freeze: The layers that must not change, by name, prefix or glob. "backbone" is all but the head.
        seed: Decides shuffling, dropout and augmentation. The default is the model's.
        distributed: Whether the processes that MPI started share each batch.
        profile: Whether to time every kernel, for `Trainer.profile`.
        rates: A factor on the learning rate for layers, which are named as in `freeze`: `{"backbone": 0.1}`.
        views: How many fixed augmented versions there are of each image. `fit` then runs a frozen start of the network
            once for each, and not once an epoch. Without an `augment` it does so anyway.
        precision: "fp32"; or "mixed", with which large products round their operands to 16 bits, where that is faster.

    Attributes:
        model: What it was given to train.
        metrics: The loss and the other metrics of the last batch that `step` or `gradients` was given, by name.

    Example:
        >>> model = tipe.Model([nn.Flatten(), nn.Dense(2)], (1, 4, 4))
        >>> images, labels = np.zeros((8, 1, 4, 4), np.float32), np.arange(8) % 2
        >>> history = tipe.Trainer(model, tipe.Adam(1e-3)).fit((images, labels), epochs=2, progress=False)
        >>> [row["epoch"] for row in history]
        [1, 2]
    """

    def __init__(
        self,
        model: Model | Sequence[Any] | Mapping[str, Any],
        optimizer: Optimizer | None = None,
        *,
        loss: Loss | Callable[..., Any] | Sequence[Any] | None = None,
        loss_weights: Sequence[float] | None = None,
        objective: Callable[..., Any] | None = None,
        schedule: Schedule | Callable[[float], float] | None = None,
        total_steps: int | None = None,
        accumulate: int = 1,
        ema: float | None = None,
        augment: Augment | Callable[..., Any] | None = None,
        clip_norm: float | None = None,
        freeze: str | Iterable[str] = (),
        seed: int | None = None,
        distributed: bool = False,
        profile: bool = False,
        rates: Mapping[str, float] | None = None,
        views: int | None = None,
        precision: str = machine.FLOAT32,
    ) -> None:
        """Check the arguments, which the class's docstring describes, and start a training session at step 0."""
        check_type("freeze", freeze, Iterable | None, 'layer names, or "backbone"')
        check_type("rates", rates, Mapping | None, 'factors by layer name, as in {"backbone": 0.1}')
        graph = graph_of(model)
        patterns = [freeze] if isinstance(freeze, str) else [str(name) for name in (() if freeze is None else freeze)]
        functions = checked_functions(
            None if isinstance(augment, Augment) else augment, None if isinstance(schedule, Schedule) else schedule
        )
        self.model: Any = model
        self.metrics: dict[str, float] = {}
        # The user's `loss` and `loss_weights`, for as long as the labels may still decide something about them.
        self._open_loss: tuple[LossArgument, Sequence[float] | None] | None = None
        if objective is None:
            if not isinstance(model, Model):
                raise ArgumentError("only one Model can be trained by a loss; for anything else, give an objective=")
            self._open_loss = (loss, loss_weights)
            first_loss = loss_before_labels(model, loss, loss_weights)
        else:
            check_objective(objective, loss, loss_weights, views, functions)
            first_loss = ObjectiveMean(name_of(objective))
        # A checkpoint holds no code, so the settings keep only the names of the user's functions.
        settings = Settings(
            optimizer=Adam() if optimizer is None else optimizer,
            loss=first_loss,
            schedule=OwnSchedule(name_of(schedule)) if functions.schedule else schedule,  # type: ignore[arg-type]
            augment=OwnAugment(name_of(augment)) if functions.augment else augment,  # type: ignore[arg-type]
            clip_norm=clip_norm,
            frozen=frozen_tensors(graph, patterns),
            seed=seed_of(model) if seed is None else seed,
            rates=learning_rate_factors(graph, rates or {}),
            views=views,
            precision=precision,
            accumulate=accumulate,
            ema=ema,
            total_steps=total_steps,
        )
        execution = checked_execution(distributed, profile)
        self.session: BaseSession  # internal
        if objective is None:
            self.session = TrainingSession(cast(Model, model).network, settings, Progress(), execution, None, functions)
        else:
            self.session = ObjectiveSession(graph, objective, settings, execution, functions)

    def __reduce__(self) -> NoReturn:
        raise ArgumentError("a Trainer cannot be pickled or copied; use tipe.save and tipe.restore, or copy its model")

    @classmethod
    def resume(
        cls,
        path: PathLike,
        *,
        distributed: bool = False,
        augment: Callable[..., Any] | None = None,
        schedule: Callable[[float], float] | None = None,
        profile: bool = False,
    ) -> "Trainer":
        """Return the trainer that wrote a checkpoint, exactly as it was. `fit` on the same data carries on.

        A trainer with an objective is built again and then given to `tipe.restore`, since its objective is code.

        Args:
            path: A file that `fit` or `save` wrote.
            distributed: Whether the processes that MPI started share each batch.
            augment: The augmentation function that it was trained with, if any, since a checkpoint holds no code.
            schedule: Likewise, the function that it had as its schedule.
            profile: Whether to time every kernel.

        Returns:
            A trainer, whose `model` is the one in the file.
        """
        session = TrainingSession.resume(
            path, checked_execution(distributed, profile), checked_functions(augment, schedule)
        )
        trainer = cls.__new__(cls)
        trainer.session = session
        trainer.model = Model.of(session.network)
        trainer.metrics = {}
        trainer._open_loss = None
        return trainer

    def save(self, path: PathLike) -> None:
        """Write the model and the whole state of the run, atomically. Among MPI ranks, only the first writes.

        Args:
            path: The .tipe file to write.
        """
        check_suffix(path)
        with self.session.stepper.cache.lock:
            save_together(self, path)

    def contents(self) -> Contents | None:
        """Return what `tipe.save` writes of this trainer, or None on an MPI rank but the first. It is not public."""
        if self._open_loss and self._open_loss[0] is not None:
            self._settle_loss(None)
        return self.session.stepper.contents(self.session.progress) if self.session.ranks.rank == 0 else None

    def take_over(self, settings: Settings, progress: Progress, slots: dict[str, np.ndarray]) -> None:
        """Go on from the state that `tipe.restore` has read. This is not part of the public API."""
        self._open_loss = None
        self.session.progress = progress
        self.session.renew_stepper(settings, slots)

    @property
    def history(self) -> History:
        """A dict for each epoch: `epoch`, `loss`, `accuracy` or what is logged, `lr` and any `val_` metrics."""
        return self.session.progress.rows()

    @property
    def best_epoch(self) -> int | None:
        """The epoch whose model `fit` writes to `best`. None without validation data."""
        return self.session.progress.best_epoch()

    @property
    def steps(self) -> int:
        """The number of updates made so far."""
        return self.session.progress.step

    @property
    def lr(self) -> float:
        """The optimiser's learning rate, which a schedule multiplies. It can be set between steps or in a callback."""
        return self.session.settings.optimizer.lr

    @lr.setter
    def lr(self, learning_rate: float) -> None:
        """Set the learning rate for the following steps. The optimiser's state is kept."""
        stepper = self.session.stepper
        optimizer = replace(stepper.settings.optimizer, lr=learning_rate)  # type: ignore[type-var]
        stepper.settings = replace(stepper.settings, optimizer=optimizer)

    @property
    def profile(self) -> Profile | None:
        """With `profile=True`, the time and GFLOP/s of each layer and pass, to print."""
        return self.session.profile

    @property
    def averaged_model(self) -> Any:
        """With `ema`, a copy of the `model` (or of each of them) that has the moving average of its parameters."""
        if self.session.settings.ema is None:
            raise ArgumentError("the trainer keeps no average of the weights; give it ema=, such as 0.999")
        with self.session.stepper.updater.averaged_weights(self.steps):
            return copy.deepcopy(self.model)

    def step(self, *batch: Any) -> float:
        """Train on one batch. With `accumulate`, only every so many calls make an update.

        Args:
            *batch: The inputs and then the labels, where each is a list of arrays for a model with several. With an
                objective, an array for each of its arguments.

        Returns:
            The batch's mean loss before the update. `metrics` has its other values, such as those that are logged.
        """
        arrays = self._unpacked(batch)
        rows = np.arange(len(arrays[0]))
        outcome = self.session.stepper.step(arrays, rows, self.session.progress, self._scheduled_rate())
        self._note(outcome, len(rows))
        return outcome.loss

    def gradients(self, *batch: Any) -> dict[str, np.ndarray]:
        """Compute the gradient of a batch's mean loss, for `apply` or for an update of your own.

        It is a pass in training mode, as in PyTorch: BatchNorm's running statistics take in the batch, and the next
        pass draws other dropout and noise. The parameters stay as they are.

        Args:
            *batch: As for `step`.

        Returns:
            The gradient of each parameter that is not frozen, by name. `metrics` has the batch's "loss".
        """
        arrays = self._unpacked(batch)
        rows = np.arange(len(arrays[0]))
        stepper = self.session.stepper
        graph = stepper.graph
        with stepper.cache.lock:
            outcome, _ = stepper.backpropagate(arrays, rows, self.session.progress, self.lr)
            self._note(outcome, len(rows))
            return {
                # A parameter that is not `live` is one that the loss does not depend on.
                name: graph.array(name, stepper.cache.gradients).copy()
                if name in stepper.live
                else np.zeros_like(graph.array(name))
                for name in self._trainable_names()
            }

    def apply(self, gradients: Mapping[str, ArrayLike]) -> None:
        """Make one update from gradients that you give, with the optimiser, the clipping and the schedule.

        `apply(gradients(*batch))` does just what `step(*batch)` does without `accumulate`.

        Args:
            gradients: An array for each parameter that is not frozen, by name, as `gradients` returns them.
        """
        check_type("gradients", gradients, Mapping, "a dict of arrays by parameter name")
        stepper = self.session.stepper
        graph = stepper.graph
        names = self._trainable_names()
        if set(names) != set(gradients):
            missing = [name for name in names if name not in gradients]
            unknown = [str(name) for name in gradients if name not in names]
            raise ArgumentError(
                f"expected a gradient for each trained parameter; missing: {listed(missing, 8) or 'none'}; "
                f"unknown or frozen: {listed(unknown, 8) or 'none'}"
            )
        learning_rate = self._scheduled_rate()
        with stepper.cache.lock:
            for name in names:
                gradient = as_float32(as_array([gradients[name]], f"gradients of {name!r}"))[0]
                if gradient.shape != graph.tensors[name].shape:
                    raise ShapeError(
                        f"{name!r} has the shape {graph.tensors[name].shape}, but its gradient {gradient.shape}"
                    )
                graph.array(name, stepper.cache.gradients)[...] = gradient
            norm = stepper.updater.gradient_norm()
            if not math.isfinite(norm):
                first = first_non_finite_gradient(stepper.cache, stepper.live)
                raise diverged("the gradient", self.steps + 1, learning_rate, first)
            stepper.update(norm, self.session.progress, learning_rate)
        self._drop_calibration()

    def _trainable_names(self) -> list[str]:
        """Return the names of the parameters that are not frozen. One that models share goes by its first name."""
        stepper = self.session.stepper
        names = stepper.graph.names("parameter")
        if isinstance(self.session, ObjectiveSession):
            return [name for name in names if name in stepper.tracked]
        return [name for name in names if name not in self.session.settings.frozen]

    def _scheduled_rate(self) -> float:
        """Return the learning rate of the next update outside `fit`."""
        settings = self.session.settings
        if not settings.schedule:
            return self.lr
        if not settings.total_steps:
            raise ArgumentError(
                "outside `fit`, a schedule does not know the length of the run; give the Trainer total_steps=, the "
                "number of updates in all"
            )
        return self.session.stepper.learning_rate(self.steps, settings.total_steps)

    def _unpacked(self, batch: tuple[Any, ...]) -> Arrays:
        """Return a batch that the user gave as a flat list of arrays, by whose labels the loss is then settled."""
        is_supervised = isinstance(self.session, TrainingSession)
        arrays = outputs.unpacker_for(self.model.network)(batch) if is_supervised else unpack_arrays(batch)
        if not len(arrays[0]):
            raise DataError("the batch is empty")
        if self._open_loss:
            labels = arrays[len(self.model.network.graph.inputs) :]
            # With one array of labels and no loss, the model's own task has decided, and a first `fit` still may.
            if len(labels) > 1 or any(argument is not None for argument in self._open_loss):
                self._settle_loss(labels)
        return arrays

    def _settle_loss(self, labels: Arrays | None) -> None:
        """Make the loss from the user's arguments, now that its `labels` are known or will not be."""
        assert self._open_loss
        loss = outputs.loss_for(self.model.network, *self._open_loss, labels)
        self.session.renew_stepper(replace(self.session.settings, loss=loss))
        self._open_loss = None

    def _note(self, outcome: Outcome, count: int) -> None:
        """Keep the metrics of a batch of `count` samples that has just been trained on."""
        self.metrics = {"loss": outcome.loss, **{name: total / count for name, total in outcome.sums.items()}}
        self._drop_calibration()

    def _drop_calibration(self) -> None:
        """Drop any temperature, thresholds or detector of unfamiliar images, which were fitted to the old weights."""
        for graph in parts_of(self.session.stepper.graph).values():
            graph.card = graph.card.without_fit()

    def evaluate(self, data: Any, batch_size: int | None = None) -> Evaluation:
        """Measure the loss or the objective on some data, as `fit` does on its validation data. Nothing is trained.

        Args:
            data: Anything that `fit` takes.
            batch_size: For an objective, whose value may depend on it. The default is the run's own.

        Returns:
            The `loss`, and the `metrics`: those of the task, or the values that the objective logs.
        """
        session = self.session
        batch_size = session.progress.batch_size if batch_size is None else check_int("batch_size", batch_size)
        with session.stepper.updater.averaged_weights(self.steps):
            if isinstance(session, ObjectiveSession):
                return session.evaluate(session.batches_of(data, "the data to evaluate"), batch_size)
            loss, weights = self._open_loss or (session.settings.loss.unweighted()[0], None)
            return self.model.evaluate(data, loss=loss, loss_weights=weights)

    def stop(self) -> None:
        """End `fit` after the current step, with a checkpoint if it writes them. Call this from a callback."""
        self.session.stop()

    def fit(
        self,
        data: Any,
        epochs: int | None = None,
        batch_size: int | None = None,
        *,
        validation: Any = None,
        checkpoint: PathLike | None = None,
        best: PathLike | None = None,
        save_every: float = 60,
        patience: int | None = None,
        on_step: Callback | None = None,
        on_epoch: Callback | None = None,
        progress: bool = True,
    ) -> History:
        """Train for whole epochs. A new run gives the model the data's task, class names and preparation.

        A trainer with neither a loss nor an objective may also add a last sigmoid or rescaling that the task needs.

        Args:
            data: A `Dataset`; a tuple of arrays, as `step` takes them; or a PyTorch-style Dataset. These are shuffled.
                Or anything that gives batches itself: a DataLoader, a list, or a generator function, which gets the
                epoch's number, from 1, if it takes an argument. Resuming is exact if an epoch's batches are the same
                each time.
            epochs: How many are to be finished in total, counting earlier calls. The default is the run's own, or 1.
            batch_size: The default is the run's own; at first it is 64, or 16 for masks and boxes. Data that gives
                batches itself takes none.
            validation: Data to measure the model on after each epoch.
            checkpoint: A .tipe file for the whole run. It is written after each epoch, every `save_every` seconds, and
                on Ctrl-C or SIGTERM.
            best: A .tipe file for the model that does best on `validation`; or for the latest, without any.
            save_every: The seconds between two checkpoints within an epoch.
            patience: End the run after this many epochs without a better validation result.
            on_step: A function that is called after each batch, with a dict of its `step`, `epoch`, `loss`, `lr`, and
                `accuracy` or what the objective logs.
            on_epoch: A function that is called after each epoch, with its row of the history.
            progress: Whether to show a progress bar, and a line for each epoch.

        Returns:
            The `history`.
        """
        check_type("progress", progress, bool | int | np.bool_ | None, "True or False")
        options = FitOptions(epochs, batch_size, patience, checkpoint, best, save_every, on_step, on_epoch, progress)
        session = self.session
        if isinstance(session, TrainingSession):
            self._fit_by_loss(session, data, validation, options)
        else:
            assert isinstance(session, ObjectiveSession)
            batches = session.batches_of(data, "the training data")
            validation = None if validation is None else session.batches_of(validation, "the validation data")
            self._fit_batches(data, batches, validation, options)
        return self.history

    def _fit_by_loss(self, session: TrainingSession, data: Any, validation: Any, options: FitOptions) -> None:
        """Train on a data set through its task, or else on batches as they come."""
        network = session.network
        unpack = outputs.unpacker_for(network)
        loss, weights = self._open_loss or (session.settings.loss, None)
        if weights is None and outputs.is_one_to_one(network, data, loss):
            data = as_dataset(data, "the training data")
            if outputs.is_one_to_one(network, validation, loss):
                validation = as_dataset(validation, "the validation data")
            elif validation is not None:
                validation = batches_of(validation, unpack, "the validation data")
            # None leaves the loss to the task, which is guessed from the data and the model.
            chosen = None if loss is None else outputs.loss_for(network, loss, None, None)
            session.fit(task_for(data, network, chosen), chosen, data, validation, options, may_add_layers=loss is None)
            self._open_loss = None if session.progress.data else self._open_loss
            return

        batches = batches_of(data, unpack, "the training data")
        if session.progress.data is None:  # the run has not begun
            labels = batches.first()[len(network.graph.inputs) :]
            if self._open_loss:
                self._settle_loss(labels)
            outputs.adopt_task(network, labels[0], session.settings.loss, batches.classes)
            session.renew_stepper(session.settings)
        validation = None if validation is None else batches_of(validation, unpack, "the validation data")
        self._fit_batches(data, batches, validation, options)

    def _fit_batches(self, data: object, batches: Batches, validation: Batches | None, options: FitOptions) -> None:
        """Train on the `batches` that the user's `data` gives."""
        if options.batch_size is not None and batches.size is None:
            raise ArgumentError("the training data gives batches itself, so `fit` takes no batch_size")
        self._drop_calibration()
        if isinstance(data, Dataset):  # each model keeps checksums of its training images, to never be tested on them
            for graph in parts_of(self.session.stepper.graph).values():
                graph.card = card_after_training(graph.card, data)
        self.session.fit_batches(batches, validation, options)


def seed_of(models: Any) -> int:
    """Return the seed of a model, or of the first in a list or dict of them; or 0 if there are only parameters."""
    return next((item.network.seed for item in members_of(models).values() if isinstance(item, Model)), 0)


def loss_before_labels(model: Model, loss: LossArgument, weights: Sequence[float] | None) -> Loss:
    """Check the user's loss as far as that can be done without labels, and return it or a stand-in until they come."""
    network = model.network
    entries = loss if isinstance(loss, tuple | list) else [loss]
    if not any(entry is None for entry in entries):
        # A function may not fit a target of the output's shape, and yet fit the labels.
        with contextlib.suppress(ShapeError):
            return outputs.loss_for(network, loss, weights, None)
    check_type("loss_weights", weights, tuple | list | None, "a list with a number for each output")
    for weight in weights or ():
        check_float("each of loss_weights", weight)
    return task_of(network).objective.default_loss()


def check_objective(objective: object, loss: object, weights: object, views: object, functions: UserFunctions) -> None:
    """Refuse an objective that is no function, and the arguments that have no meaning beside one."""
    if not callable(objective) or isinstance(objective, type | Loss):
        raise ArgumentError(f"objective must be a function of a batch's symbols, not {objective!r:.80}")
    for name, value in [
        ("loss", loss),
        ("loss_weights", weights),
        ("views", views),
        ("a function as augment", functions.augment),
    ]:
        if value is not None:
            raise ArgumentError(f"a trainer with an objective cannot also take {name}")


def checked_functions(augment: Any, schedule: Any) -> UserFunctions:
    """Return the user's augmentation and schedule, each of which must be None or a function of the right arguments."""
    expected = {
        "augment": (augment, 3, "a tipe.Augment, or a function (images, targets, random) -> (images, targets)"),
        "schedule": (schedule, 1, "a tipe.Schedule, or a function from the share of the run that is done to a factor"),
    }
    for name, (function, argument_count, description) in expected.items():
        try:
            if function is not None:
                inspect.signature(function).bind(*range(argument_count))
        except (TypeError, ValueError):
            raise ArgumentError(f"{name} must be {description}, not {function!r:.80}") from None
    return UserFunctions(augment, schedule)


def checked_execution(distributed: object, profile: object) -> Execution:
    """Return the two switches as an `Execution`, if they are truth values."""
    for name, value in [("distributed", distributed), ("profile", profile)]:
        check_type(name, value, bool | int | np.bool_ | None, "True or False")
    return Execution(bool(distributed), bool(profile))
